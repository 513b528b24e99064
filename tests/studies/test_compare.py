"""What the compare study says of runs with made-up times."""

import json
import re

import pandas as pd
import pytest
import torch

import workbench
from workbench.common.errors import UndecidedError
from workbench.lab.timing.results import Measurement, results_table
from workbench.reports.plots import compare_plots, tuning_plots
from workbench.studies.compare import CompareStudy


@pytest.fixture
def compared(tmp_path, open_run):
    def compare(*runs, baseline=None, programs=()):
        for number, (parameters, times) in enumerate(runs):
            run = workbench.Run("tuning", parameters | {"out": str(tmp_path / "runs" / str(number))})
            rows = [Measurement(name, samples_ms=[time] * 9) for name, time in times.items()]
            target = f"llvm znver3 x{run.parameters.threads}"
            run.save("results", results_table(rows, run.parameters.model, target, "float32", 1))
            if searches := [name for name in run.parameters.strategies if name in times]:  # each falls to a third
                points = [(name, 0, n, n, (4 - n) * times[name]) for name in searches for n in (1, 2, 3)]
                curves = pd.DataFrame(points, columns=["strategy", "repeat", "trial", "elapsed_s", "latency_ms"])
                run.save("curves", curves.assign(measured_ms=curves.latency_ms.where(curves.trial == 3)))
            for program in programs[number : number + 1]:
                program.export(run.workspace / "library", in_parts=True)
            run.finish([])
        folders = [str(tmp_path / "runs" / str(number)) for number in range(len(runs))]
        given = {"runs": folders, "baseline": None if baseline is None else folders[baseline], "rounds": 8}
        return CompareStudy(open_run("compare", **given, fail_on_regression=True))

    return compare


def gate(study):
    """The command line's exit status."""
    try:
        study.check_for_regression()
    except workbench.RunError as error:
        return 3 if isinstance(error, UndecidedError) else 1
    return 0


def test_every_regression_is_named(compared):
    before = dict.fromkeys([*"abcdef", "pytorch"], 10.0)
    study = compared(({}, before), ({}, before | {"b": 12, "e": 20, "c": 5, "d": 10.3}))
    assert re.findall(r"resnet50 as “(\w)” is ([\d.]+ times as \w+)", " ".join(study.findings())) == [
        ("e", "2 times as slow"),
        ("b", "1.20 times as slow"),
        ("c", "2 times as fast"),
    ]
    assert compare_plots.over_time(study.history) is not None


@pytest.mark.parametrize(
    ("times", "baseline", "status"),
    [
        ([(9, 5), (4, 5), (9, 5)], None, 1),  # as slow as the oldest run, but slower than the previous
        ([(9, 5), (4, 5), (9, 5)], 0, 0),
        ([(4, 5), (9, 5), (9, 5)], None, 0),  # an old regression does not fail every later run
        ([(4, 5), (9, 5), (9, 5)], 0, 1),
        ([(4, 5), (12, 15)], None, 0),  # the machine got busy
        ([(12, 15), (4.4, 5)], None, 1),  # it got quiet, which hides a slowdown
        ([(4, None), (9, None)], None, 3),
        ([(4, None), (4, None)], None, 0),
        ([(4, 5)], None, 3),
    ],
)
def test_the_gate_holds_the_newest_run_to_its_baseline_with_the_peers_as_a_yardstick(times, baseline, status, compared):
    runs = [({}, {"tuned": ours} | ({"onnxruntime": peer} if peer else {})) for ours, peer in times]
    assert gate(compared(*runs, baseline=baseline)) == status


def test_a_peer_on_other_threads_is_no_yardstick(compared):
    study = compared(({"threads": 1}, {"tuned": 10, "pytorch": 20}), ({"threads": 2}, {"tuned": 14, "pytorch": 15}))
    assert study.changes.verdict.tolist() == ["cannot tell"]
    assert "but the machine's load may explain that" in next(study.findings())


