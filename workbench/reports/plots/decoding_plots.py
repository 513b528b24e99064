"""Plots for the decoding study."""

import pandas as pd

from workbench.reports.plots.charts import LOW_HIGH, MILLISECONDS, curves, grouped_bars
from workbench.reports.plots.theme import Plot


def first_token(results: pd.DataFrame) -> Plot | None:
    rows = results[results.step == "prompt"]
    title = "Time to the first token"
    return grouped_bars(title, rows, "dtype", "variant", "median_ms", "milliseconds (less is better)", MILLISECONDS)


def speed(results: pd.DataFrame) -> Plot | None:
    rows = results[results.step == "token"]
    rows = rows.assign(case=rows.dtype, low=1e3 / rows.high_ms, high=1e3 / rows.low_ms)
    axes = {"xlabel": "tokens of context at the start", "ylabel": "tokens a second", "ylim": (0, None)}
    return curves(
        "Generation by the length of the context", rows, "context", "tokens_per_s", LOW_HIGH, "workload", **axes
    )


def bandwidth(table: pd.DataFrame) -> Plot | None:
    rows = table.assign(after=table.context.map("after {:,}".format), percent=100 * table.bandwidth_share)
    unit = "% of the memory's measured bandwidth"
    return grouped_bars(
        "The bandwidth that a token uses; past 100%, its weights are in the cache",
        rows,
        "after",
        "dtype",
        "percent",
        unit,
        mark=100,
    )


def breakdown(table: pd.DataFrame) -> Plot | None:
    return grouped_bars("Where a token's time goes", table, "part", "dtype", "median_ms", "milliseconds")


def perplexity(table: pd.DataFrame) -> Plot | None:
    return grouped_bars("Perplexity", table, "dtype", "variant", "perplexity", "perplexity (less is better)")
