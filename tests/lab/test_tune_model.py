"""`workbench.tune`."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close, example_in
from torch import nn
from tvm import te, topi

import workbench
from workbench import InputError
from workbench.compiler.backends.stock import StockBackend
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend import compiling
from workbench.frontend.compiling import Settings
from workbench.frontend.opening import open_source
from workbench.lab.tuning import selection
from workbench.lab.tuning.journal import Journal

X = torch.randn(24, 16, generator=torch.Generator().manual_seed(0))


def perceptron(extra_layer=False):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), *([nn.Linear(32, 8)] if extra_layer else [])).eval()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def schedules(program):
    return {name: kernel.schedule for name, kernel in program.manifest.kernels.items()}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A search that is interrupted after two trials, and resumed. The fastest trial wins, whatever the clock says."""
    out, add = tmp_path_factory.mktemp("tune") / "out", Journal.add

    def add_then_interrupt(journal, trial, sch):
        add(journal, trial, sch)
        if trial.trial == 2:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Journal, "add", add_then_interrupt)
        patch.setattr(selection, "_winner", lambda finalists, *times: finalists[:1])
        with pytest.raises(KeyboardInterrupt):
            workbench.tune(perceptron(), X, trials=3, strategy="bayesian", out=out, threads=1)
        before = pd.read_csv(out / "trials.csv")
        return workbench.tune(perceptron(), X, trials=4, strategy="bayesian", out=out, threads=1), out, before


def test_an_interrupted_search_goes_on_to_a_larger_budget(tuned):
    program, out, before = tuned
    trials, stored = program.trials, pd.read_csv(out / "trials.csv")
    assert trials.trial.tolist() == stored.trial.tolist() == [1, 2, 3, 4] and len(before) == 2
    np.testing.assert_allclose(trials.latency_ms[:2], before.latency_ms, 1e-5)
    assert list(trials) == [*stored, "gflops", "evidence", "config"]
    assert set(trials.evidence) == {"measured"} and trials.gflops.gt(0).all()


def test_the_program_runs_exports_and_is_compiled_again_from_its_records(tuned, tmp_path):
    program, out, _ = tuned
    assert "tuned" in schedules(program).values()
    assert_close(program, perceptron(), X + 1)
    assert_close(workbench.load(program.export(tmp_path / "export")), perceptron(), X)
    again = workbench.compile(perceptron(), X, threads=1, records=out, cache=False)
    assert (schedules(again), again.source()) == (schedules(program), program.source())


@pytest.mark.parametrize(
    ("extra_layer", "options", "what"),
    [(True, {}, "model"), (False, {"threads": 2}, "target"), (False, {"dtype": "float16"}, "dtype")],
)
def test_a_folder_of_another_search_is_refused_and_stays_as_it_was(tuned, extra_layer, options, what):
    before = contents(out := tuned[1])
    with pytest.raises(InputError, match=f"out: .* holds a search with another {what};"):
        workbench.tune(perceptron(extra_layer), X, trials=5, out=out, **{"threads": 1} | options)
    assert contents(out) == before


@pytest.mark.parametrize("name", ["notes.txt", "trials.csv", "search.txt"])
def test_a_folder_of_other_files_is_refused_and_stays_as_it_was(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=r"out: .* holds files that workbench\.tune did not write"):
        workbench.tune(perceptron(), X, out=tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": nn.ReLU()}, "inputs: a module needs"),
        ({"trials": 0}, "trials: must"),
        ({"seed": -1}, "seed: must"),
        ({"minutes": 0}, "minutes: must"),
        ({"strategy": "baysian"}, "strategy: .* nearest is 'bayesian'"),
        ({"kapa": 1}, "kapa: .* nearest is 'kappa'"),
        ({"out": 3}, "out: "),
        ({"history": "absent"}, "history: there is no"),
        ({"records": "absent"}, "records: there is no"),
        ({"dtype": "float8"}, "dtype: "),
        ({"threads": 0}, "threads: "),
        ({"disable": "nothing"}, "disable: "),
        ({"calibration": [X]}, "calibration: "),
        ({"rpc_port": 0}, "rpc_port: must"),
    ],
)
def test_a_bad_argument_is_named_before_the_model_is_opened(arguments, message, tmp_path):
    with pytest.raises(InputError, match=message):
        workbench.tune(**{"model": "no such model", "out": tmp_path / "out"} | arguments)
    assert not any(tmp_path.iterdir())


def test_a_search_takes_the_users_strategy_and_earlier_records_and_shows_progress(tuned, capsys):
    class Guessing(workbench.Strategy):
        def propose(self, count):
            told.append(len(self.measured))
            return [self.random_point() for _ in range(count)]

    told = []
    program = workbench.tune(perceptron(), X, 2, Guessing, threads=1, records=tuned[1])
    assert program.trials.strategy.tolist() == ["Guessing"] * 2
    assert "trial 2 of 2" in capsys.readouterr().err
    assert told[0] == 4


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(example_in("tuning.md", "workbench.tune").replace("trials=64", "trials=2"), names := {})
    assert len(names["program"].trials) == 2
    assert_close(names["same"], names["model"], names["x"])


def test_an_onnx_file_is_tuned(tmp_path):
    torch.onnx.export(perceptron(), (X,), path := tmp_path / "model.onnx", dynamo=False)
    program = workbench.tune(path, trials=2, strategy="random", threads=1)
    assert program.trials.status.tolist() == ["ok", "ok"]
    assert_close(program, perceptron(), X)


def test_a_users_kernel_stays_as_it_is_while_the_others_are_tuned():
    x, w, bias = te.placeholder((24, 32)), te.placeholder((8, 32)), te.placeholder((8,))
    kernel = workbench.kernel([x, w, bias, topi.nn.dense(x, w, bias)], threads=1)
    program = workbench.tune(perceptron(True), X, trials=18, strategy="random", threads=1, kernels={"2": kernel})
    (own,) = (name for name, schedule in schedules(program).items() if schedule == "own")
    assert own not in set(program.trials.task) and set(program.trials.status) == {"ok"}
    assert_close(program, perceptron(True), X)


def test_stock_programs_export_quietly_in_several_threads_and_leave_stderr_open(tmp_path, capfd):
    source, settings = open_source(perceptron(), X), Settings(resolve_target(threads=1), backend=StockBackend())
    programs = [compiling.compile(source, settings) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda number: programs[number].export(tmp_path / str(number)), range(3)))
    os.write(2, b"still open")
    assert capfd.readouterr().err == "still open"
