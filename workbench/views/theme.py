"""The one plot theme."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import matplotlib
import pandas as pd
import seaborn
from matplotlib.figure import Figure

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
PALETTE = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000"]
OURS, OTHERS, LIMIT = PALETTE[0], "#9aa3ad", PALETTE[5]


@dataclass(frozen=True)
class Plot:
    title: str
    figure: Figure
    data: pd.DataFrame


def new_plot(title: str, data: pd.DataFrame, height: float = 3.6, columns: int = 1, **shared: Any) -> tuple[Plot, Any]:
    """A plot of measured values, and its axes."""
    seaborn.set_theme("notebook", "whitegrid", PALETTE, font_scale=0.9, rc={"grid.color": "#e4e8ec"})
    matplotlib.rcParams["text.parse_math"] = False  # a layer or a tag may hold a dollar sign
    figure = Figure(figsize=(8.6, height), dpi=130, layout="constrained")
    title = f"{title} (measured)"
    figure.suptitle(title, x=0.01, ha="left", fontweight="bold", fontsize=11)
    return Plot(title, figure, data), figure.subplots(1, columns, **shared)


def bar_height(bars: int) -> float:
    return 1.3 + 0.32 * bars


def colours(names: Iterable[str]) -> dict[str, str]:
    """One colour each, in order of appearance. Names past the palette share grey."""
    distinct = list(dict.fromkeys(names))
    return dict.fromkeys(distinct, OTHERS) | dict(zip(distinct, PALETTE, strict=False))


def plain_log_axis(axis: Any) -> None:
    axis.set_major_formatter(matplotlib.ticker.FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(matplotlib.ticker.NullFormatter())


def short(text: str, width: int = 44) -> str:
    return text if len(text) <= width else "…" + text[-width + 1 :]
