"""Plots of a user's kernels."""

import pandas as pd

from workbench.common.tables import number
from workbench.reports.plots import charts
from workbench.reports.plots.theme import OTHERS, OURS, Plot, error_bars, new_plot, plain_log_axis, series, short


def steps(results: pd.DataFrame, peak_gflops: float | None = None) -> Plot:
    """Plot a race of schedules in the order that they were written, each with its gain over the one before."""
    rows = charts.with_gflops_interval(results.dropna(subset="gflops"))
    rows = rows.assign(gain=rows.gflops / rows.gflops.shift())
    title = f"Each schedule, and its speed over the one before, with {error_bars(rows)}"
    labels = rows.gflops.map(number) + rows.gain.map(lambda gain: "" if pd.isna(gain) else f" ({number(gain)}x)")
    plot = charts.bars(title, rows, rows.variant.map(short), "gflops", "GFLOPS", charts.LOW_HIGH, labels=labels)
    if peak_gflops:
        charts.add_limit(plot, peak_gflops, f"FMA peak, {number(peak_gflops)} GFLOPS")
    return plot


def trials(table: pd.DataFrame) -> Plot:
    value, unit = ("gflops", "GFLOPS") if table.gflops.max() > 0 else ("latency_ms", "milliseconds")
    failed = table[value].isna().sum()
    plot, axes = new_plot("Each trial, and the best so far" + (f"; {failed} failed" if failed else ""), table)
    for strategy, rows, colour, marker in series(table.dropna(subset=value), "strategy"):
        best = rows[value].cummax() if value == "gflops" else rows[value].cummin()
        axes.scatter(rows.trial, rows[value], 18, colour, marker=marker, alpha=0.6)
        axes.step(rows.trial, best, where="post", color=colour, label=strategy)
    axes.set(xlabel="trial", ylabel=unit, ylim=(0, None))
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.legend()
    return plot


def sizes(table: pd.DataFrame) -> Plot:
    rows, value, ends, unit = table.dropna(subset="median_ms"), "median_ms", charts.MILLISECONDS, "milliseconds"
    if rows.gflops.max() > 0:
        rows, value, ends, unit = charts.with_gflops_interval(rows), "gflops", charts.LOW_HIGH, "GFLOPS"
    plot, axes = new_plot(f"By size, with {error_bars(rows)}", rows)
    places = {size: at for at, size in enumerate(table["size"].unique())}
    for variant, line, colour, marker in series(rows, "variant"):
        spread = charts.errors(line, value, ends)
        axes.errorbar(line["size"].map(places), line[value], spread, color=colour, marker=marker, label=short(variant))
    axes.set_xticks(list(places.values()), [short(str(size), 20) for size in places])
    axes.set(xlabel="size", ylabel=unit, ylim=(0, None))
    axes.legend()
    return plot


def roofline(rows: pd.DataFrame) -> Plot:
    plot, axes = new_plot("Roofline", rows)
    counted = rows[rows.flops > 0]
    for kernel, points, colour, marker in series(counted, "kernel"):
        for row in points.itertuples():
            label = f"{short(kernel)}: {row.roofline_share:.0%} of the roof, bound by {row.bound_by}"
            axes.plot(row.intensity, row.gflops, marker, color=colour, markersize=8, label=label)
    charts.add_roof(axes, counted.intensity, rows.peak_gflops.median(), rows.bandwidth_gb_s.median())
    axes.set_ylabel("GFLOPS")
    plot.add_legend(1)
    return plot


def packets(table: pd.DataFrame) -> Plot | None:
    rows = table.dropna(subset="packets").assign(evidence="emulated")
    if rows.empty:
        return None
    names, unit = rows.workload + ", " + rows.variant, "times the bound (less is better)"
    colour, labels = [OURS if "vrmpy" in name else OTHERS for name in rows.variant], rows.over_bound.map(number)
    plot = charts.bars("Packets over the bound", rows, names, "over_bound", unit, None, colour, labels, mark=1)
    plot.figure.axes[0].set(xscale="log", xlim=(0.5, 3 * rows.over_bound.max()))
    plain_log_axis(plot.figure.axes[0].xaxis)
    return plot
