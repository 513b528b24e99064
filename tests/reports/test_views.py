"""Plots, progress and pages."""

import types
from pathlib import Path

import pandas as pd
import pytest

from workbench.reports.pages.redacting import Redactor
from workbench.reports.plots import compare_plots, tuning_plots
from workbench.reports.session import progress


def test_home_paths_are_cut_to_their_last_part():
    assert (
        Redactor([]).text(f'see {Path.home()}/my work/m.onnx, "/home/ada/x/y.log" and /usr/lib')
        == 'see m.onnx, "y.log" and /usr/lib'
    )


@pytest.mark.parametrize(("results", "left_out"), [(8, False), (30, True)])
def test_a_comparison_plot_says_when_it_leaves_results_out(results, left_out):
    rows = pd.DataFrame([(f"w{n}", run) for n in range(results) for run in "ab"], columns=["workload", "run"])
    rows = rows.assign(series=rows.workload, variant="v", notebook="n", target="cpu", unit="ms", started="2026-01-01")
    rows = rows.assign(value=1.0, speedup=1.0, low=0.9, high=1.1, verdict="no difference", evidence="measured")
    logs = pd.concat([rows.assign(log="log", latency_ms=1.0)] * 2)
    plots = [compare_plots.speedups(rows), compare_plots.side_by_side(rows), compare_plots.over_time(rows)]
    plots += [compare_plots.log_progress(records) for records in (logs, logs.drop_duplicates("workload"))]
    assert [" of " in plot.title for plot in plots] == [left_out] * 5


def test_progress_in_jupyterlab_has_the_time_remaining_and_a_live_plot(monkeypatch):
    shown, seconds = [], iter([0, 0, 10, 10])
    monkeypatch.setattr(progress, "is_interactive", lambda: True)
    monkeypatch.setattr(progress, "display", shown.append)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: next(seconds)))
    curve = pd.DataFrame({"strategy": "random", "repeat": 0, "trial": [1, 2], "elapsed_s": [1, 2], "gflops": [3, 4]})
    bar, pictures = progress.Progress(), []
    for done in (1, 2):
        bar.update("trials", done, 5, lambda done=done: tuning_plots.convergence(curve.head(done)))
        pictures.append(shown[0].children[1].value)
    assert (len(shown), shown[0].children[0].children[1].value) == (1, "trials, about 30 s left")
    assert "<img" in pictures[0] != pictures[1]