def test_stored_programs_are_raced_whatever_times_their_runs_stored(compared):
    def program(layers):
        model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(layers)))
        return workbench.compile(model, torch.randn(64, 256), threads=1)

    small, large = program(1), program(40)
    runs = [({}, {"tuned": time, "untuned": 2 * time}) for time in (1, 9, 5)]
    study = compared(*runs, programs=[small, small, large])
    assert study.changes[["verdict", "method"]].values.tolist() == [
        ["same program", "raced now"],
        ["slower", "raced now"],
        ["no difference", "across time, beside the raced program"],
        ["slower", "across time, beside the raced program"],
    ]
    assert gate(study) == 1


def test_a_sweeps_strategies_are_paired_by_seed_whatever_the_machines_speed_at_the_time(compared):
    runs = [
        ({"seed": seed, "strategies": name}, {"untuned": slowness, name: slowness * time * (1 + seed)})
        for seed in range(3)
        for name, time, slowness in (("bayesian", 2.0, 1.0 + 3 * seed), ("evolutionary", 5.0, 1.5))
    ]
    study = compared(*runs, ({"model": "bert", "strategies": "random"}, {"untuned": 1.0, "random": 1.0}))
    (contest,) = study.contests
    ours, _ = contest.pairs.itertuples()
    assert (ours.seeds, ours.time_ratio, ours.verdict, ours.trials_to_match) == (3, pytest.approx(0.4), "faster", 2)
    assert next(study.findings()).startswith("The resnet50 program from bayesian search is 2.50 times as fast")
    assert study.contest_table(lambda each: each.summary()).Model.tolist() == ["resnet50"] * 2
    assert tuning_plots.convergence(*contest).png()


def test_seeds_of_a_contest_are_counted_as_wins_and_not_named_as_changes(compared):
    def search(seed, time):
        both = {"seed": seed, "strategies": "bayesian,evolutionary"}
        return both, {"untuned": 1.0, "bayesian": time, "evolutionary": 10.0}

    runs = [search(0, 5.0), search(1, 8.0), search(2, 11.0)]
    first, *_ = (study := compared(*runs)).findings()
    assert "it takes more seeds to be sure. It won with 2 of the 3 seeds." in first
    assert study.changes.empty


def test_a_seed_that_is_run_again_can_still_regress(compared):
    both = {"strategies": "bayesian,evolutionary"}
    study = compared(
        *((both, {"untuned": 1.0, "bayesian": time, "evolutionary": 10.0, "pytorch": 1}) for time in (5.0, 9.0))
    )
    assert "resnet50 as “bayesian” is 1.80 times as slow" in next(study.findings())


def test_a_sweep_of_threads_shares_an_axis_and_is_no_trend(compared):
    study = compared(({"threads": 1}, {"tuned": 20}), ({"threads": 2, "peers": ["openvino"]}, {"tuned": 11}))
    assert study.run_table().label.tolist() == ["threads=1", "threads=2"]
    assert len(compare_plots.side_by_side(study.history).figure.axes) == 1
    assert compare_plots.over_time(study.history) is None


def test_a_sweep_of_models_is_ranked(compared):
    study = compared(({"model": "vgg16"}, {"tuned": 90, "openvino": 1}), ({"model": "resnet18"}, {"tuned": 11}))
    assert study.ranking()[["rank", "label", "median_ms"]].values.tolist() == [
        [1, "model=resnet18", 11],
        [2, "model=vgg16", 90],
    ]


def test_a_log_gives_each_workloads_best_schedule_and_its_line(tmp_path):
    def record(size, tile, seconds):
        config = {"index": tile, "code_hash": None, "entity": [["tile_x", "sp", [-1, tile]]]}
        task = ["llvm", "dense", [["TENSOR", [1, size], "float32"]], {}]
        return json.dumps({"input": task, "config": config, "result": [[seconds], 0, 1, 1], "version": 0.2})

    lines = [record(size, tile, abs(tile - 4.1) / 1e3) for size in (8, 16) for tile in (2, 4, 8)]
    (tmp_path / "a.log").write_text("\n".join(lines))
    study = CompareStudy(run := workbench.Run("compare", {"logs": str(tmp_path / "a.log"), "out": str(tmp_path / "c")}))
    assert study.log_table().line.tolist() == [2, 5]
    assert any("is on line 5, with tile_x -1x4" in text for text in study.findings())
    assert compare_plots.log_progress(study.logs).data.name.nunique() == 2
    run.finish([])
