"""Plots for the network benchmark."""

import pandas as pd

from workbench.reports.plots.charts import (
    LOW_HIGH,
    MILLISECONDS,
    RATIOS,
    SPEEDUPS,
    curves,
    grouped_bars,
    with_gflops_interval,
)
from workbench.reports.plots.theme import Plot, of_all, short


def _timed(results: pd.DataFrame) -> pd.DataFrame:
    rows = results[(results.status == "ok") & (results.evidence == "measured")]
    # The other runtimes may run in another dtype than ours, so a bar's group is named for ours.
    dtype = rows.groupby("cell").dtype.transform("first")
    return rows.assign(group=rows.workload.map(short) + (", " + dtype if dtype.nunique() > 1 else ""))


def latency(results: pd.DataFrame) -> Plot | None:
    title, unit = "Latency", "milliseconds (less is better)"
    return grouped_bars(title, _timed(results), "group", "variant", "median_ms", unit, MILLISECONDS, "target")


def throughput(results: pd.DataFrame) -> Plot | None:
    rows = with_gflops_interval(_timed(results))
    unit = "GFLOPS of the direct algorithm"
    return grouped_bars("Throughput", rows, "group", "variant", "gflops", unit, LOW_HIGH, "target")


def speedup(results: pd.DataFrame) -> Plot | None:
    rows, unit = _timed(results), "its time over the workbench's (above 1, the workbench is faster)"
    rows = rows.assign(speedup=rows.speedup.mask(rows.variant.str.startswith("without ")))  # each keeps its colour
    title, interval = "Speed-up over each runtime", SPEEDUPS
    return grouped_bars(title, rows, "group", "variant", "speedup", unit, interval, "target", mark=1)


def ablation(table: pd.DataFrame) -> Plot | None:
    rows = table.assign(group=table.workload.map(short) + (", " + table.dtype if table.dtype.nunique() > 1 else ""))
    title, unit = "What each pass is worth", "time without it, over the time with it"
    return grouped_bars(title, rows, "group", "without", "ratio", unit, RATIOS, "target", mark=1)


def layers(table: pd.DataFrame, count: int = 10) -> Plot | None:
    """Plot the slowest layers of each cell of the grid."""
    if table.empty:
        return None
    rows = table.groupby(["cell", "workload", "dtype", "variant", "layer"], sort=False).median_ms.sum().reset_index()
    slowest = rows.groupby(["cell", "layer"]).median_ms.transform("max")
    rows = rows[slowest.groupby(rows.cell).rank(method="dense", ascending=False) <= count]
    names = rows.layer.astype(str).str.partition(", ")[0]  # a kernel goes by the first of its layers
    rows = rows.assign(panel=rows.workload + ", " + rows.dtype, layer=names.map(short))
    return grouped_bars("The slowest layers", rows, "layer", "variant", "median_ms", "milliseconds", panel="panel")


def occupancy(kernels: pd.DataFrame, count: int = 6) -> Plot | None:
    """Plot the occupancy of each cell's CUDA kernels with the most FLOPs, which come first in the table."""
    if kernels.empty or not kernels.flops_share.any():
        return None
    kernels = kernels[kernels.flops_share > 0]
    rows = kernels.groupby("cell").head(count)
    first_layer = rows.layers.astype(str).str.partition(",")[0].map(lambda name: short(name, 30))
    rows = rows.assign(
        panel=rows.workload + ", " + rows.target + ", " + rows.dtype,
        label=first_layer + rows.flops_share.map(" ({:.0%} of FLOPs)".format),
        limit="limited by " + rows.limited_by.astype(str),
        percent=(100 * rows.modelled_occupancy).round(),
    )
    title = of_all("Occupancy of the CUDA kernels", len(rows), len(kernels), "with the most FLOPs")
    unit = "% of a multiprocessor's warps"
    return grouped_bars(title, rows, "label", "limit", "percent", unit, panel="panel", mark=100, evidence="modelled")


def losses(table: pd.DataFrame, count: int = 8) -> Plot | None:
    """Plot the layers of each quantised network that lose most accuracy by themselves."""
    if table.empty:
        return None
    layers = table.dropna(subset="own_loss").drop_duplicates(["workload", "dtype", "layer"])
    rows = layers.sort_values("own_loss", ascending=False).groupby(["workload", "dtype"]).head(count)
    rows = rows.assign(layer=rows.layer.astype(str).map(short), percent=100 * rows.own_loss)
    title = of_all("What each layer loses to quantising", len(rows), len(layers), "that lose most")
    return grouped_bars(title, rows, "layer", "dtype", "percent", "% of its float32 output", panel="workload")


def sizes(table: pd.DataFrame, vary: str) -> Plot | None:
    if table.empty:
        return None
    rows = table.assign(panel=table.workload + ", " + table.dtype)
    axes = {"xlabel": vary.replace("_", " "), "ylabel": "milliseconds", "yscale": "log"}
    return curves("Latency against size", rows, "size", "median_ms", MILLISECONDS, "panel", **axes)
