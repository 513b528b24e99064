"""Plots for the tuning notebook."""

import itertools

import numpy as np
import pandas as pd

from workbench.common.tables import number
from workbench.reports.plots.theme import LIMIT, OTHERS, OURS, Plot, bar_height, colours, error_bars, new_plot, of_all

PHASES = ["search", "build", "check", "run"]
MOST_ROWS = 14
DASHES = ("-", "--", "-.", ":")


def latency(results: pd.DataFrame, peers: list[str]) -> Plot:
    rows = results[results.status == "ok"].sort_values("median_ms", ascending=False)
    plot, axes = new_plot(f"Latency, with {error_bars(rows[['rounds']])}", rows, bar_height(len(rows)))
    spread = [rows.median_ms - rows.low_ms, rows.high_ms - rows.median_ms]
    bars = axes.barh(rows.variant, rows.median_ms, xerr=spread, color=_sides(rows, peers))
    axes.bar_label(bars, [number(value) for value in rows.median_ms], padding=4)
    axes.set(xlabel="milliseconds (less is better)", xlim=(0, 1.12 * rows.high_ms.max()))
    return plot


def throughput(results: pd.DataFrame, peers: list[str], peak_gflops: float) -> Plot:
    rows = results[results.status == "ok"].sort_values("gflops").assign(peak_gflops=peak_gflops)
    plot, axes = new_plot("Throughput", rows, bar_height(len(rows)) + 0.3)
    axes.bar_label(axes.barh(rows.variant, rows.gflops, color=_sides(rows, peers)), fmt="%.3g", padding=4)
    if np.isfinite(peak_gflops):
        axes.axvline(peak_gflops, color=LIMIT, linestyle="--", label=f"Peak, {peak_gflops:.0f} GFLOPS")
        plot.figure.legend(loc="outside lower right", frameon=False)
    axes.set(xlabel="GFLOPS of the direct algorithm (Winograd and Strassen can pass the peak)")
    axes.margins(x=0.1)
    return plot


def _sides(rows: pd.DataFrame, peers: list[str]) -> list[str]:
    return [OTHERS if variant in peers else OURS for variant in rows.variant]


def algorithms(tried: pd.DataFrame) -> Plot | None:
    """Every algorithm that was tried, for the layers that take longest."""
    if tried.empty:
        return None
    order = tried.groupby("choice").against_ms.median().sort_values().index
    shown = list(order[-MOST_ROWS:])
    rows = tried[tried.choice.isin(shown)].sort_values("ratio")
    title = of_all("Other algorithms, in the model", len(shown), len(order), "layer shapes")
    plot, axes = new_plot(title, rows, bar_height(len(shown)) + 0.7)
    place = rows.choice.map(shown.index)
    for kept, colour, marker in ((False, OTHERS, "o"), (True, OURS, "D")):
        if len(some := rows[rows.kept == kept]):
            spread, label = [some.ratio - some.low, some.high - some.ratio], "kept" if kept else "not kept"
            axes.errorbar(some.ratio, place[some.index], xerr=spread, fmt=marker, color=colour, lw=1, label=label)
    best = rows.drop_duplicates("choice").set_index("choice").loc[shown]
    axes.axvline(1, color=LIMIT, linestyle="--")
    axes.set_yticks(range(len(shown)), [_layer_shape(each) for each in shown])
    axes.secondary_yaxis("right").set_yticks(range(len(shown)), list(best.algorithm))
    axes.set(xlabel="time over the default's, with 95% intervals; the fastest is named")
    axes.set_xlim(right=min(axes.get_xlim()[1], 1.5))
    plot.figure.legend(loc="outside lower right", ncols=2, frameon=False)
    return plot


def gains(changes: pd.DataFrame) -> Plot | None:
    if changes.empty:
        return None
    rows = changes.head(MOST_ROWS)[::-1]
    title = of_all("Where the gain came from", len(rows), len(changes), "changes")
    plot, axes = new_plot(title, rows, bar_height(len(rows)) + 0.3)
    for kind, colour in colours(rows.kind).items():
        ours = (rows.kind == kind).to_numpy()
        spread = [(rows.saved_ms - rows.low_ms)[ours], (rows.high_ms - rows.saved_ms)[ours]]
        axes.barh(np.flatnonzero(ours), rows.saved_ms[ours], xerr=spread, color=colour, label=kind)
    axes.set_yticks(range(len(rows)), [f"{_layer_shape(row.where)}: {row.change}" for row in rows.itertuples()])
    axes.set(xlabel="milliseconds saved, with 95% intervals")
    plot.figure.legend(loc="outside lower right", ncols=2, frameon=False)
    return plot


def _layer_shape(choice: str) -> str:
    """Its first layer's operands."""
    return choice.partition(" -> ")[0]


def convergence(curves: pd.DataFrame) -> Plot | None:
    """The median over repeats, in a band from the worst to the best."""
    if curves.empty:
        return None
    plot, panels = new_plot(
        "Best so far, from the kernels' trials", curves, columns=2, evidence="modelled", sharey=True
    )
    column = "gflops" if curves.gflops.max() > 0 else "latency_ms"
    for strategy, colour in colours(curves.strategy).items():
        ours = curves[curves.strategy == strategy]
        for axes, progress in zip(panels, ("trial", "elapsed_s"), strict=True):
            table = ours.pivot_table(column, progress, "repeat").ffill().dropna()
            axes.step(table.index, table.median(axis=1), where="post", color=colour, label=strategy)
            axes.fill_between(
                table.index, table.min(axis=1), table.max(axis=1), step="post", color=colour, alpha=0.18, lw=0
            )
    panels[0].set(xlabel="trials", ylabel="GFLOPS of the model" if column == "gflops" else "milliseconds")
    panels[1].set(xlabel="wall time, seconds")
    if (high := curves[column].max()) < 1.1 * curves[column].min():  # or noise would fill the plot
        panels[0].set_ylim(0.85 * high, 1.03 * high)
    panels[0].legend(frameon=False)
    return plot


def against_optimum(curves: pd.DataFrame) -> Plot:
    plot, axes = new_plot("The optimum's time over the best so far: the mean over seeds", curves, evidence="recorded")
    for (strategy, colour), dashes in zip(colours(curves.strategy).items(), itertools.cycle(DASHES)):
        ours = curves[curves.strategy == strategy]
        axes.plot(ours.trial, ours.share, dashes, color=colour, label=strategy)
        axes.fill_between(ours.trial, ours.low, ours.high, color=colour, alpha=0.15, lw=0)
    early = curves[curves.trial >= min(3, curves.trial.max())]  # the first trials would flatten the rest
    axes.set(xlabel="trials", ylabel="share of the optimum's speed", ylim=(0.9 * early.share.min(), 1.01))
    axes.legend(frameon=False, loc="lower right")
    return plot


def time_split(searches: pd.DataFrame) -> Plot | None:
    if not searches.trials.sum():
        return None
    seconds = searches.groupby("strategy", sort=False)[[f"{phase}_s" for phase in PHASES]].mean()
    plot, axes = new_plot("Where a search's time goes", seconds.reset_index(), bar_height(len(seconds)) + 0.5)
    left = np.zeros(len(seconds))
    for phase in PHASES:
        axes.barh(seconds.index, seconds[f"{phase}_s"], left=left, label=phase)
        left += seconds[f"{phase}_s"].to_numpy()
    axes.set(xlabel="seconds")
    plot.figure.legend(loc="outside lower right", ncols=len(PHASES), frameon=False)
    return plot
