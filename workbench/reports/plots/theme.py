"""The theme that all plots share: colours, fonts, titles and legends."""

import io
import itertools
import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import pandas as pd
from matplotlib import rcsetup, ticker
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from workbench.common.statistics import MIN_ROUNDS, TOO_FEW

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
PALETTE = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000"]
MARKERS = "os^DvPX*"
OURS, OTHERS, LIMIT = PALETTE[0], "#9aa3ad", PALETTE[5]
TICK_GAP_INCHES, TITLE_LETTERS = 0.05, 90
STYLE = {
    "axes.prop_cycle": rcsetup.cycler(color=PALETTE),
    "axes.titlesize": "medium",
    "font.size": 10.8,
    "grid.color": "#e4e8ec",
    "legend.fontsize": 9.9,
    "xtick.labelsize": 9.9,
    "xtick.major.pad": 5.5,  # clear of the lowest label of the other axis
    "ytick.labelsize": 9.9,
    "text.parse_math": False,  # a layer or a tag may hold a dollar sign
}


@dataclass(frozen=True, repr=False)
class Plot:
    """A matplotlib figure, with its title and the table that it shows."""

    title: str
    figure: Figure
    data: pd.DataFrame

    def png(self) -> bytes:
        return png_of(self.figure)

    _repr_png_ = png  # for Jupyter

    def __repr__(self) -> str:
        return f"<Plot: {self.title}>"

    def add_legend(self, columns: int = 4, **options: Any) -> None:
        """Add a legend below the axes, and make the figure taller to hold it."""
        legend = self.figure.legend(loc="outside lower right", ncols=columns, **options)
        self.figure.set_figheight(self.figure.get_figheight() + 0.25 * math.ceil(len(legend.texts) / columns))

    def add_colour_legend(self, palette: Mapping[str, str]) -> None:
        """Add a legend that names each colour, in as many columns as fit."""
        handles = [Patch(color=colour, label=short(name)) for name, colour in palette.items()]
        self.add_legend(min(4, 90 // (6 + max(len(short(name)) for name in palette))), handles=handles)


def new_plot(
    title: str, data: pd.DataFrame, height: float = 3.6, evidence: str = "", **layout: Any
) -> tuple[Plot, Any]:
    """Return an empty plot and its axes. `layout` goes to matplotlib's `subplots`.

    The title ends with the kind of evidence, as in "Latency (measured)". By default it is taken from the table.
    """
    matplotlib.style.use(["seaborn-v0_8-whitegrid", STYLE])
    if not evidence:
        evidence = " and ".join(data.evidence.dropna().unique()) if "evidence" in data else ""
    title = f"{title} ({evidence or 'measured'})"
    figure = Figure(figsize=(8.6, height), dpi=130, layout="constrained")
    figure.suptitle(textwrap.fill(title, TITLE_LETTERS), x=0.01, ha="left", fontweight="bold", fontsize=11)
    return Plot(title, figure, data), figure.subplots(**layout)


def of_all(title: str, shown: int, total: int, which: str) -> str:
    """Extend a title if its plot leaves something out, as in "Latency: 8 of 30 results"."""
    return title if shown >= total else f"{title}: {shown} of {total} {which}"


def with_error_bars(title: str, rows: pd.DataFrame, of_ratios: bool = False) -> str:
    """Extend a title by what the error bars of these rows show. Many ratios need more rounds than a time."""
    too_few = "rounds" in rows and (rows.rounds < MIN_ROUNDS).any()
    too_few = too_few or (of_ratios and TOO_FEW in list(rows.get("verdict", [])))
    return f"{title}, with {'the range of too few rounds' if too_few else '95% intervals'}"


def png_of(figure: Figure) -> bytes:
    """Draw a figure. If the labels of a horizontal axis crowd each other or leave the figure, draw it again."""
    figure.savefig(image := io.BytesIO(), format="png", dpi=figure.dpi)
    if [axes for axes in figure.axes if _settle_ticks(axes.xaxis)]:
        figure.savefig(image := io.BytesIO(), format="png", dpi=figure.dpi)
    return image.getvalue()


def _settle_ticks(axis: Any) -> bool:
    """Drop labels until those that are left stand apart. Returns whether the figure needs a new layout."""
    low, high = sorted(axis.get_view_interval())
    labels = [each for each in axis.get_ticklabels() if each.get_text() and low <= each.get_position()[0] <= high]
    boxes = [each.get_window_extent().padded(TICK_GAP_INCHES / 2 * axis.figure.dpi) for each in labels]
    steps = range(1, len(boxes) + 1)
    step = next((n for n in steps if not any(a.overlaps(b) for a, b in itertools.pairwise(boxes[::n]))), 1)
    # Each layout may choose new ticks. Fixing them lets the next layout make room for the last label.
    if is_unsettled := step > 1 or any(each.get_window_extent().x1 > axis.figure.bbox.x1 for each in labels):
        axis.set_ticks(*zip(*((each.get_position()[0], each.get_text()) for each in labels[::step]), strict=True))
    return is_unsettled


def short(text: str, width: int = 44) -> str:
    return text if len(text) <= width else "…" + text[-width + 1 :]


def colours(names: Iterable[str]) -> dict[str, str]:
    """Give each name a colour, in order of appearance. Names past the end of the palette share grey."""
    distinct = list(dict.fromkeys(names))
    return dict.fromkeys(distinct, OTHERS) | dict(zip(distinct, PALETTE, strict=False))


def series(table: pd.DataFrame, column: str) -> Iterator[tuple[str, pd.DataFrame, str, str]]:
    """For each value in a column, yield the value, its rows, its colour and its marker."""
    for (name, colour), marker in zip(colours(table[column]).items(), itertools.cycle(MARKERS)):
        yield name, table[table[column] == name], colour, marker


def plain_log_axis(*axes: Any) -> None:
    """Label logarithmic axes in plain numbers. Call it after drawing, because a narrow range needs more labels."""
    for axis in axes:
        low, high = sorted(axis.get_view_interval())
        if high < 300 * low:
            axis.set_major_locator(ticker.MaxNLocator(5) if high < 8 * low else ticker.LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(ticker.NullFormatter())
