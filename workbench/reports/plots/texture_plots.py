"""Plots for the texture study. Measured and recorded figures never share an axis."""

import pandas as pd
import seaborn

from workbench.reports.plots.theme import (
    OURS,
    Plot,
    bar_height,
    error_bars,
    grouped_bars,
    new_plot,
    short,
    with_gflops_interval,
)


def _timed(results: pd.DataFrame) -> pd.DataFrame:
    rows = results[results.status == "ok"]
    return rows.assign(kind=rows.dtype + ", " + rows.schedule.map(lambda name: short(name, 32)))


def throughput(results: pd.DataFrame) -> Plot | None:
    rows = with_gflops_interval(_timed(results))
    return grouped_bars(
        "Throughput on this device", rows, "hierarchy", "kind", "gflops", "GFLOPS", ("low", "high"), "workload"
    )


def latency(results: pd.DataFrame) -> Plot | None:
    title, interval = f"Latency on this device, with {error_bars(results)}", ("low_ms", "high_ms")
    return grouped_bars(title, _timed(results), "hierarchy", "kind", "median_ms", "milliseconds", interval, "workload")


def traffic(table: pd.DataFrame) -> Plot | None:
    rows = table.melt(["workload", "variant", "dtype"], ["global_mb", "texture_mb", "local_mb"], "memory", "megabytes")
    rows = rows[rows.megabytes > 0]
    rows = rows.assign(memory=rows.memory.str.removesuffix("_mb"), panel=rows.workload + ", " + rows.dtype)
    title, unit = "Bytes read and written by all work-items", "megabytes"
    return grouped_bars(
        title,
        rows.assign(variant=rows.variant.map(short)),
        "variant",
        "memory",
        "megabytes",
        unit,
        panel="panel",
        evidence="compiled",
    )


def published(table: pd.DataFrame) -> Plot | None:
    title = "The original study on an Adreno GPU, at full size"
    return grouped_bars(title, table, "hierarchy", "workload", "gflops", "GFLOPS", evidence="recorded")


def log_spread(logs: pd.DataFrame) -> Plot | None:
    if (rows := logs[logs.status == "ok"].astype({"gflops": float})).empty:
        return None
    rows = rows.assign(log=rows.log.map(short))[["log", "workload", "gflops"]]
    plot, axes = new_plot(
        "Every valid trial in your logs", rows, bar_height(rows.log.nunique()) + 0.6, evidence="recorded"
    )
    seaborn.stripplot(rows, x="gflops", y="log", color=OURS, size=3, alpha=0.5, jitter=0.3, ax=axes)
    axes.set(xlabel="GFLOPS", ylabel=None, xlim=(0, None))
    return plot
