"""One function for each kind of chart. The other plot modules choose the rows and the words."""

import itertools
import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from workbench.common.statistics import FASTER, SLOWER
from workbench.common.tables import number
from workbench.reports.plots.theme import (
    LIMIT,
    OTHERS,
    OURS,
    Plot,
    colours,
    new_plot,
    plain_log_axis,
    series,
    short,
    with_error_bars,
)

Ends = tuple[str, str]  # the columns that hold an interval's low and high end
MILLISECONDS: Ends = ("low_ms", "high_ms")
LOW_HIGH: Ends = ("low", "high")
RATIOS: Ends = ("ratio_low", "ratio_high")
SPEEDUPS: Ends = ("speedup_low", "speedup_high")
DIFFERENCES: Ends = ("difference_low_ms", "difference_high_ms")
ON_WHITE = {"padding": 4, "bbox": {"color": "white", "pad": 1}}  # a bar's label, which no line may cross
LETTER_SHARE = 0.025  # of a narrow plot's axis, that one letter of a label takes
DASHES = ("-", ":", "--", "-.")


def with_gflops_interval(rows: pd.DataFrame) -> pd.DataFrame:
    """Add `low` and `high`, the interval of the times converted to GFLOPS."""
    work = rows.gflops * rows.median_ms
    return rows.assign(low=work / rows.high_ms, high=work / rows.low_ms)


def verdict_colour(verdict: str) -> str:
    return {FASTER: OURS, SLOWER: LIMIT}.get(verdict, OTHERS)


def errors(rows: pd.DataFrame, value: str, ends: Ends | None) -> np.ndarray | None:
    """Return the lengths of the error bars, as matplotlib takes them."""
    return np.abs(rows[list(ends)].to_numpy(float).T - rows[value].to_numpy(float)) if ends else None


def _titled(title: str, rows: pd.DataFrame, ends: Ends | None) -> str:
    return with_error_bars(title, rows, ends in (RATIOS, SPEEDUPS, DIFFERENCES)) if ends else title


def named_rows(title: str, data: pd.DataFrame, names: Iterable[str], unit: str, evidence: str = "") -> tuple[Plot, Any]:
    """Return an empty plot with a row for each name, the first at the top, and its axes."""
    names = list(names)
    lines = len(names) + 0.3 * sum("\n" in name for name in names)
    plot, axes = new_plot(title, data, 1.3 + 0.32 * lines, evidence)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel=unit, ylim=(len(names) - 0.4, -0.7))
    axes.grid(axis="y", visible=False)
    return plot, axes


def bars(
    title: str,
    rows: pd.DataFrame,
    names: Iterable[str],
    value: str,
    unit: str,
    ends: Ends | None = None,
    colour: Any = OURS,
    labels: Iterable[str] = (),
    mark: float | None = None,
) -> Plot:
    """Draw a bar for each row, with its label at its end, and a vertical line at `mark`."""
    plot, axes = named_rows(_titled(title, rows, ends), rows, names, unit)
    drawn = axes.barh(range(len(rows)), rows[value], xerr=errors(rows, value, ends), color=colour, error_kw={"lw": 1})
    if labels := list(labels):
        axes.bar_label(drawn, labels, fontsize=9, **ON_WHITE)
        axes.margins(x=0.05 + 0.017 * max(map(len, labels)))
    if mark is not None:
        _add_line(axes, mark, color="black", lw=0.8)
    return plot


def _add_line(axes: Any, at: float, **style: Any) -> None:
    """Draw a vertical line. The labels of the bars that end just before it move behind it."""
    axes.axvline(at, **style)
    for label in axes.texts:
        end, row = label.xy
        reach = LETTER_SHARE * (len(label.get_text()) + 2) * axes.get_xlim()[1]
        if axes.get_xscale() == "linear" and end < at < end + reach:
            label.xy = at, row


def add_limit(plot: Plot, value: float, label: str) -> None:
    """Mark a limit of the hardware, such as its peak, with a dashed vertical line."""
    _add_line(plot.figure.axes[0], value, color=LIMIT, linestyle="--", label=label)
    plot.add_legend()


def stacked_bars(title: str, data: pd.DataFrame, parts: pd.DataFrame, unit: str, evidence: str = "") -> Plot:
    """Draw a bar for each row of `parts`, named by its index, with a segment for each column."""
    plot, axes = named_rows(title, data, map(short, parts.index), unit, evidence)
    starts = parts.cumsum(axis=1) - parts
    for name in parts:
        axes.barh(range(len(parts)), parts[name], left=starts[name], label=name)
    plot.add_legend()
    return plot


