"""Plots for the texture study. Measured and recorded figures never share an axis."""

import numpy as np
import pandas as pd

from workbench.common.tables import number
from workbench.reports.plots.charts import (
    LOW_HIGH,
    MILLISECONDS,
    ON_WHITE,
    grouped_bars,
    named_rows,
    with_gflops_interval,
)
from workbench.reports.plots.theme import LIMIT, OURS, Plot, new_plot, short

REUSE = {"reuse": "reads of each fetched byte", "staged_mb": "MB staged in local memory"}
REUSE |= {"barriers_per_item": "barriers for each work-item", "adreno_gflops": "GFLOPS on an Adreno GPU"}


def _timed(results: pd.DataFrame) -> pd.DataFrame:
    rows = results[results.status == "ok"]
    return rows.assign(kind=rows.dtype + ", " + rows.schedule.map(lambda name: short(name, 32)))


def throughput(results: pd.DataFrame) -> Plot | None:
    rows = with_gflops_interval(results.dropna(subset="gflops"))
    rows = rows.assign(layer=rows.workload + ", " + rows.dtype)
    rows = rows.loc[rows.groupby(["layer", "hierarchy"], sort=False).gflops.idxmax()]
    title, unit = "The best kernel of each memory hierarchy", "GFLOPS on this device (more is better)"
    return grouped_bars(title, rows, "layer", "hierarchy", "gflops", unit, LOW_HIGH)


def latency(results: pd.DataFrame) -> Plot | None:
    title, rows = "Latency on this device", _timed(results)
    return grouped_bars(title, rows, "hierarchy", "kind", "median_ms", "milliseconds", MILLISECONDS, "workload")


def traffic(table: pd.DataFrame) -> Plot | None:
    rows = table.melt(["workload", "variant", "dtype"], ["global_mb", "texture_mb", "local_mb"], "memory", "megabytes")
    rows = rows[rows.megabytes > 0]
    panels = rows.workload + ", " + rows.dtype
    rows = rows.assign(memory=rows.memory.str.removesuffix("_mb"), panel=panels, variant=rows.variant.map(short))
    title = "Bytes read and written by all work-items"
    return grouped_bars(title, rows, "variant", "memory", "megabytes", "megabytes", panel="panel", evidence="compiled")


def reuse(table: pd.DataFrame) -> Plot:
    """Draw the modelled work of each hierarchy above its published speed, with a column of panels for each layer."""
    layers = list(table.groupby("workload", sort=False))
    title = "What each hierarchy does, and its speed on an Adreno GPU"
    plot, panels = new_plot(title, table, 0.8 + 1.3 * len(REUSE), nrows=len(REUSE), ncols=len(layers), sharey=True)
    for own, (layer, rows) in zip(panels.T, layers, strict=True):
        for axes, (column, label) in zip(own, REUSE.items(), strict=True):
            drawn = axes.barh(rows.hierarchy, rows[column], color=LIMIT if column == "adreno_gflops" else OURS)
            axes.bar_label(drawn, rows[column].map(number), fontsize=8, **ON_WHITE)
            axes.set(xlim=(0, 1.3 * rows[column].max() or 1), ylim=(len(rows) - 0.4, -0.6), xticks=[])
            axes.set_xlabel(label, fontsize=9)
            axes.grid(visible=False)
        own[0].set_title(layer, loc="left", fontsize=10)
    plot.add_colour_legend({"modelled, with the default schedule": OURS, "recorded, in octoml/qualcomm": LIMIT})
    return plot


def log_spread(logs: pd.DataFrame) -> Plot | None:
    rows = logs[logs.status == "ok"].astype({"gflops": float})[["log", "workload", "gflops"]]
    if rows.empty:
        return None
    places, names = pd.factorize(rows.log)
    plot, axes = named_rows("Every valid trial in your logs", rows, map(short, names), "GFLOPS", "recorded")
    jitter = np.random.default_rng(0).uniform(-0.3, 0.3, len(rows))
    axes.scatter(rows.gflops, places + jitter, 9, OURS, alpha=0.5, lw=0)
    axes.set_xlim(left=0)
    return plot
