"""Plots for the tuning notebook."""

import itertools

import numpy as np
import pandas as pd

from workbench.common.tables import number
from workbench.reports.plots import charts
from workbench.reports.plots.theme import LIMIT, OTHERS, OURS, Plot, colours, error_bars, new_plot, of_all, series

PHASES = ["search", "build", "check", "run"]
MAX_ROWS = 14


def _variants(
    title: str, rows: pd.DataFrame, peers: list[str], value: str, unit: str, ends: charts.Ends | None = None
) -> Plot:
    colour = [OTHERS if variant in peers else OURS for variant in rows.variant]
    return charts.bars(title, rows, rows.variant, value, unit, ends, colour, rows[value].map(number))


def latency(results: pd.DataFrame, peers: list[str]) -> Plot:
    rows = results[results.status == "ok"].sort_values("median_ms")
    title = f"Latency, with {error_bars(rows[['rounds']])}"
    return _variants(title, rows, peers, "median_ms", "milliseconds (less is better)", charts.MILLISECONDS)


def throughput(results: pd.DataFrame, peers: list[str], peak_gflops: float) -> Plot:
    rows = results[results.status == "ok"].sort_values("gflops", ascending=False).assign(peak_gflops=peak_gflops)
    unit = "GFLOPS of the direct algorithm (Winograd and Strassen can pass the peak)"
    plot = _variants("Throughput", rows, peers, "gflops", unit)
    if np.isfinite(peak_gflops):
        charts.add_limit(plot, peak_gflops, f"Peak, {peak_gflops:.0f} GFLOPS")
    return plot


def algorithms(tried: pd.DataFrame) -> Plot | None:
    """Plot every algorithm that was tried, for the layers that take longest."""
    if tried.empty:
        return None
    shown = list(tried.groupby("choice").against_ms.median().nlargest(MAX_ROWS).index)
    rows = tried[tried.choice.isin(shown)].sort_values("ratio")
    title = of_all("Other algorithms, in the model", len(shown), tried.choice.nunique(), "layer shapes")
    unit = "time over the default's, with 95% intervals; the fastest is named"
    plot, axes = charts.named_rows(title, rows, map(_input_shapes, shown), unit)
    for kept, some in rows.groupby("kept"):
        colour, marker, label = (OURS, "D", "kept") if kept else (OTHERS, "o", "not kept")
        places, spread = some.choice.map(shown.index), charts.errors(some, "ratio", charts.LOW_HIGH)
        axes.errorbar(some.ratio, places, xerr=spread, fmt=marker, color=colour, lw=1, label=label)
    fastest = rows.drop_duplicates("choice").set_index("choice").algorithm[shown]
    axes.secondary_yaxis("right").set_yticks(range(len(shown)), list(fastest))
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
    unit, palette = "milliseconds saved, with 95% intervals", colours(rows.kind)
    plot = charts.bars(title, rows, names, "saved_ms", unit, charts.MILLISECONDS, rows.kind.map(palette))
    plot.add_colour_legend(palette)
    return plot


def _input_shapes(choice: str) -> str:
    return choice.partition(" -> ")[0]


def convergence(curves: pd.DataFrame) -> Plot | None:
    """Plot each strategy's median over its repeats, in a band from the worst repeat to the best."""
    if curves.empty:
        return None
    plot, panels = new_plot("Best so far, from the kernels' trials", curves, evidence="modelled", ncols=2, sharey=True)
    value, unit = ("gflops", "GFLOPS of the model") if curves.gflops.max() > 0 else ("latency_ms", "milliseconds")
    for strategy, rows, colour, _ in series(curves, "strategy"):
        for axes, progress in zip(panels, ("trial", "elapsed_s"), strict=True):
            repeats = rows.pivot_table(value, progress, "repeat").ffill().dropna()
            line = repeats.index, repeats.median(axis=1), repeats.min(axis=1), repeats.max(axis=1)
            charts.line_in_band(axes, *line, steps=True, color=colour, label=strategy)
    panels[0].set(xlabel="trials", ylabel=unit)
    panels[1].set(xlabel="wall time, seconds")
    high = curves[value].max()
    if high < 1.1 * curves[value].min():  # otherwise noise would fill the plot
        panels[0].set_ylim(0.85 * high, 1.03 * high)
    panels[0].legend()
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
