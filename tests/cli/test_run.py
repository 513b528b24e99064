"""Whole runs, through the command line and papermill, as users start them."""

import json
import signal
import subprocess
import time

import nbformat
import pandas as pd
import psutil
import pytest
from helpers import WORKBENCH, papermill
from quick_runs import HOSTILE_TAG, run_cells

from workbench import RunError, cli
from workbench.reports.runs.record import read_record

SMALL = ["-p", "model", "dense:24x32x16", "-p", "threads", "1", "-p", "rounds", "3", "-p", "peers", ""]


@pytest.fixture
def without_kernel(monkeypatch, tmp_path):
    """Commands that are called in this process run the notebook's cells here, and save a kernel's imports."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("workbench.cli.batch._execute", lambda _, values: run_cells(values))


def test_a_tuning_run_leaves_its_folder(quick):
    folder, _ = quick("tuning")
    record = read_record(folder)
    assert (record.status, record.format_version, record.threads, record.parameters["tag"]) == (
        "complete",
        1,
        2,
        HOSTILE_TAG,
    )
    assert json.loads(record.target)["kind"] == "llvm"
    results, trials = pd.read_csv(folder / "results.csv"), pd.read_csv(folder / "trials.csv")
    assert results.variant.tolist() == ["untuned", "tuned", "evolutionary", "bayesian", "onnxruntime"]
    assert set(zip(results.status, results.evidence, results.error < 1e-4, strict=True)) == {("ok", "measured", True)}
    assert trials.strategy.value_counts().tolist() == [20, 20] and pd.read_csv(folder / "tasks.csv").trials.min() > 0
    timed = pd.read_csv(folder / "curves.csv").dropna(subset="measured_ms").set_index(["strategy", "trial"])
    assert timed.index.tolist() == [(name, trial) for name in ("evolutionary", "bayesian") for trial in (6, 20)]
    assert (folder / "strategy_summary.tex").read_text().splitlines()[2].startswith("Strategy & Trials & Minutes")
    assert "Picked top" in (folder / "logs" / "meta_schedule.log").read_text()
    assert (
        {path.stem for path in folder.glob("figures/*.png")}
        == {path.stem for path in folder.glob("figures/*.csv")}
        != set()
    )
    assert any(cell.get("outputs") for cell in nbformat.read(folder / "notebook.ipynb", as_version=4).cells)
    assert (folder / "library" / "program.json").exists()
    assert len(pd.read_csv(folder / "operators.csv")) == 3


def test_a_profiler_run_leaves_its_folder(quick):
    folder, _ = quick("vm_profiler")
    results = pd.read_csv(folder / "results.csv").set_index("variant")
    assert results.status.to_dict() == dict.fromkeys(
        ["end_to_end", "unbound", "float32", "one_thread", "onnxruntime"], "ok"
    ) | {"untuned": "skipped"}
    books = pd.read_csv(folder / "books.csv").set_index("variant")
    assert books.calls["unbound"] > books.calls["end_to_end"] == 4  # three layers, and a copy of the output
    assert len(json.loads((folder / "trace.json").read_text())["traceEvents"]) == 4
    for name in ("unbound", "onnxruntime"):
        assert pd.read_csv(
            folder / f"difference_{name}.csv", dtype={"layer": str}
        ).dropna().layer.sort_values().tolist() == [
            "0",
            "2",
            "4",
        ]


def test_a_time_is_the_same_in_every_table_and_plot(quick):
    (tuning, _), (profiler, _) = quick("tuning"), quick("vm_profiler")
    drawn = pd.read_csv(tuning / "figures" / "convergence.csv").groupby("strategy").measured_ms.last()
    summary = pd.read_csv(tuning / "strategy_summary.csv", index_col="Strategy")
    assert summary["Latency, ms"].to_dict() == pytest.approx(drawn.to_dict()) and len(drawn) == 2
    books, results = (pd.read_csv(profiler / f"{name}.csv", index_col="variant") for name in ("books", "results"))
    assert (books.kernel_sum_ms + books.vm_overhead_ms).tolist() == pytest.approx(
        results.median_ms[books.index].tolist()
    )
    assert books.vm_overhead_ms.min() >= 0


def test_plain_papermill_refuses_a_misspelled_parameter(tmp_path):
    done = papermill("tuning", "-p", "trails", 5, cwd=tmp_path)
    assert done.returncode != 0
    assert "trails: unknown parameter; the nearest is 'trials'" in done.stderr
    assert not (tmp_path / "outputs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tunning"], "'tuning'"),
        (["tuning", "-p", "trials", "-1"], "trials: must"),
        (["tuning", "-f", "absent.yaml"], "absent.yaml"),
        (["tuning", "-p", "model", "resnet5O"], "resnet50"),
    ],
)
def test_bad_input_exits_2(arguments, message, without_kernel, capfd):
    assert cli.main(["run", *arguments]) == 2
    printed = capfd.readouterr().err
    assert message in printed and "Traceback" not in printed, printed


def test_a_run_with_no_valid_trial_fails_with_the_first_cause(tmp_path):
    cell = '''
import tvm
from tvm.s_tir import meta_schedule as ms
from workbench.lab.search.adapter import as_candidate

@tvm.ir.utils.derived_object
class Broken(ms.search_strategy.PySearchStrategy):
    """Sums in float16, so each of its kernels computes the wrong thing."""
    def _initialize_with_tune_context(self, context):
        self.context, self.count = context, 0
    def pre_tuning(self, *_): pass
    def notify_runner_results(self, *_): pass
    def generate_measure_candidates(self):
        sch, self.count = tvm.s_tir.Schedule(self.context.mod), self.count + 1
        sch.unsafe_set_dtype(sch.get_sblock("sums"), 0, "float16")
        sch.annotate(sch.get_sblock("sums"), "number", self.count)
        return [as_candidate(sch)]

extra_strategies = {"broken": Broken}
'''
    values = dict(zip(SMALL[1::3], SMALL[2::3], strict=True))
    with pytest.raises(RunError, match=r"none of the 3 trials was valid.*wrong output"):
        run_cells(values | {"strategies": "", "start": "random", "trials": 3, "out": str(tmp_path / "run")}, cell)
    assert (
        pd.read_csv(tmp_path / "run" / "trials.csv")[["strategy", "status", "cause"]].values.tolist()
        == [["broken", "failed", "wrong"]] * 3
    )


def test_a_run_goes_on_after_ctrl_c_and_after_sigkill(without_kernel, tmp_path):
    flags = [
        "tune",
        "--numTrials=32",
        "--strategy=bayesian",
        "--acqFunc=ei",
        "--LogLimit=16",
        "--Heap",
        "--tag=007",
        *SMALL,
        "--out",
        "run",
    ]
    log = tmp_path / "run" / "trials.csv"

    def stop_after(lines, number):
        process = subprocess.Popen([WORKBENCH, *flags], cwd=tmp_path, stdout=subprocess.DEVNULL)
        while not log.exists() or log.read_text().count("\n") <= lines:
            assert process.poll() is None
            time.sleep(0.02)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        process.wait(60)
        _, alive = psutil.wait_procs(family, timeout=10)
        assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
        return process.returncode, log.read_text()

    status, first = stop_after(5, signal.SIGINT)
    assert (status, read_record(tmp_path / "run").status) == (130, "interrupted")
    _, second = stop_after(first.count("\n") + 4, signal.SIGKILL)
    assert read_record(tmp_path / "run").status == "running"
    assert cli.main(flags) == 0
    assert second.startswith(first)
    assert log.read_text().startswith(second)
    assert pd.read_csv(log).trial.tolist() == list(range(1, 33))
    assert read_record(tmp_path / "run").parameters["tag"] == "007"
    shared = pd.read_csv(tmp_path / "outputs" / "bayesian_dense_24x32x16.csv")
    assert shared[["trials", "cores", "kappa", "log", "min heap", "RML", "AcqFunc"]].values.tolist() == [
        [32, 1, 0.1, 16, True, False, "ei"]
    ]
    assert shared["min"][0] <= shared["median"][0] <= shared["max"][0]


def test_build_only_spends_no_trial(without_kernel, tmp_path):
    assert cli.main(["tune", "--buildOnly", *SMALL, "-p", "peers", "stock_tvm,openvino", "--out", "run"]) == 0
    assert pd.read_csv(tmp_path / "run" / "trials.csv").empty
    assert pd.read_csv(tmp_path / "run" / "results.csv").status.tolist() == ["ok"] * 4
