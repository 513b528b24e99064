"""Plots for the HVX study."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from workbench.reports.plots.charts import line_in_band, stacked_bars
from workbench.reports.plots.theme import Plot, new_plot, of_all, plain_log_axis, series

VECTOR_BYTES, MAX_PANELS, MAX_BARS = 128, 6, 16
MIX = {"hvx_loads": "HVX loads", "hvx_stores": "HVX stores", "hvx_other": "HVX arithmetic", "scalar": "scalar"}


def _against_size(title: str, rows: pd.DataFrame, value: str, unit: str, evidence: str, bound: str = "") -> Plot | None:
    """Draw a panel for each operator and dtype. A schedule's line is its best case, in a band up to its worst."""
    rows = rows.dropna(subset=value).astype({value: float})
    if rows.empty:
        return None
    cases = list(rows.groupby(["operator", "dtype"], sort=False))
    parts, title = cases[:MAX_PANELS], of_all(title, MAX_PANELS, len(cases), "operators and types")
    # The markers are hollow, because good schedules lie on top of each other.
    styles: dict[str, Any] = {
        name: {"color": colour, "marker": marker, "ms": 7, "mfc": "none"}
        for name, _, colour, marker in series(rows, "schedule")
    }
    both_ways, panel_rows = rows.auto_vectorise.nunique() > 1, math.ceil(len(parts) / 2)
    layout = {"nrows": panel_rows, "ncols": min(len(parts), 2), "squeeze": False, "sharex": True, "sharey": True}
    plot, panels = new_plot(title, rows, 0.95 + 2.5 * panel_rows, evidence, **layout)
    for axes, (name, part) in zip(panels.flat, parts, strict=False):
        for (schedule, automatic), same in part.groupby(["schedule", "auto_vectorise"], sort=False):
            low, high = same.groupby("vectors")[value].min(), same.groupby("vectors")[value].max()
            dashes = ":" if automatic and both_ways else "-"
            line_in_band(axes, low.index, high if value == "gops" else low, low, high, ls=dashes, **styles[schedule])
        if bound:
            axes.plot(part.groupby("vectors")[bound].first(), "k--", lw=1)
        axes.set(title=", ".join(name), xscale="log", yscale="log")
    plain_log_axis(panels[0, 0].xaxis, panels[0, 0].yaxis)
    for axes in panels.flat[len(parts) :]:
        axes.set_visible(False)
    for axes in panels[-1]:
        axes.set_xlabel("vectors of 128 bytes in each tensor")
    plot.figure.supylabel(unit, fontsize=10)
    if both_ways:
        styles["auto-vectorised"] = {"color": "grey", "ls": ":"}
    if bound:
        styles["bound"] = {"color": "black", "ls": "--", "lw": 1}
    plot.add_legend(6, handles=[Line2D([], [], label=name, **style) for name, style in styles.items()])
    return plot


def packets(results: pd.DataFrame) -> Plot | None:
    return _against_size("Packets a vector", results, "packets_per_vector", "packets a vector", "emulated", "bound")


def modelled_latency(table: pd.DataFrame, clock_ghz: float) -> Plot | None:
    rows = table.assign(least_us=table.bound * table.vectors / clock_ghz / 1e3)
    title = f"Least latency at {clock_ghz:g} GHz"
    return _against_size(title, rows, "latency_us", "microseconds", "modelled", "least_us")


def modelled_throughput(table: pd.DataFrame, clock_ghz: float) -> Plot | None:
    lanes = table.dtype.map(lambda name: VECTOR_BYTES / np.dtype(name).itemsize)
    rows, unit = table.assign(most_gops=lanes * clock_ghz / table.bound), "billions of elements a second"
    return _against_size(f"Most throughput at {clock_ghz:g} GHz", rows, "gops", unit, "modelled", "most_gops")


def measured_latency(timed: pd.DataFrame) -> Plot | None:
    if timed.empty:
        return None
    rows = timed.assign(latency_us=timed.median_ms * 1e3)
    return _against_size(f"Latency on {timed.target.iloc[0]}", rows, "latency_us", "microseconds", "measured")


def instruction_mix(results: pd.DataFrame) -> Plot | None:
    """Plot the inner loops of the first operator and dtype, at the largest size."""
    rows = results.dropna(subset="loop_packets")
    if rows.empty:
        return None
    rows = rows[(rows.operator == rows.operator.iloc[0]) & (rows.dtype == rows.dtype.iloc[0])]
    rows = rows[rows.vectors == rows.vectors.max()].drop_duplicates(["schedule", "loop_packets", *MIX])
    rows = rows.nsmallest(MAX_BARS, "loop_packets_per_vector")
    counts = rows.set_index("variant")[list(MIX)].rename(columns=MIX).astype(float)
    title = f"Inner loops of {rows.dtype.iloc[0]} {rows.workload.iloc[0]}"
    unit = "percent of instructions, then packets a vector"
    plot = stacked_bars(title, rows, 100 * counts.div(counts.sum(axis=1), axis=0), unit, "compiled")
    axes: Any = plot.figure.axes[0]
    axes.bar_label(axes.containers[-1], rows.loop_packets_per_vector.map("{:.3g}".format), padding=4)
    axes.set_xlim(0, 110)
    return plot
