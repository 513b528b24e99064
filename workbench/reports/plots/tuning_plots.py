"""Plots for the tuning notebook."""

import itertools
from collections.abc import Mapping

import numpy as np
import pandas as pd

from workbench.common.tables import number
from workbench.reports.plots import charts
from workbench.reports.plots.theme import (
    LIMIT,
    OTHERS,
    OURS,
    PALETTE,
    Plot,
    colours,
    new_plot,
    of_all,
    plain_log_axis,
    series,
    short,
)

PHASES = ["search", "build", "check", "run"]
MAX_ROWS = 14
# For the programs that no search made. In print the searches get other dashes than these.
REFERENCE, REFERENCE_DASHES = "#444c55", ((0, (1, 2)), (0, (9, 3)), (0, (9, 2, 1, 2, 1, 2)), (0, (1, 5)), (0, (3, 6)))


def _variants(
    title: str, rows: pd.DataFrame, peers: list[str], value: str, unit: str, ends: charts.Ends | None = None
) -> Plot:
    colour = [OTHERS if variant in peers else OURS for variant in rows.variant]
    return charts.bars(title, rows, rows.variant, value, unit, ends, colour, rows[value].map(number))


def latency(results: pd.DataFrame, peers: list[str]) -> Plot:
    rows = results[results.status == "ok"].sort_values("median_ms")
    title = "Latency"
    return _variants(title, rows, peers, "median_ms", "milliseconds (less is better)", charts.MILLISECONDS)


def throughput(results: pd.DataFrame, peers: list[str], peak_gflops: float) -> Plot:
    """Plot GFLOPS of the direct algorithm. The part that a faster algorithm skips is drawn apart."""
    rows = results[results.status == "ok"].sort_values("gflops", ascending=False).assign(peak_gflops=peak_gflops)
    plot = _variants("Throughput", rows, peers, "gflops", "GFLOPS, counted for the direct algorithm")
    if (skipped := (rows.gflops - rows.executed_gflops).fillna(0)).max() > 0.01 * rows.gflops.max():
        label = "multiplications that Winograd and Strassen skip"
        plot.figure.axes[0].barh(range(len(rows)), skipped, left=rows.gflops - skipped, color=PALETTE[4], label=label)
    if np.isfinite(peak_gflops):
        charts.add_limit(plot, peak_gflops, f"the CPU's peak, {number(peak_gflops)} GFLOPS")
    return plot


def algorithms(tried: pd.DataFrame) -> Plot | None:
    """Plot every algorithm that was tried, for the layers that take longest."""
    if tried.empty:
        return None
    shown = list(tried.groupby("choice").against_ms.median().nlargest(MAX_ROWS).index)
    rows = tried[tried.choice.isin(shown)].sort_values("ratio")
    title = of_all("Other algorithms, in the model", len(shown), tried.choice.nunique(), "layer shapes")
    fastest = rows.drop_duplicates("choice").set_index("choice").algorithm
    names = [f"{_input_shapes(choice)}\nfastest: {fastest[choice]}" for choice in shown]
    plot, axes = charts.named_rows(title, rows, names, "time over the default's, with 95% intervals")
    for kept, some in rows.groupby("kept"):
        colour, marker, label = (OURS, "D", "kept") if kept else (OTHERS, "o", "not kept")
        places, spread = some.choice.map(shown.index), charts.errors(some, "ratio", charts.LOW_HIGH)
        axes.errorbar(some.ratio, places, xerr=spread, fmt="none", color=colour, lw=1)
        axes.plot(some.ratio, places, marker, color=colour, label=label)
    axes.axvline(1, color=LIMIT, linestyle="--")
    axes.grid(axis="y", visible=True)
    axes.set_xlim(right=min(axes.get_xlim()[1], 1.5))
    plot.add_legend()
    return plot


def gains(changes: pd.DataFrame) -> Plot | None:
    if changes.empty:
        return None
    rows = changes.head(MAX_ROWS)
    title = of_all("Where the gain came from", len(rows), len(changes), "changes")
    names = [f"{_input_shapes(row.where)}: {row.change}" for row in rows.itertuples()]
    unit, palette = "milliseconds saved", colours(rows.kind)
    plot = charts.bars(title, rows, names, "saved_ms", unit, charts.MILLISECONDS, rows.kind.map(palette))
    plot.add_colour_legend(palette)
    return plot


def _input_shapes(choice: str) -> str:
    return choice.partition(" -> ")[0]


def convergence(model: str, curves: pd.DataFrame, lines: Mapping[str, float]) -> Plot | None:
    """Plot each strategy's median over its seeds, in a band from the worst seed to the best."""
    if (curves := curves.assign(minutes=curves.elapsed_s / 60)).empty:
        return None
    evidence = "lines modelled from its kernels" + ", dots measured" * bool(curves.measured_ms.count())
    plot, panels = new_plot(
        f"Latency of {short(model, 24)} as the searches go on", curves, 4, evidence, ncols=2, sharey=True
    )
    for axes, progress in zip(panels, ("trial", "minutes"), strict=True):
        for strategy, rows, colour, marker in series(curves.sort_values("strategy", kind="stable"), "strategy"):
            seeds = rows.pivot_table("latency_ms", progress, "repeat").ffill().dropna()
            line = seeds.index, seeds.median(axis=1), seeds.min(axis=1), seeds.max(axis=1)
            charts.line_in_band(axes, *line, steps=True, color=colour, lw=2, label=short(strategy, 30))
            axes.scatter(
                rows[progress], rows.measured_ms, 22, colour, marker=marker, edgecolors="white", lw=0.5, zorder=3
            )
        for (name, time), dashes in zip(lines.items(), itertools.cycle(REFERENCE_DASHES)):
            axes.axhline(time, color=REFERENCE, ls=dashes, lw=1, label=f"{name}, {number(time)} ms")
        axes.set(xlabel="trials" if progress == "trial" else "minutes of search", yscale="log", xlim=(0, None))
    plot.figure.set_layout_engine("constrained", wspace=0.06)  # keeps the two panels' ticks apart
    low, high = panels[0].get_ylim()
    if curves.measured_ms.count():  # the first trials can be so slow that they would flatten the rest
        high = min(high, 2 * max([curves.measured_ms.max(), *lines.values()]))
    panels[0].set(ylabel="milliseconds (less is better)", ylim=(low, max(high, 1.15 * low)))  # or noise would fill it
    plain_log_axis(panels[0].yaxis)
    handles, labels = panels[0].get_legend_handles_labels()
    plot.add_legend(handles=handles, labels=labels)
    return plot


def against_optimum(curves: pd.DataFrame) -> Plot:
    plot, axes = new_plot("The optimum's time over the best so far: the mean over seeds", curves, evidence="recorded")
    for (strategy, rows, colour, _), dashes in zip(series(curves, "strategy"), itertools.cycle(charts.DASHES)):
        charts.line_in_band(axes, rows.trial, rows.share, rows.low, rows.high, ls=dashes, color=colour, label=strategy)
    later = curves[curves.trial >= min(3, curves.trial.max())]  # the first trials would flatten the rest
    axes.set(xlabel="trials", ylabel="share of the optimum's speed", ylim=(0.9 * later.share.min(), 1.01))
    axes.legend(loc="lower right")
    return plot


def time_split(searches: pd.DataFrame) -> Plot | None:
    if not searches.trials.sum():
        return None
    seconds = searches.groupby("strategy", sort=False)[[f"{phase}_s" for phase in PHASES]].mean()
    parts = seconds.set_axis(PHASES, axis=1)
    return charts.stacked_bars("Where a search's time goes", seconds.reset_index(), parts, "seconds")