def grouped_bars(
    title: str,
    table: pd.DataFrame,
    group: str,
    kind: str,
    value: str,
    unit: str,
    ends: Ends | None = None,
    panel: str | None = None,
    mark: float | None = None,
    evidence: str = "",
) -> Plot | None:
    """Draw a cluster of bars for each `group`, coloured by `kind`. Each `panel`, such as a device, has its own axes."""
    palette, table = colours(table[kind]), table.dropna(subset=value)
    if table.empty:
        return None
    parts = list(table.groupby(panel, sort=False)) if panel else [("", table)]
    heights = [0.7 + 0.2 * (len(rows) + 0.7 * rows[group].nunique()) for _, rows in parts]
    layout = {"nrows": len(parts), "squeeze": False, "height_ratios": heights}
    plot, panels = new_plot(_titled(title, table, ends), table, 0.65 + sum(heights), evidence, **layout)
    for axes, (name, rows) in zip(panels.flat, parts, strict=True):
        clusters = pd.factorize(rows[group])[0]
        rows, clusters = rows.iloc[np.argsort(clusters, kind="stable")], np.sort(clusters)
        at, colour = pd.Series(np.arange(len(rows)) + 0.7 * clusters), rows[kind].map(palette)
        drawn = axes.barh(at, rows[value], 0.9, xerr=errors(rows, value, ends), color=colour, error_kw={"lw": 1})
        axes.bar_label(drawn, rows[value].map(number), fontsize=8, **ON_WHITE)
        axes.set_yticks(at.groupby(clusters).mean(), rows[group].unique())
        axes.set_title(textwrap.fill(short(str(name), 110), 60), loc="left", fontsize=9)
        axes.set(xlabel=unit, ylim=(at.max() + 0.8, -0.8), xmargin=0.1)
        axes.grid(axis="y", visible=False)
        if mark is not None:
            _add_line(axes, mark, color="black", lw=0.8)
    plot.add_colour_legend({name: palette[name] for name in table[kind].unique()})
    return plot


def line_in_band(axes: Any, x: Any, y: Any, low: Any, high: Any, steps: bool = False, **style: Any) -> None:
    """Draw a line, and shade the band from `low` to `high` in its colour."""
    (line,) = axes.plot(x, y, drawstyle="steps-post" if steps else "default", **style)
    axes.fill_between(x, low, high, step="post" if steps else None, color=line.get_color(), alpha=0.15, lw=0)


def curves(title: str, table: pd.DataFrame, x: str, y: str, ends: Ends, panel: str, **axis_options: Any) -> Plot | None:
    """Draw a line for each variant against a size on a logarithmic axis. `axis_options` go to `Axes.set`.

    If there is a column `case`, each of its values has its own dashes. A column `bound` is drawn in black.
    """
    table = table.assign(case=table.get("case", "")).dropna(subset=y)
    if table.empty:
        return None
    parts, dashes = list(table.groupby(panel, sort=False)), dict(zip(table.case.unique(), itertools.cycle(DASHES)))
    styles: Any = {name: {"color": colour, "marker": marker} for name, _, colour, marker in series(table, "variant")}
    title = _titled(title, table, ends if "rounds" in table else None)
    plot, panels = new_plot(title, table, 0.6 + 3 * len(parts), nrows=len(parts), squeeze=False)
    for axes, (name, rows) in zip(panels.flat, parts, strict=True):
        for (variant, case), line in rows.sort_values(x, kind="stable").groupby(["variant", "case"], sort=False):
            style = styles[variant] | {"ls": dashes[case], "label": f"{variant}, {case}" if case else variant}
            # The markers are hollow, because good variants lie on top of each other.
            line_in_band(axes, line[x], line[y], line[ends[0]], line[ends[1]], mfc="none", **style)
        if "bound" in rows:
            axes.plot(rows.groupby(x).bound.first(), "k--", lw=1, label="bound")
        axes.set(xscale="log", **axis_options)
        if axes.get_yscale() == "log":
            plain_log_axis(axes.yaxis)
        sizes = sorted(set(rows[x]))
        axes.set_xticks(sizes, [f"{size:,g}" for size in sizes])
        axes.set_xticks([], minor=True)
        axes.set_title(short(str(name), 80), loc="left", fontsize=9)
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return plot


def add_roof(axes: Any, intensities: pd.Series, peak: float, bandwidth: float, label: str = "", **style: Any) -> None:
    """Draw a roofline over points that are already there: the slope of the bandwidth, then the level of the peak."""
    ridge = peak / bandwidth
    span = np.array([min([ridge, *intensities]) / 2, ridge, max([ridge, *intensities]) * 2])
    label = label or f"{bandwidth:.0f} GB/s from memory, {peak:.0f} GFLOPS peak"
    axes.plot(span, np.minimum(span * bandwidth, peak), color=LIMIT, label=label, **style)
    axes.set(xscale="log", yscale="log", xlabel="FLOPs per byte of operands", ymargin=0.15)
    plain_log_axis(axes.xaxis, axes.yaxis)
