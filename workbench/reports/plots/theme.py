"""The one plot theme."""

import io
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
import seaborn
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from workbench.common.statistics import MIN_ROUNDS, TOO_FEW
from workbench.common.tables import number

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
PALETTE = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000"]
MARKERS = "os^DvPX*"
OURS, OTHERS, LIMIT = PALETTE[0], "#9aa3ad", PALETTE[5]


@dataclass(frozen=True)
class Plot:
    title: str
    figure: Figure
    data: pd.DataFrame

    def png(self) -> bytes:
        self.figure.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()

    _repr_png_ = png  # for Jupyter


def new_plot(
    title: str,
    data: pd.DataFrame,
    height: float = 3.6,
    columns: int = 1,
    rows: int = 1,
    evidence: str = "measured",
    **shared: Any,
) -> tuple[Plot, Any]:
    """A plot whose title says where its values came from, and its axes."""
    seaborn.set_theme("notebook", "whitegrid", PALETTE, font_scale=0.9, rc={"grid.color": "#e4e8ec"})
    matplotlib.rcParams["text.parse_math"] = False  # a layer or a tag may hold a dollar sign
    figure = Figure(figsize=(8.6, height), dpi=130, layout="constrained")
    title = f"{title} ({evidence})"
    figure.suptitle(title, x=0.01, ha="left", fontweight="bold", fontsize=11)
    return Plot(title, figure, data), figure.subplots(rows, columns, **shared)


def of_all(title: str, shown: int, total: int, which: str) -> str:
    """A title that says so when its plot leaves something out."""
    return title if shown >= total else f"{title}: {shown} of {total} {which}"


def bar_height(bars: int) -> float:
    return 1.3 + 0.32 * bars


def with_gflops_interval(rows: pd.DataFrame) -> pd.DataFrame:
    work = rows.gflops * rows.median_ms
    return rows.assign(low=work / rows.high_ms, high=work / rows.low_ms)


def grouped_bars(
    title: str,
    table: pd.DataFrame,
    group: str,
    kind: str,
    value: str,
    unit: str,
    interval: tuple[str, str] | None = None,
    panel: str | None = None,
    mark: float | None = None,
    evidence: str = "measured",
) -> Plot | None:
    """A cluster of bars for each `group`, coloured by `kind`. Each `panel`, such as a device, has its own axis."""
    palette = colours(table[kind])
    if (table := table.dropna(subset=value)).empty:
        return None
    parts = list(table.groupby(panel, sort=False)) if panel else [("", table)]
    heights = [0.7 + 0.2 * (len(rows) + 0.7 * rows[group].nunique()) for _, rows in parts]
    plot, panels = new_plot(
        title, table, 0.9 + sum(heights), rows=len(parts), evidence=evidence, squeeze=False, height_ratios=heights
    )
    for axes, (name, rows) in zip(panels.flat, parts, strict=True):
        clusters = pd.factorize(rows[group])[0]
        rows, clusters = rows.iloc[np.argsort(clusters, kind="stable")], np.sort(clusters)
        at = pd.Series(np.arange(len(rows)) + 0.7 * clusters)
        errors = np.abs(rows[list(interval)].to_numpy(float).T - rows[value].to_numpy()) if interval else None
        bars = axes.barh(at, rows[value], 0.9, xerr=errors, color=rows[kind].map(palette), error_kw={"lw": 1})
        axes.bar_label(bars, [number(each) for each in rows[value]], padding=4, fontsize=8)
        axes.set_yticks(at.groupby(clusters).mean(), rows[group].unique())
        axes.set_title(textwrap.fill(short(str(name), 110), 60), loc="left", fontsize=9)
        axes.set(xlabel=unit, ylim=(at.max() + 0.8, -0.8))
        axes.margins(x=0.1)
        axes.grid(axis="y", visible=False)
        if mark is not None:
            axes.axvline(mark, color="black", lw=0.8)
    labels = {name: short(name) for name in table[kind].unique()}
    handles = [Patch(color=palette[name], label=label) for name, label in labels.items()]
    columns = min(4, 90 // (6 + max(map(len, labels.values()))))
    plot.figure.set_figheight(plot.figure.get_figheight() + 0.25 * ((len(handles) - 1) // columns))
    plot.figure.legend(handles=handles, loc="outside lower right", ncols=columns, frameon=False)
    return plot


def colours(names: Iterable[str]) -> dict[str, str]:
    """One colour each, in order of appearance. Names past the palette share grey."""
    distinct = list(dict.fromkeys(names))
    return dict.fromkeys(distinct, OTHERS) | dict(zip(distinct, PALETTE, strict=False))


def plain_log_axis(axis: Any) -> None:
    """Once the data are drawn: labels in plain numbers, as many as a narrow range needs."""
    low, high = sorted(axis.get_view_interval())
    ticker = matplotlib.ticker
    if high < 300 * low:
        axis.set_major_locator(ticker.MaxNLocator(5) if high < 8 * low else ticker.LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def error_bars(rows: pd.DataFrame) -> str:
    """What they show, for a title."""
    too_few = ("rounds" in rows and (rows.rounds < MIN_ROUNDS).any()) or TOO_FEW in list(rows.get("verdict", []))
    return "the extremes of too few rounds" if too_few else "95% intervals"


def short(text: str, width: int = 44) -> str:
    return text if len(text) <= width else "…" + text[-width + 1 :]
