"""What was written against the first release, or stored by it, still works. `released/` holds what it wrote."""

import json
import shutil

import pandas as pd
import pytest
import tvm
from helpers import ROOT, needs

import workbench
from workbench.common import host
from workbench.compiler.targets.resolving import resolve_target
from workbench.reports.parameters.notebooks import declarations_of
from workbench.reports.runs.record import read_record, write_record
from workbench.runtime.runnable import reason_not_runnable
from workbench.studies.compare import CompareStudy
from workbench.studies.network_benchmark import NetworkStudy
from workbench.studies.tuning import TuningStudy

RELEASED = ROOT / "tests" / "released"
NOTEBOOKS = json.loads((RELEASED / "notebooks.json").read_text())


@pytest.fixture
def stored(tmp_path):
    needs(not reason_not_runnable(resolve_target(read_record(RELEASED / "tuning").target)), "an x86-64 Linux machine")
    return lambda name: shutil.copytree(RELEASED / name, tmp_path / "run")


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_released_notebook_finds_all_that_it_imports_and_uses(name):
    exec("\n".join(NOTEBOOKS[name]["imports"]), names := {})
    names["study"] = next(value for key, value in names.items() if key.endswith("Study"))
    assert all(eval(used, names) is not None for used in NOTEBOOKS[name]["uses"])
    assert set(NOTEBOOKS[name]["parameters"]) <= set(declarations_of(name).model_fields)


def test_an_export_runs_and_is_profiled(stored):
    program = workbench.load(stored("tuning") / "library")
    assert program.example.check(program.run(*program.example.inputs)) < 1e-4
    profile = workbench.profile(program, rounds=3)
    assert "mul" in profile.code(profile.operators.kernel[0])["Assembly"]
    assert all(map(tvm.tirx.get_tir_pipeline, ("workbench", "workbench-textures")))


def test_records_still_fit_their_kernel(stored):
    folder = stored("tuning")
    for records in (folder / "database", RELEASED / "records.json"):
        program = workbench.compile("dense:24x32x16", target=read_record(folder).target, records=records)
        assert [kernel.schedule for kernel in program.manifest.kernels.values()] == ["tuned"]


def test_a_tuning_run_resumes_with_its_trials(stored, open_run):
    before = pd.read_csv((folder := stored("tuning")) / "trials.csv")
    study = TuningStudy(open_run("tuning", **read_record(folder).parameters | {"trials": len(before) + 1}))
    pd.testing.assert_series_equal(study.search().latency_ms[:-1], before.latency_ms)
    assert not study.journal.notes


def test_a_network_run_resumes_with_its_cells(stored, open_run):
    before = pd.read_csv((folder := stored("network_benchmark")) / "results.csv")
    write_record(folder, read_record(folder).model_copy(update={"machine": host.machine()}))  # or it is timed anew
    study = NetworkStudy(open_run("network_benchmark", **read_record(folder).parameters))
    pd.testing.assert_series_equal(study.measure().median_ms, before.median_ms)
    assert (study.ablation().empty, "dense:24x32x16 in" in next(study.findings())) == (True, True)


def test_runs_are_compared(open_run):
    study = CompareStudy(open_run("compare", runs=[str(RELEASED)]))
    assert sorted(study.results().variant) == ["tuned", "untuned", "workbench"]
