"""Plots of a user's kernels, searches and races. `workbench.plot` chooses the usual one for a table."""

import pandas as pd

from workbench.common.errors import InputError
from workbench.common.tables import number
from workbench.reports.plots import charts, explanation_plots, profile_plots
from workbench.reports.plots.theme import Plot, new_plot, series, short, with_error_bars


def ratios(table: pd.DataFrame) -> Plot:
    rows = table.dropna(subset="ratio")
    title = f"Each variant's time over that of “{short(table.variant.iloc[0], 24)}”"
    labels = [f"{number(row.median_ms)} ms, {row.verdict.removesuffix(' to tell')}" for row in rows.itertuples()]
    unit, colour = "ratio of times (less is better)", rows.verdict.map(charts.verdict_colour)
    return charts.bars(title, rows, rows.variant.map(short), "ratio", unit, charts.RATIOS, colour, labels, mark=1)


def steps(results: pd.DataFrame, peak_gflops: float | None = None) -> Plot:
    """Plot a race of schedules in the order that they were written, each with its gain over the one before."""
    rows = charts.with_gflops_interval(results.dropna(subset="gflops"))
    rows = rows.assign(gain=rows.gflops / rows.gflops.shift())
    title = "Each schedule's speed, and its gain over the one before"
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
    plot.add_legend()
    return plot


def sizes(table: pd.DataFrame) -> Plot:
    rows, value, ends, unit = table.dropna(subset="median_ms"), "median_ms", charts.MILLISECONDS, "milliseconds"
    if rows.gflops.max() > 0:
        rows, value, ends, unit = charts.with_gflops_interval(rows), "gflops", charts.LOW_HIGH, "GFLOPS"
    plot, axes = new_plot(with_error_bars("Speed by size", rows), rows)
    places = {size: at for at, size in enumerate(table["size"].unique())}
    for variant, line, colour, marker in series(rows, "variant"):
        spread = charts.errors(line, value, ends)
        axes.errorbar(line["size"].map(places), line[value], spread, color=colour, fmt="none")
        axes.plot(line["size"].map(places), line[value], color=colour, marker=marker, label=short(variant))
    axes.set_xticks(list(places.values()), [short(str(size), 20) for size in places])
    axes.set(xlabel="size", ylabel=unit, ylim=(0, None))
    plot.add_legend()
    return plot


def roofline(rows: pd.DataFrame) -> Plot:
    plot, axes = new_plot("Roofline", rows)
    counted = rows[rows.flops > 0]
    for kernel, points, colour, marker in series(counted, "kernel"):
        for row in points.itertuples():
            limit = "memory's bandwidth" if row.bound_by == "memory" else "peak"
            label = f"{short(kernel)}: {row.roofline_share:.0%} of the {limit}"
            axes.plot(row.intensity, row.gflops, marker, color=colour, markersize=8, label=label)
    charts.add_roof(axes, counted.intensity, rows.peak_gflops.median(), rows.bandwidth_gb_s.median())
    axes.set_ylabel("GFLOPS")
    plot.add_legend(1)
    return plot


def _minimized(table: pd.DataFrame) -> Plot:
    return trials(table.assign(strategy="best so far", gflops=0, evidence="as the objective gave them"))


# A table is drawn by the first entry whose columns it has.
PLOTS = (
    ({"size", "variant", "median_ms", "gflops"}, sizes),
    ({"variant", "median_ms", "ratio", "verdict"}, ratios),
    ({"trial", "strategy", "latency_ms", "gflops"}, trials),
    ({"trial", "latency_ms", "best_ms"}, _minimized),
    ({"kernel", "intensity", "peak_gflops"}, roofline),
    ({"limit", "ms", "share", "binds"}, explanation_plots.bounds),
    ({"packet", "slot", "kind"}, explanation_plots.slots),
    ({"knob", "importance", "relative_time"}, explanation_plots.knobs),
    ({"layer", "difference_ms"}, profile_plots.difference),
    ({"kernel", "family", "total_ms"}, profile_plots.top_kernels),
)


def plot(table: pd.DataFrame) -> Plot:
    """Draw the usual plot of a table that the workbench returned.

    Jupyter shows the result, and `.figure` is its matplotlib figure. Any other table raises InputError.
    """
    for columns, draw in PLOTS if isinstance(table, pd.DataFrame) and len(table) else ():
        if columns <= set(table) and (drawn := draw(table)):
            return drawn
    raise InputError(
        "table: must have rows, and come from race, race_sizes, minimize, importance, a kernel's trials or roofline, "
        "an explanation's bounds or packets, or a profile's operators or difference"
    )
