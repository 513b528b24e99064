"""What users stored with a release opens whole. `released/` holds files that those commits really wrote."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tvm
from helpers import needs, released

import workbench
from workbench.common import host
from workbench.compiler.targets.resolving import resolve_target
from workbench.reports.parameters.parameter_files import read_parameters
from workbench.runtime.runnable import reason_not_runnable
from workbench.studies.compare import CompareStudy
from workbench.studies.network_benchmark import NetworkStudy
from workbench.studies.tuning import TuningStudy

TARGET = "llvm -mcpu=x86-64-v3"


def unpacked(commit, tmp_path, monkeypatch):
    needs(not reason_not_runnable(resolve_target(TARGET)), "an x86-64 Linux machine with AVX2")
    monkeypatch.chdir(folder := released(commit, tmp_path))
    return folder


@pytest.fixture(params=["4d36ad1", "291b6f7"])
def stored(request, tmp_path, monkeypatch):
    return unpacked(request.param, tmp_path, monkeypatch)


@pytest.fixture
def second(tmp_path, monkeypatch):
    return unpacked("291b6f7", tmp_path, monkeypatch)


def read_json(path):
    return json.loads(path.read_text())


def assert_computes_the_model(program):
    session, image = onnxruntime.InferenceSession("model.onnx"), np.random.default_rng(0).random((1, 16, 24, 24), "f")
    np.testing.assert_allclose(program(image), session.run(None, {session.get_inputs()[0].name: image})[0], atol=1e-5)


def test_an_export_runs_and_is_profiled(stored):
    assert_computes_the_model(program := workbench.load("tuning/library"))
    profile = workbench.profile(program, rounds=3)
    assert set(profile.operators.kernel) == set(read_json(stored / "tuning/library/program.json")["kernels"])
    assert "fmadd" in profile.code("winograd_576x16x144")["Assembly"]
    assert all(map(tvm.tirx.get_tir_pipeline, ("workbench", "workbench-textures")))


def test_an_export_keeps_its_state(second):
    program = workbench.load("stateful")
    (ids,), (once,) = program.example.inputs, program.example.expected
    np.testing.assert_allclose([program(ids), program(ids)], [once, 2 * once], rtol=1e-5)
    program.reset()
    np.testing.assert_allclose(program(ids), once, rtol=1e-5)


def test_an_export_of_varying_shapes_takes_the_sizes_that_it_met_and_new_ones(second):
    program = workbench.load("varying")
    for rows in (3, 5, 7):
        x = np.random.default_rng(rows).random((rows, 8), "f")
        np.testing.assert_allclose(program(x), x @ np.arange(32).reshape(8, 4), rtol=1e-5)


@pytest.mark.parametrize("records", ["records.json", "tuning/database"])
def test_every_record_still_fits_its_kernel(records, stored):
    program = workbench.compile("model.onnx", target=TARGET, threads=1, records=records)
    tuned = {name for name, kernel in program.manifest.kernels.items() if kernel.schedule == "tuned"}
    assert tuned == set(pd.read_csv("tuning/trials.csv").task)
    assert_computes_the_model(program)


def test_a_tuning_run_resumes_from_its_parameter_file(stored, open_run):
    before = pd.read_csv("tuning/trials.csv")
    values = read_parameters(stored / "tuning.yaml") | {"trials": len(before) + 1, "out": "tuning"}
    result = TuningStudy(open_run("tuning", **values)).tune()
    pd.testing.assert_frame_equal(result.trials[["task", "latency_ms"]][:-1], before[["task", "latency_ms"]])
    assert not result.notes


def test_a_network_run_resumes_with_its_cells(stored, open_run):
    before, record = pd.read_csv("network_benchmark/results.csv"), read_json(stored / "network_benchmark/run.json")
    # On another machine, its cells would be timed again.
    (stored / "network_benchmark/run.json").write_text(json.dumps(record | {"machine": host.machine()}))
    study = NetworkStudy(open_run("network_benchmark", **record["parameters"] | {"out": "network_benchmark"}))
    pd.testing.assert_series_equal(study.measure().median_ms, before.median_ms)
    assert "dense:24x32x16" in " ".join(study.findings())


def test_runs_are_compared(stored, open_run):
    study = CompareStudy(open_run("compare", runs=[str(stored)]))
    assert sorted(study.results().variant) == ["pytorch", "tuned", "untuned", "workbench"]
