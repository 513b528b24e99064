"""The search over algorithms, and how its choices are stored and applied."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Function, families, plan_of
from torch import nn

import workbench
from workbench.common.migrations import FIRST_RELEASE_ALGORITHMS
from workbench.compiler.choices import APART, DIRECT
from workbench.compiler.records.database import Record, write_records
from workbench.compiler.records.record_files import export_records
from workbench.compiler.spaces.tasks import extract_tasks
from workbench.lab.tuning import builder, selection
from workbench.reports.plots import tuning_plots
from workbench.studies.tuning import TuningStudy

MODEL = "conv2d:32x16x16x32x3x1x1"


def two_blocks():
    parts = {"point": nn.Conv2d(16, 96, 1), "window": nn.Conv2d(96, 96, 3, groups=96), "dense": nn.Linear(1024, 512)}
    module = Function(lambda m, x, y: (m.window(m.point(x).relu()), m.dense(y)), **parts)
    return module, (torch.randn(1, 16, 30, 30), torch.randn(512, 1024))


def families_of(program):
    return {kernel.family: kernel.schedule for kernel in program.manifest.kernels.values()}


def test_every_other_algorithm_is_tried_once_and_never_beside_its_rival():
    module, inputs = two_blocks()
    plan = plan_of(module, *inputs)
    variants = list(selection._variants(plan))
    others = [(key, name) for key, choice in plan.choices.items() for name in choice.algorithms[1:]]
    assert sorted(each for variant in variants for each in variant.items()) == sorted(others)
    assert {APART, DIRECT} <= set(variants[0].values())


@pytest.mark.parametrize(("size", "chained"), [(3, True), (11, False)])
def test_a_convolution_over_a_deep_patch_is_chained_only_by_search(size, chained):
    plan = plan_of(nn.Sequential(nn.Conv2d(3, 64, size, 2), nn.MaxPool2d(3, 2)), torch.randn(1, 3, 96, 96))
    (choice,) = (each for each in plan.choices.values() if APART in each.algorithms)
    assert ("chain" in families(plan)) == chained
    assert set(choice.algorithms) > {APART}


def test_the_first_releases_records_keep_their_layers_algorithms(tmp_path):
    module, inputs = two_blocks()
    first = plan_of(module, *inputs, algorithms=FIRST_RELEASE_ALGORITHMS)
    assert not {"chain", "strassen"} & set(families(first))
    task = next(task for task in extract_tasks(first).values() if task.kernel.family == "depthwise")
    trace = json.dumps(task.default().trace.as_json(), default=lambda each: each.value)
    write_records(tmp_path, [(task, Record(task.identity, "", 1e-3, trace))])
    found = families_of(workbench.compile(module, inputs, threads=1, records=tmp_path))
    assert (found["depthwise"], found["strassen"]) == ("tuned", "default")


def test_a_faster_algorithm_is_kept_stored_and_applied(open_run, monkeypatch, tmp_path):
    """The clock is rigged, since no test may depend on speed: direct convolution takes a tenth of the time."""
    real = builder.summed_timelines

    def rigged(*arguments, **options):
        for timeline in (timelines := real(*arguments, **options)):
            timeline.duration_ms[:] = 1 if any(name.startswith("winograd") for name in timeline.kernels) else 0.1
        return timelines

    monkeypatch.setattr(builder, "summed_timelines", rigged)
    monkeypatch.setattr("workbench.compiler.choices.MOST_TRIED", 99)
    monkeypatch.setattr("workbench.compiler.kernels.cpu.winograd.MAX_PRODUCTS", 4)
    given = {"model": MODEL, "threads": 1, "trials": 2, "strategies": "random", "peers": [], "rounds": 6}
    study = TuningStudy(run := open_run("tuning", **given))
    result = study.tune()
    tried = result.algorithms
    assert tried.algorithm[tried.kept].tolist() == [DIRECT]
    assert set(result.trials.task) == {name for name in result.tasks if name.startswith("conv")}
    assert study.compare().variant.tolist() == ["untuned", "algorithms alone", "tuned"]
    changes = study.gain_table()
    assert "winograd 2x2 → direct" in changes.change.tolist() and np.isfinite(changes.saved_ms).all()
    assert study.contest().curves.trial.tolist() == [0, 1, 2]
    assert "1 of the 1 choice of algorithm" in " ".join(study.findings())
    assert tuning_plots.algorithms(tried).png() and tuning_plots.gains(changes).png()

    export_records([run.folder], file := tmp_path / "records.json")
    for records in (run.folder, file):
        assert "conv" in families_of(workbench.compile(MODEL, threads=1, records=records, cache=False))
    assert "winograd" in families(result.default_plan)
    resumed = study.tune()
    pd.testing.assert_series_equal(resumed.algorithms.kept, tried.kept)
    assert resumed.tasks.keys() == result.tasks.keys() and len(resumed.trials) == 2
    with pytest.raises(workbench.RunError, match="run the cell with `compare` first"):
        study.findings()


def test_a_damaged_file_of_algorithms_is_named(tmp_path):
    write_records(tmp_path, [])
    (tmp_path / "algorithms.json").write_text('[{"choice": 1}]')
    with pytest.raises(workbench.InputError, match=r"algorithms\.json cannot be read"):
        workbench.compile(MODEL, records=tmp_path)
