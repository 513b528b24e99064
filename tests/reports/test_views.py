"""Plots and pages."""

from pathlib import Path

import pandas as pd
import pytest

from workbench.reports.pages.redacting import Redactor
from workbench.reports.plots import compare_plots


def test_home_paths_are_cut_to_their_last_part():
    assert (
        Redactor([]).text(f'see {Path.home()}/my work/m.onnx, "/home/ada/x/y.log" and /usr/lib')
        == 'see m.onnx, "y.log" and /usr/lib'
    )


@pytest.mark.parametrize(("results", "left_out"), [(4, False), (30, True)])
def test_a_comparison_plot_says_when_it_leaves_results_out(results, left_out):
    rows = pd.DataFrame([(f"w{n}", run) for n in range(results) for run in "ab"], columns=["workload", "run"])
    rows = rows.assign(series=rows.workload, variant="v", notebook="n", target="cpu", unit="ms", started="2026-01-01")
    rows = rows.assign(value=1.0, speedup=1.0, low=0.9, high=1.1, verdict="no difference", evidence="measured")
    rows = rows.assign(label=rows.run, settings="")
    logs = pd.concat([rows.assign(log="log", number=1, latency_ms=1.0)] * 2)
    plots = [compare_plots.speedups(rows), compare_plots.side_by_side(rows), compare_plots.over_time(rows)]
    plots += [compare_plots.log_progress(records) for records in (logs, logs.drop_duplicates("workload"))]
    assert [" of " in plot.title for plot in plots] == [left_out] * 5
