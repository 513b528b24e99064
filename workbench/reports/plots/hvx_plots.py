"""Plots for the HVX study."""

import numpy as np
import pandas as pd

from workbench.common.tables import number
from workbench.reports.plots.charts import LOW_HIGH, add_limit, bars, curves
from workbench.reports.plots.theme import OTHERS, OURS, Plot, of_all, plain_log_axis

VECTOR_BYTES, MAX_PANELS, MAX_CASES = 128, 6, 8


def _against_size(title: str, rows: pd.DataFrame, value: str, unit: str) -> Plot | None:
    """Draw a panel for each operator and dtype. A schedule's line is its best case, in a band up to its worst."""
    rows = rows.dropna(subset=value).astype({value: float})
    case = np.where(rows.auto_vectorise & (rows.auto_vectorise.nunique() > 1), "auto-vectorised", "")
    rows = rows.assign(panel=rows.operator + ", " + rows.dtype, variant=rows.schedule, case=case)
    panels, keys = rows.panel.unique(), list(rows.filter(["panel", "variant", "case", "vectors", "bound", "evidence"]))
    points = rows[rows.panel.isin(panels[:MAX_PANELS])].groupby(keys, sort=False)[value].agg(low="min", high="max")
    title, best = of_all(title, MAX_PANELS, len(panels), "operators and types"), "high" if value == "gops" else "low"
    axes = {"xlabel": "vectors of 128 bytes in each tensor", "ylabel": unit, "yscale": "log"}
    return curves(title, points.reset_index(), "vectors", best, LOW_HIGH, "panel", **axes)


def packets(results: pd.DataFrame) -> Plot | None:
    return _against_size("Packets a vector", results, "packets_per_vector", "packets a vector")


def schedules(headline: pd.DataFrame) -> Plot | None:
    """Plot each schedule's best and worst case among these rows, which share their operator, dtype and size."""
    rows = headline.dropna(subset="packets").sort_values("packets", kind="stable")
    if rows.empty:
        return None
    by_schedule = rows.groupby("schedule")
    ends = {*by_schedule.packets.idxmin(), *by_schedule.packets.idxmax()}
    rows, first = rows[rows.index.isin(ends)], rows.iloc[0]
    rows = rows if len(rows) <= MAX_CASES else pd.concat([rows.head(MAX_CASES - 1), rows.tail(1)])
    title, unit = f"Each schedule at its best and worst: {first['dtype']} {first.workload}", "packets for each vector"
    labels = rows.packets_per_vector.map(number)
    plot = bars(title, rows, rows.variant, "packets_per_vector", f"{unit} (less is better)", labels=labels)
    plot.figure.axes[0].set(xscale="log", xlim=(first.bound / 2, 2 * rows.packets_per_vector.max()))
    plain_log_axis(plot.figure.axes[0].xaxis)
    add_limit(plot, first.bound, f"the fewest possible, {first.bound:g}")
    return plot


def modelled_latency(table: pd.DataFrame, clock_ghz: float) -> Plot | None:
    rows = table.assign(bound=table.bound * table.vectors / clock_ghz / 1e3)
    return _against_size(f"Least latency at {clock_ghz:g} GHz", rows, "latency_us", "microseconds")


def modelled_throughput(table: pd.DataFrame, clock_ghz: float) -> Plot | None:
    lanes = table.dtype.map(lambda name: VECTOR_BYTES / np.dtype(name).itemsize)
    rows = table.assign(bound=lanes * clock_ghz / table.bound)
    return _against_size(f"Most throughput at {clock_ghz:g} GHz", rows, "gops", "billions of elements a second")


def measured_latency(timed: pd.DataFrame) -> Plot | None:
    if timed.empty:
        return None
    rows = timed.drop(columns="bound").assign(latency_us=timed.median_ms * 1e3)
    return _against_size(f"Latency on {timed.target.iloc[0]}", rows, "latency_us", "microseconds")


def products(table: pd.DataFrame) -> Plot | None:
    rows = table.dropna(subset="packets").assign(evidence="emulated")
    if rows.empty:
        return None
    names, unit = rows.workload + ", " + rows.variant, "times the bound (less is better)"
    colour, labels = [OURS if "vrmpy" in name else OTHERS for name in rows.variant], rows.over_bound.map(number)
    plot = bars("Packets over the bound", rows, names, "over_bound", unit, None, colour, labels, mark=1)
    plot.figure.axes[0].set(xscale="log", xlim=(0.5, 3 * rows.over_bound.max()))
    plain_log_axis(plot.figure.axes[0].xaxis)
    return plot
