"""Plots for the HVX study."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from workbench.reports.plots.theme import Plot, bar_height, colours, new_plot, of_all, plain_log_axis, short

VECTOR_BYTES, MAX_PANELS, MAX_BARS = 128, 6, 16
MIX = {"hvx_loads": "HVX loads", "hvx_stores": "HVX stores", "hvx_other": "HVX arithmetic", "scalar": "scalar"}
SIZE = "vectors of 128 bytes in each tensor"


def _against_size(
    title: str, rows: pd.DataFrame, value: str, unit: str, evidence: str, bound: str | None = None
) -> Plot | None:
    """A panel for each operator and dtype. A schedule's line is its best over other axes, in a band to its worst."""
    if (rows := rows.dropna(subset=value).astype({value: float})).empty:
        return None
    cases = list(rows.groupby(["operator", "dtype"], sort=False))
    parts, title = cases[:MAX_PANELS], of_all(title, MAX_PANELS, len(cases), "operators and types")
    columns, palette = min(len(parts), 2), colours(rows.schedule)
    # Hollow markers of their own, since good schedules lie on top of each other.
    styles: dict[str, Any] = {
        name: {"color": colour, "marker": marker, "ms": 7, "mfc": "none"}
        for (name, colour), marker in zip(palette.items(), itertools.cycle("osx^+Dv"))
    }
    both = rows.auto_vectorise.nunique() > 1
    shape = {"columns": columns, "rows": -(-len(parts) // columns), "squeeze": False, "sharex": True, "sharey": True}
    plot, panels = new_plot(title, rows, 1.2 + 2.5 * shape["rows"], evidence=evidence, **shape)  # type: ignore[arg-type]
    for axes, (name, part) in zip(panels.flat, parts, strict=False):
        for (schedule, automatic), same in part.groupby(["schedule", "auto_vectorise"], sort=False):
            span, style = same.groupby("vectors")[value].agg(["min", "max"]), styles[schedule]
            axes.plot(span["max" if value == "gops" else "min"], ls=":" if automatic and both else "-", **style)
            axes.fill_between(span.index, span["min"], span["max"], color=style["color"], alpha=0.1, lw=0)
        if bound:
            axes.plot(part.groupby("vectors")[bound].first(), "k--", lw=1)
        axes.set(title=", ".join(name), xscale="log", yscale="log")
    plain_log_axis(panels[0, 0].xaxis)
    plain_log_axis(panels[0, 0].yaxis)
    for axes in panels.flat[len(parts) :]:
        axes.set_visible(False)
    for axes in panels[-1]:
        axes.set_xlabel(SIZE)
    plot.figure.supylabel(unit, fontsize=10)
    handles = [Line2D([], [], label=name, **style) for name, style in styles.items()]
    handles += [Line2D([], [], color="grey", ls=":", label="auto-vectorised")] * both
    handles += [Line2D([], [], color="black", ls="--", lw=1, label="bound")] * bool(bound)
    plot.figure.legend(handles=handles, loc="outside lower right", ncols=min(len(handles), 6), frameon=False)
    return plot


def packets(results: pd.DataFrame) -> Plot | None:
    return _against_size("Packets a vector", results, "packets_per_vector", "packets a vector", "emulated", "bound")


def modelled_latency(table: pd.DataFrame, clock_ghz: float) -> Plot | None:
    rows = table.assign(least_us=table.bound * table.vectors / clock_ghz / 1e3)
    return _against_size(
        f"Least latency at {clock_ghz:g} GHz", rows, "latency_us", "microseconds", "modelled", "least_us"
    )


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
    """The inner loops of the first operator and dtype, at the largest size."""
    if (rows := results.dropna(subset="loop_packets")).empty:
        return None
    rows = rows[(rows.operator == rows.operator.iloc[0]) & (rows.dtype == rows.dtype.iloc[0])]
    rows = rows[rows.vectors == rows.vectors.max()].drop_duplicates(["schedule", "loop_packets", *MIX])
    rows = rows.nsmallest(MAX_BARS, "loop_packets_per_vector")[::-1]
    title = f"Inner loops of {rows.dtype.iloc[0]} {rows.workload.iloc[0]}"
    plot, axes = new_plot(title, rows, bar_height(len(rows)) + 0.4, evidence="compiled")
    shares = rows[list(MIX)].astype(float).pipe(lambda mix: 100 * mix.div(mix.sum(axis=1), axis=0))
    for kind, label in MIX.items():
        bars = axes.barh(range(len(rows)), shares[kind], left=shares.cumsum(axis=1)[kind] - shares[kind], label=label)
    axes.bar_label(bars, [f"{value:.3g}" for value in rows.loop_packets_per_vector], padding=4)
    axes.set_yticks(range(len(rows)), [short(name) for name in rows.variant])
    axes.set(xlabel="percent of instructions, then packets a vector", xlim=(0, 110))
    plot.figure.legend(loc="outside lower right", ncols=4, frameon=False)
    return plot
