"""The table of `workbench.race`, as a plot and as sentences."""

import numpy as np
import pandas as pd

from workbench.common.statistics import Interval
from workbench.common.tables import number
from workbench.reports.plots.theme import LIMIT, OTHERS, OURS, Plot, bar_height, error_bars, new_plot, short


def ratios(table: pd.DataFrame) -> Plot:
    rows = table.dropna(subset="ratio")[::-1]
    plot, axes = new_plot(
        f"Time over that of {short(table.variant.iloc[0])}, with {error_bars(rows)}",
        rows,
        bar_height(len(rows)),
        evidence=table.evidence.iloc[0],
    )
    errors = np.abs(rows[["ratio_low", "ratio_high"]].to_numpy(float).T - rows.ratio.to_numpy(float))
    shades = rows.verdict.map({"faster": OURS, "slower": LIMIT}).fillna(OTHERS)
    bars = axes.barh(rows.variant.map(short), rows.ratio, xerr=errors, color=shades, error_kw={"lw": 1})
    axes.bar_label(
        bars,
        [f"{number(row.median_ms)} ms, {row.verdict.removesuffix(' to tell')}" for row in rows.itertuples()],
        padding=4,
    )
    axes.axvline(1, color="black", lw=0.8)
    axes.set(xlabel="ratio of times (less is better)", xlim=(0, 1.35 * rows.ratio_high.max()))
    axes.grid(axis="y", visible=False)
    return plot


def findings(table: pd.DataFrame) -> list[str]:
    first, *others = table.dropna(subset="ratio").itertuples()
    time = Interval(first.median_ms, first.low_ms, first.high_ms)
    found = [f"The baseline, “{first.variant}”, takes {time} ms on {first.target}."]
    for row in others:
        ratio = Interval(row.ratio, row.ratio_low, row.ratio_high)
        found.append(f"Against that, “{row.variant}” takes {ratio} times as long: {row.verdict}.")
    return found
