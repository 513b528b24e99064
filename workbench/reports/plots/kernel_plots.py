"""Plots of a user's kernels."""

import numpy as np
import pandas as pd

from workbench.common.tables import number
from workbench.reports.plots.theme import (
    LIMIT,
    MARKERS,
    OTHERS,
    OURS,
    Plot,
    bar_height,
    colours,
    error_bars,
    new_plot,
    plain_log_axis,
    short,
    with_gflops_interval,
)


def _evidence(rows: pd.DataFrame) -> str:
    return ", ".join(rows.evidence.dropna().unique())


def steps(results: pd.DataFrame, peak_gflops: float | None = None) -> Plot:
    """A race of schedules in the order that they were written, each with its gain over the one before."""
    rows = with_gflops_interval(results.dropna(subset="gflops"))
    rows = rows.assign(gain=rows.gflops / rows.gflops.shift())
    title = f"Each schedule, and its speed over the one before, with {error_bars(rows)}"
    plot, axes = new_plot(title, rows, bar_height(len(rows)) + 0.3, evidence=_evidence(rows))
    errors = np.abs(rows[["low", "high"]].to_numpy(float).T - rows.gflops.to_numpy(float))
    bars = axes.barh(rows.variant.map(short), rows.gflops, xerr=errors, color=OURS, error_kw={"lw": 1})
    labels = [number(row.gflops) + f" ({number(row.gain)}x)" * bool(at) for at, row in enumerate(rows.itertuples())]
    axes.bar_label(bars, labels, padding=4, bbox={"facecolor": "white", "edgecolor": "none", "pad": 1})
    if peak_gflops:
        axes.axvline(peak_gflops, color=LIMIT, linestyle="--", label=f"FMA peak, {number(peak_gflops)} GFLOPS")
        plot.figure.legend(loc="outside lower right", frameon=False)
    axes.set(xlabel="GFLOPS", xlim=(0, 1.25 * max(rows.high.max(), peak_gflops or 0)))
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    return plot


def trials(table: pd.DataFrame) -> Plot:
    value, unit = ("gflops", "GFLOPS") if table.gflops.max() > 0 else ("latency_ms", "milliseconds")
    rows = table.dropna(subset=value)
    failed = f"; {len(table) - len(rows)} failed" * (len(rows) < len(table))
    plot, axes = new_plot(f"Each trial, and the best so far{failed}", table, evidence=_evidence(table))
    for (strategy, colour), marker in zip(colours(rows.strategy).items(), MARKERS, strict=False):
        ours = rows[rows.strategy == strategy]
        best = ours[value].cummax() if value == "gflops" else ours[value].cummin()
        axes.scatter(ours.trial, ours[value], 18, colour, marker=marker, alpha=0.6)
        axes.step(ours.trial, best, where="post", color=colour, label=strategy)
    axes.set(xlabel="trial", ylabel=unit, ylim=(0, None))
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.legend(frameon=False)
    return plot


def sizes(table: pd.DataFrame) -> Plot:
    rows = table.dropna(subset="median_ms")
    if has_flops := rows.gflops.max() > 0:
        rows = with_gflops_interval(rows)
    value, ends = ("gflops", ["low", "high"]) if has_flops else ("median_ms", ["low_ms", "high_ms"])
    plot, axes = new_plot(f"By size, with {error_bars(rows)}", rows, evidence=_evidence(rows))
    places = {size: at for at, size in enumerate(table["size"].unique())}
    for (variant, colour), marker in zip(colours(rows.variant).items(), MARKERS * len(rows), strict=False):
        ours = rows[rows.variant == variant]
        errors = np.abs(ours[ends].to_numpy(float).T - ours[value].to_numpy(float))
        axes.errorbar(ours["size"].map(places), ours[value], errors, color=colour, marker=marker, label=short(variant))
    axes.set_xticks(list(places.values()), [short(str(size), 20) for size in places])
    axes.set(xlabel="size", ylabel="GFLOPS" if has_flops else "milliseconds", ylim=(0, None))
    axes.legend(frameon=False)
    return plot


def roofline(rows: pd.DataFrame) -> Plot:
    plot, axes = new_plot("Roofline", rows, 4)
    peak, bandwidth = rows.peak_gflops.median(), rows.bandwidth_gb_s.median()
    ridge, counted = peak / bandwidth, rows[rows.flops > 0]
    span = np.array([min([ridge, *counted.intensity]) / 2, ridge, max([ridge, *counted.intensity]) * 2])
    roof = f"{bandwidth:.0f} GB/s from memory, {peak:.0f} GFLOPS peak"
    axes.plot(span, np.minimum(span * bandwidth, peak), color=LIMIT, label=roof)
    for row, marker in zip(counted.itertuples(), MARKERS * len(rows), strict=False):
        label = f"{short(row.kernel)}: {row.roofline_share:.0%} of the roof, bound by {row.bound_by}"
        axes.plot(row.intensity, row.gflops, marker, markersize=8, label=label)
    axes.set(xscale="log", yscale="log", xlabel="FLOPs per byte of operands", ylabel="GFLOPS")
    axes.margins(y=0.15)
    plain_log_axis(axes.xaxis)
    plain_log_axis(axes.yaxis)
    plot.figure.legend(frameon=False, loc="outside lower right")
    return plot


def packets(table: pd.DataFrame) -> Plot | None:
    if (rows := table.dropna(subset="packets")).empty:
        return None
    plot, axes = new_plot("Packets over the bound", rows, bar_height(len(rows)), evidence="emulated")
    shades = [OURS if "vrmpy" in name else OTHERS for name in rows.variant]
    bars = axes.barh(rows.workload + ", " + rows.variant, rows.over_bound, color=shades, log=True)
    axes.bar_label(bars, [number(each) for each in rows.over_bound], padding=4)
    axes.axvline(1, color=LIMIT, linestyle="--")
    axes.set(xlabel="times the bound (less is better)", xlim=(0.5, 3 * rows.over_bound.max()))
    plain_log_axis(axes.xaxis)
    axes.invert_yaxis()
    axes.grid(axis="y", visible=False)
    return plot
