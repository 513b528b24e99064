"""The network benchmark: its grid, other targets, and pre-tuned records."""

import json
import re
import struct

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import FixedTimings, Function, dense_tasks, needs, search

import workbench
from workbench import cli
from workbench.common import host
from workbench.compiler.records import record_files
from workbench.compiler.targets.names import PRESETS
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend import compiling
from workbench.frontend.opening import open_source
from workbench.lab.devices.emulators import arm
from workbench.reports.plots import network_plots
from workbench.runtime import nvrtc
from workbench.runtime.targets import describe
from workbench.studies.network_benchmark import NetworkStudy

ARM, AARCH64, X86 = 40, 183, 62  # ELF's numbers for them


def test_the_notebook_runs_a_grid_and_goes_on_past_a_failing_cell(quick):
    folder, results = quick("network_benchmark")
    ours = results[results.variant == "workbench"]
    assert ours.status.tolist() == ["ok", "ok", "failed", "failed"]
    assert (ours.evidence.tolist()[:2], ours.median_ms.notna().tolist()[:2]) == (
        ["measured", "compiled"],
        [True, False],
    )
    assert "unknown name" in ours.comment.iloc[2]
    peers = results[(results.cell == 0) & ~results.variant.str.startswith(("workbench", "without"))]
    assert peers.variant.tolist() == ["onnxruntime", "openvino", "pytorch"]
    assert ((peers.speedup_low <= peers.speedup) & (peers.speedup <= peers.speedup_high)).all()
    same, unfused, *foreign = pd.read_csv(folder / "ablation.csv").itertuples()
    assert (same.without, same.comment, pd.isna(same.ratio)) == ("winograd", "the program is the same without it", True)
    assert (unfused.without, unfused.ratio_low <= unfused.ratio <= unfused.ratio_high) == ("fusion", True)
    assert [row.status for row in foreign] == ["skipped"] * 2
    assert {"speedup", "ablation"} <= {path.stem for path in folder.glob("figures/*.png")}


def test_a_wrong_name_in_without_lists_the_right_ones(open_run):
    with pytest.raises(workbench.InputError, match=r"without: 'fuson' .* winograd, .*fusion"):
        NetworkStudy(open_run("network_benchmark", without="fuson")).measure()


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


def test_mobilenet_for_rk3399_matches_torch_under_qemu(open_run):
    needs(not arm.reason_not_emulated(resolve_target("rk3399")), "`workbench get-emulators --arm`")
    values = {"model": "mobilenet", "input_size": 64, "target": "rk3399", "runtimes": "workbench", "emulate": True}
    (row,) = NetworkStudy(open_run("network_benchmark", **values)).measure().itertuples()
    assert (row.status, row.evidence, 0 < row.error < 1e-4, pd.isna(row.median_ms)) == ("ok", "emulated", True, True)


def test_exported_records_apply_by_hand_and_shipped_ones_by_themselves(tmp_path, monkeypatch, open_run):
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
    values = {"model": "dense:24x32x16", "threads": 1, "runtimes": "workbench", "out": str(tmp_path / "study")}
    study = NetworkStudy(open_run("network_benchmark", **values))
    study.measure()
    assert "Tuning records were applied: the shipped records mine, to 1 of" in " ".join(study.findings())


def test_a_files_algorithms_count_as_applied_only_where_they_change_one(tmp_path, open_run):
    model, target = "conv2d:32x16x16x32x3", resolve_target(threads=1)
    (key, choice), *_ = compiling.plan_of(open_source(model), compiling.Settings(target)).choices.items()
    for number, (name, applied) in enumerate(
        [("another layer", "No tuning records were applied."), (key, "'s algorithms.")]
    ):
        record = {"target": describe(target), "choice": name, "algorithm": choice.algorithms[1]}
        (file := tmp_path / "mine.json").write_text(
            json.dumps({"format_version": 2, "records": [], "algorithms": [record]})
        )
        values = {"records": str(file), "threads": 1, "runtimes": "workbench", "run_networks": False}
        study = NetworkStudy(open_run("network_benchmark", model=model, out=str(tmp_path / str(number)), **values))
        study.measure()
        assert list(study.findings())[-1].endswith(applied)


def test_a_resumed_run_keeps_its_cells_and_a_new_run_takes_its_program_from_the_cache(open_run, tmp_path, monkeypatch):
    values = {"model": "dense:8x8x8", "runtimes": "workbench"}
    first = NetworkStudy(open_run("network_benchmark", **values)).measure()
    resumed = NetworkStudy(open_run("network_benchmark", **values)).measure()
    assert resumed.median_ms[0] == pytest.approx(first.median_ms[0])
    monkeypatch.delattr(compiling, "build")
    again = NetworkStudy(open_run("network_benchmark", **values, run_networks=False, out=str(tmp_path / "again")))
    assert again.measure().status.tolist() == ["ok"]


def test_the_shipped_records_still_fit_their_networks():
    settings = compiling.Settings.from_keywords("llvm -mcpu=znver3", threads=2)
    plan = compiling.plan_of(open_source("mobilenetv2"), settings)
    assert settings.records.name == "the shipped records znver3" and settings.records.schedules(plan)


