"""The network benchmark: its grid, other targets, and pre-tuned records."""

import json
import struct

import pandas as pd
import pytest
import torch
from helpers import dense_tasks, needs, quick_run
from test_search import FixedTimings, search

import workbench
from workbench import cli
from workbench.devices import arm_emulator
from workbench.devices.native_tools import check_cuda
from workbench.host import find_tool
from workbench.search import record_files
from workbench.studies.network_benchmark import NetworkStudy
from workbench.target_names import PRESETS
from workbench.targets import resolve_target

ARM, AARCH64, X86 = 40, 183, 62  # ELF's numbers for them


def test_the_notebook_runs_a_grid_and_goes_on_past_a_failing_cell(tmp_path):
    grid = ["-p", "model", "multilayer_perceptron,no_such_network", "-p", "rounds", 3]
    folder, results = quick_run("network_benchmark", *grid, cwd=tmp_path)
    ours = results[results.variant == "workbench"]
    assert ours.status.tolist() == ["ok", "ok", "failed", "failed"]
    assert (ours.evidence.tolist()[:2], ours.median_ms.notna().tolist()[:2]) == (
        ["measured", "compiled"],
        [True, False],
    )
    assert "unknown name" in ours.comment.iloc[2]
    peers = results[(results.cell == 0) & (results.variant != "workbench")]
    assert peers.variant.tolist() == ["onnxruntime", "openvino", "pytorch"]
    assert ((peers.speedup_low <= peers.speedup) & (peers.speedup <= peers.speedup_high)).all()
    assert (folder / "figures" / "speedup.png").exists()


def test_every_preset_builds_or_says_what_it_lacks(open_run):
    values = {"model": "depthwise:4x8x8x3", "target": list(PRESETS), "runtimes": "workbench", "run_networks": False}
    study = NetworkStudy(run := open_run("network_benchmark", **values))
    results = study.measure().set_axis(list(PRESETS))
    assert results.median_ms.isna().all()
    built = results[results.status == "ok"]
    assert set(built.evidence) == {"compiled"}
    assert set(results.index) - set(built.index) <= {"gfx900"}
    assert "ROCm" in results.comment["gfx900"] or results.status["gfx900"] == "ok"
    machines = {
        json.loads(json.loads((path.parent / "program.json").read_text())["target"]).get("mcpu"): path.read_bytes()
        for path in run.folder.glob("libraries/*/program.so")
    }
    assert [struct.unpack_from("<H", machines[cpu], 18)[0] for cpu in ("cortex-a53", "cortex-a72")] == [ARM, AARCH64]


def test_nvcc_refuses_bad_source():
    if not find_tool("nvcc"):
        pytest.skip("the CUDA toolkit is optional")
    with pytest.raises(workbench.RunError, match="undefined"):
        check_cuda("__global__ void kernel() { missing(); }", "sm_61")


def test_mobilenet_for_rk3399_matches_torch_under_qemu(open_run):
    needs(not arm_emulator.reason_not_emulated(resolve_target("rk3399")), "`workbench get-emulators --arm`")
    values = {"model": "mobilenet", "input_size": 64, "target": "rk3399", "runtimes": "workbench", "emulate": True}
    (row,) = NetworkStudy(open_run("network_benchmark", **values)).measure().itertuples()
    assert (row.status, row.evidence, 0 < row.error < 1e-4, pd.isna(row.median_ms)) == ("ok", "emulated", True, True)


def test_a_resumed_run_keeps_its_finished_cells(open_run):
    values = {"model": "dense:8x8x8", "runtimes": "workbench"}
    first = NetworkStudy(open_run("network_benchmark", **values)).measure()
    assert NetworkStudy(open_run("network_benchmark", **values)).measure().median_ms[0] == pytest.approx(
        first.median_ms[0]
    )


def test_exported_records_apply_by_hand_and_shipped_ones_by_themselves(tmp_path, monkeypatch):
    search(tmp_path / "run", dense_tasks(), "random", 5, FixedTimings(), start_from_default=False)
    file = tmp_path / "mine.json"
    assert cli.main(["export-records", str(tmp_path / "run"), "--out", str(file)]) == 0
    assert file.stat().st_size < 8000

    def schedules(**options):
        program = workbench.compile(torch.nn.Linear(16, 32), torch.randn(24, 16), **options)
        return [kernel.schedule for kernel in program.manifest.kernels.values()]

    assert (schedules(threads=1), schedules(threads=1, records=file)) == (["default"], ["tuned"])
    monkeypatch.setattr(record_files, "shipped_files", lambda: {"mine": file})
    assert (schedules(threads=1), schedules(threads=1, pretuned=False)) == (["tuned"], ["default"])
    assert (schedules(threads=2), schedules(threads=2, records="mine")) == (["default"], ["tuned"])


def test_the_shipped_records_still_fit_their_networks(open_run):
    values = {"model": "mobilenetv2", "target": "llvm -mcpu=znver3", "threads": 2, "run_networks": False}
    study = NetworkStudy(open_run("network_benchmark", runtimes="workbench", **values))
    study.measure()
    assert "Tuning records applied: the shipped records znver3" in " ".join(study.findings())


@pytest.mark.parametrize(
    ("flags", "notebook", "expected"),
    [
        (
            "benchmark --model rk3399 --target opencl --network resnet-18 --rpc-key k --dtype float16",
            "network_benchmark",
            {"model": ["resnet18"], "target": "mali-t860", "rpc_key": "k", "dtype": "float16"},
        ),
        (
            "evaluate -m vgg16 -t float16 -r h -p 1 -k k --debug",
            "network_benchmark",
            {"model": "vgg16", "target": "adreno", "rpc_host": "h", "rpc_port": "1", "per_layer": True},
        ),
        (
            "texture -t conv2d_NCHWc_KCRSk_tx_tune -m texture -s -T",
            "texture_conv2d",
            {"model": "mobilenetv1_1x1", "hierarchies": "texture_shared_local", "trials": 256},
        ),
    ],
)
def test_old_flags_set_the_notebooks_parameters(flags, notebook, expected, monkeypatch):
    calls = []
    monkeypatch.setattr("workbench.batch.run_notebook", lambda *arguments: calls.append(arguments))
    assert cli.main(flags.split()) == 0
    ((name, values),) = calls
    assert (name, {key: values[key] for key in expected}) == (notebook, expected)
    assert workbench.validation.validated(workbench.parameters.NOTEBOOKS[name], values)
