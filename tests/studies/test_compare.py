"""What the compare study says of runs with made-up times."""

import json

import pandas as pd
import pytest

import workbench
from workbench.lab.timing.results import Measurement, results_table
from workbench.reports.plots import compare_plots, tuning_plots
from workbench.studies.compare import CompareStudy


@pytest.fixture
def compared(tmp_path, open_run):
    def compare(*runs):
        for number, (parameters, times) in enumerate(runs):
            run = workbench.Run("tuning", parameters | {"out": str(tmp_path / "runs" / str(number))})
            rows = [Measurement(name, samples_ms=[time] * 9) for name, time in times.items()]
            target = f"llvm znver3 x{run.parameters.threads}"
            run.save("results", results_table(rows, run.parameters.model, target, "float32", 1))
            if searches := [name for name in run.parameters.strategies if name in times]:  # each falls to a third
                points = [(name, 0, n, n, (4 - n) * times[name]) for name in searches for n in (1, 2, 3)]
                curves = pd.DataFrame(points, columns=["strategy", "repeat", "trial", "elapsed_s", "latency_ms"])
                run.save("curves", curves.assign(measured_ms=curves.latency_ms.where(curves.trial == 3)))
            run.finish([])
        folders = [str(tmp_path / "runs" / str(number)) for number in range(len(runs))]
        return CompareStudy(workbench.Run("compare", {"runs": folders, "out": str(tmp_path / "compare")}))

    return compare


def test_every_regression_is_named(compared):
    before = dict.fromkeys("abcdef", 10.0)
    study = compared(({}, before), ({}, before | {"b": 12, "e": 20, "c": 5, "d": 10.3}))
    named = [text.partition(" is slower")[0] for text in study.findings() if " is slower" in text]
    assert named == ["tuning: resnet50, e", "tuning: resnet50, b"]
    assert any(text.endswith("it takes 2 (2 to 2) times as long.") for text in study.findings())
    assert compare_plots.over_time(study.history) is not None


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
    assert next(study.findings()).startswith("On resnet50, bayesian's program takes 0.400 (0.400 to 0.400) times")
    assert study.contest_table(lambda each: each.summary()).Model.tolist() == ["resnet50"] * 2
    assert tuning_plots.convergence(*contest).png()


def test_seeds_of_a_contest_are_counted_as_wins_and_not_named_as_changes(compared):
    def search(seed, time):
        both = {"seed": seed, "strategies": "bayesian,evolutionary"}
        return both, {"untuned": 1.0, "bayesian": time, "evolutionary": 10.0}

    runs = [search(0, 5.0), search(1, 8.0), search(2, 11.0)]
    first, *others = compared(*runs).findings()
    assert "a verdict needs more seeds. It was the faster one with 2 of the 3 seeds." in first
    assert not any("slower" in text for text in others)


def test_a_seed_that_is_run_again_can_still_regress(compared):
    both = {"strategies": "bayesian,evolutionary"}
    study = compared(*((both, {"untuned": 1.0, "bayesian": time, "evolutionary": 10.0}) for time in (5.0, 9.0)))
    assert any(text.startswith("tuning: resnet50, bayesian is slower") for text in study.findings())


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
    assert any("on line 5" in text and "tile_x" in text for text in study.findings())
    assert compare_plots.log_progress(study.logs).data.name.nunique() == 2
    run.finish([])
