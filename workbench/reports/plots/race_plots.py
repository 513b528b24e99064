"""The table of `workbench.race`, as a plot and as sentences."""

import pandas as pd

from workbench.common.statistics import Interval
from workbench.common.tables import number
from workbench.reports.plots.charts import bars, verdict_colour
from workbench.reports.plots.theme import Plot, error_bars, short


def ratios(table: pd.DataFrame) -> Plot:
    rows = table.dropna(subset="ratio")
    title = f"Time over that of {short(table.variant.iloc[0])}, with {error_bars(rows)}"
    labels = [f"{number(row.median_ms)} ms, {row.verdict.removesuffix(' to tell')}" for row in rows.itertuples()]
    unit, ends = "ratio of times (less is better)", ("ratio_low", "ratio_high")
    return bars(title, rows, rows.variant.map(short), "ratio", unit, ends, rows.verdict.map(verdict_colour), labels, 1)


def findings(table: pd.DataFrame) -> list[str]:
    first, *others = table.dropna(subset="ratio").itertuples()
    time = Interval(first.median_ms, first.low_ms, first.high_ms)
    found = [f"The baseline, “{first.variant}”, takes {time} ms on {first.target}."]
    for row in others:
        ratio = Interval(row.ratio, row.ratio_low, row.ratio_high)
        found.append(f"“{row.variant}” takes {ratio} times as long as the baseline ({row.verdict}).")
    return found