def test_a_cuda_cell_is_compiled_by_nvrtc_and_lists_its_kernels(open_run):
    needs(not nvrtc.reason_missing(), "the cuda extra")
    values = {"model": "dense:256x256x256", "target": "nvidia/nvidia-a100", "dtype": "float16", "run_networks": False}
    (row,) = NetworkStudy(open_run("network_benchmark", runtimes="workbench", **values)).measure().itertuples()
    assert (row.evidence, row.comment.endswith(f"{nvrtc.name()} accepts the source for sm_80")) == ("compiled", True)
    study = NetworkStudy(open_run("network_benchmark", runtimes="workbench", **values))  # resumed, from its files
    study.measure()
    product = study.kernels.iloc[0]
    assert (study.kernels.flops_share.sum(), product.tensor_cores, product.spill_bytes) == (pytest.approx(1), True, 0)
    assert product.shared_bytes >= 1024 and 0 < product.modelled_occupancy <= 1
    assert "no spills. 100% of its FLOPs are in kernels that use tensor cores" in " ".join(study.findings())
    assert network_plots.occupancy(study.kernels).title.endswith("(modelled)")
    assert study.cuda_table().registers.iloc[0] == product.registers


def test_a_text_model_is_timed_at_a_single_token(tmp_path, open_run):
    tokens = ({1: torch.export.Dim("tokens")},)
    exported = torch.export.export(torch.nn.Embedding(9, 8), (torch.arange(9)[None],), dynamic_shapes=tokens)
    torch.export.save(exported, path := tmp_path / "m.pt2")
    given = {"model": str(path), "sizes": "1", "vary": "sequence_length", "runtimes": "workbench"}
    (study := NetworkStudy(open_run("network_benchmark", **given))).measure()
    assert study.sweep.status.tolist() == ["ok"]


def test_a_dynamic_export_is_timed_at_each_size(tmp_path, open_run):
    batch = ({0: torch.export.Dim("batch")},)
    torch.export.save(
        torch.export.export(torch.nn.Linear(8, 8), (torch.randn(4, 8),), dynamic_shapes=batch), tmp_path / "m.pt2"
    )
    study = NetworkStudy(
        open_run("network_benchmark", model=str(tmp_path / "m.pt2"), sizes="6,1", runtimes="workbench")
    )
    study.measure()
    assert (study.sweep.gflops * study.sweep.median_ms * 1e6).round().tolist() == [128, 6 * 128]
    assert network_plots.sizes(study.sweep, "batch") and "any batch" in " ".join(study.findings())


def test_beside_bfloat16_each_runtime_is_labelled_with_the_precision_that_it_ran_in(open_run):
    given = {"model": "dense:8x32x64", "dtype": "bfloat16", "runtimes": "workbench,onnxruntime,openvino", "threads": 1}
    study = NetworkStudy(open_run("network_benchmark", **given))
    results, theirs = study.measure(), "bfloat16" if "avx512_bf16" in host.cpu_flags() else "float32"
    assert results.dtype.tolist() == ["bfloat16", "float32", theirs]
    assert ((results.error > 1e-4) == (results.dtype == "bfloat16")).all()
    assert any(
        re.match("ONNX Runtime.* ran in float32, and the workbench in bfloat16", each) for each in study.findings()
    )


def test_int8_shows_its_speed_beside_its_loss_and_the_layer_that_loses_most(tmp_path, open_run):
    torch.manual_seed(0)
    module = torch.nn.Sequential(
        torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 32), torch.nn.Linear(32, 8)
    )
    module[2].bias.data[0] = 50  # which leaves its other outputs few steps
    module[2].weight.data *= 4
    torch.export.save(torch.export.export(module, (torch.randn(4, 32),)), tmp_path / "m.pt2")
    np.save(tmp_path / "inputs.npy", np.random.default_rng(0).standard_normal((40, 32)))
    files = {"model": str(tmp_path / "m.pt2"), "calibration": str(tmp_path / "inputs.npy")}
    study = NetworkStudy(open_run("network_benchmark", **files, dtype="int8", runtimes="workbench,onnxruntime"))
    results = study.measure().set_index("variant")
    assert results.dtype.to_dict() == {"workbench": "int8", "workbench_float32": "float32", "onnxruntime": "int8"}
    (row,) = study.int8_table().itertuples()
    assert 0 < row.loss < 0.1 and row.speedup > 0 and row.worst_layer.startswith(("2", "3"))


def test_our_code_is_also_timed_through_torch_compile_and_from_c(open_run, tmp_path):
    module = Function(lambda self, x, nothing: self.dense(x), dense=torch.nn.Linear(16, 8))
    torch.export.save(torch.export.export(module, (torch.randn(4, 16), None)), tmp_path / "m.pt2")
    runtimes = ["workbench", "workbench_backend", "workbench_c"]
    run = open_run("network_benchmark", model=str(tmp_path / "m.pt2"), runtimes=runtimes, threads=1, rounds=3)
    results = NetworkStudy(run).measure()
    assert list(zip(results.variant, results.status, strict=True)) == [(each, "ok") for each in runtimes], (
        results.comment
    )
    assert (results.error < 1e-5).all() and (results.median_ms > 0).all()
