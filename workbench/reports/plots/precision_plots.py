"""Plots for the precision study."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from workbench.reports.plots.charts import MILLISECONDS, errors, grouped_bars
from workbench.reports.plots.theme import (
    LIMIT,
    MARKERS,
    Plot,
    colours,
    new_plot,
    of_all,
    plain_log_axis,
    short,
    with_error_bars,
)

LEAST_PERCENT = 0.01  # a smaller loss is drawn here
KINDS = ["bfloat16", "int8", "int8_grouped", "int4", "float32", "a mix"]  # in the order of their colours
DEFAULT_STYLE: dict[str, Any] = {"color": "black", "markersize": 13, "fillstyle": "none"}


def trade_off(results: pd.DataFrame, budget: float) -> Plot | None:
    """A marker's shape gives the runtime, and its colour the precision."""
    rows = results.dropna(subset=["median_ms", "loss"])
    if rows.empty:
        return None
    kinds = rows.dtype.str.replace(r"mix \d+", "a mix", regex=True)
    rows = rows.assign(percent=(100 * rows.loss).clip(LEAST_PERCENT, 1e3), kind=kinds)
    palette = {name: colour for name, colour in colours(KINDS).items() if name in set(rows.kind)}
    markers = dict(zip(rows.variant.unique(), MARKERS, strict=False))
    plot, axes = new_plot(with_error_bars("Latency against loss", rows), rows, 4.8)
    for (variant, kind), some in rows.groupby(["variant", "kind"], sort=False):
        style = {"fmt": markers[variant], "color": palette.get(kind), "markersize": 8, "elinewidth": 1, "alpha": 0.85}
        style |= {} if kind in palette else DEFAULT_STYLE
        axes.errorbar(some.percent, some.median_ms, errors(some, "median_ms", MILLISECONDS), **style)
    best = rows[rows.chosen]
    if not rows.kind.isin(palette).all():
        axes.plot([], [], "s", label="by default", **DEFAULT_STYLE)
    axes.plot(best.percent, best.median_ms, "o", color=LIMIT, markersize=18, fillstyle="none", label="chosen")
    axes.axvline(100 * budget, color=LIMIT, linestyle="--", label="budget")
    axes.set(xscale="log", yscale="log", ylabel="milliseconds (less is better)")
    axes.set_xlabel(f"% loss on the inputs held out (less is better; {LEAST_PERCENT} stands for all below it)")
    plain_log_axis(axes.xaxis, axes.yaxis)
    shapes = [Line2D([], [], color="grey", marker=marker, linestyle="", label=name) for name, marker in markers.items()]
    tints = [Line2D([], [], color=colour, linewidth=6, label=name) for name, colour in palette.items()]
    axes.legend(
        handles=[*shapes, *tints, *axes.get_legend_handles_labels()[0]], loc="center left", bbox_to_anchor=(1, 0.5)
    )
    return plot


def layers(table: pd.DataFrame, count: int = 6) -> Plot | None:
    """`table` has the worst rows first."""
    names = table.layer.unique()
    rows = table[table.layer.isin(names[:count])]
    rows = rows.iloc[np.lexsort([rows.dtype.map(KINDS.index), pd.factorize(rows.layer)[0]])]
    rows = rows.assign(layer=rows.layer.astype(str).map(short), percent=100 * rows.output_loss)
    title = of_all("What rounding one layer does to the output", min(count, len(names)), len(names), "layers")
    return grouped_bars(title, rows, "layer", "dtype", "percent", "% of the float32 output")
