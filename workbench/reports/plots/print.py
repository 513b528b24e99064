"""Lays a figure out again for a paper's column or a phone, with patterns that tell its colours apart in grey."""

import copy
import io
import itertools
import textwrap
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from workbench.reports.plots.theme import PALETTE, Plot, png_of

COLUMN_INCHES, SMALL, NORMAL = 3.33, 6.5, 7.5
_COLOURS = [to_hex(colour) for colour in PALETTE]
HATCHES = dict(zip(_COLOURS, ["", "////", r"\\\\", "xxxx", "....", "||||", "----", "++++"], strict=True))
DASHES: dict[str, Any] = dict(zip(_COLOURS[:-1], itertools.cycle(["-", "--", ":", "-."])))  # black stays solid


def for_print(plot: Plot) -> tuple[bytes, bytes]:
    """Return the plot at the width of a column, as a vector PDF and as a PNG."""
    figure, pdf = _in_a_column(copy.deepcopy(plot.figure)), io.BytesIO()
    figure.set_dpi(220)
    # Publishers refuse matplotlib's default fonts, Type 3.
    with matplotlib.rc_context({"pdf.fonttype": 42, "hatch.linewidth": 0.5}):
        png = png_of(figure)
        figure.set_layout_engine("none")
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None, "Title": plot.title})
    return pdf.getvalue(), png


def _in_a_column(figure: Figure) -> Figure:
    panels, height = figure.axes, 0.8 * figure.get_figheight()
    if (grid := panels[0].get_gridspec()) and grid.ncols > 1:
        height = 0.5 + 1.7 * len(panels)
        for axes, row in zip(panels, figure.add_gridspec(len(panels), 1), strict=True):  # type: ignore[call-overload]
            axes.set_subplotspec(row)
            axes.tick_params(labelleft=True, labelbottom=True)
            axes.set_ylabel(panels[0].get_ylabel())
    for text in figure.texts:
        text.set(text=textwrap.fill(text.get_text(), 48), fontsize=NORMAL)
    for axes in panels:
        _shrink(axes)
    labels = ([each.get_text().count("\n") + 1 for each in axes.get_yticklabels()] for axes in panels)
    height = max(height, 1.1 + sum(0.12 * len(lines) * max(lines, default=0) for lines in labels))
    height += _legend_below(figure)
    for artist in figure.findobj(lambda each: isinstance(each, Patch | Line2D)):
        _pattern(artist)
    figure.set_size_inches(COLUMN_INCHES, height)
    return figure


def _shrink(axes: Axes) -> None:
    labels = [each.get_text() for each in axes.get_yticklabels()]
    if (widest := max(map(len, labels), default=0)) > 20:
        axes.set_yticks(
            axes.get_yticks(), ["\n".join(textwrap.fill(line, 24) for line in each.splitlines()) for each in labels]
        )
    axes.tick_params(which="both", labelsize=SMALL, pad=1.5)
    axes.tick_params(axis="x", pad=3.5)
    axes.set_xlabel(textwrap.fill(axes.get_xlabel(), 50 - min(widest, 22)), fontsize=SMALL + 0.5)
    axes.set_ylabel(textwrap.fill(axes.get_ylabel(), 32), fontsize=SMALL + 0.5)
    for side in ("left", "center"):
        axes.set_title(textwrap.fill(axes.get_title(side), 52 - min(widest, 22)), loc=side, fontsize=SMALL + 0.5)  # type: ignore[arg-type]
    for text in axes.texts:
        text.set_fontsize(SMALL - 0.5)
    if axes.texts and axes.containers:  # the bars' labels take a larger share of a narrow figure
        axes.set_xlim(right=axes.get_xlim()[1] * 1.15)
    for spine in axes.spines.values():
        spine.set_linewidth(0.5)
    for line in axes.lines:
        line.set(linewidth=0.8 * line.get_linewidth(), markersize=0.7 * line.get_markersize())


def _legend_below(figure: Figure) -> float:
    """Gather the legends into one below the axes. Return the height that it needs, in inches."""
    entries: dict[str, Any] = {}
    for legend in [*figure.legends, *filter(None, (axes.get_legend() for axes in figure.axes))]:
        pairs = zip(legend.texts, legend.legend_handles, strict=True)
        entries |= {textwrap.fill(text.get_text(), 52): handle for text, handle in pairs if handle}
        legend.set_visible(False)
    figure.legends.clear()
    if not entries:
        return 0
    columns = max(60 // (8 + max(map(len, entries))), 1)
    figure.legend(list(entries.values()), list(entries), loc="outside lower left", ncols=columns, fontsize=SMALL)
    return 0.14 * (sum(label.count("\n") + 1 for label in entries) // columns)


def _pattern(artist: Any) -> None:
    """Give a bar the hatching of its colour, and a plain line the dashes of its colour."""
    if isinstance(artist, Patch) and to_rgba(artist.get_facecolor())[3]:
        if hatch := HATCHES.get(to_hex(artist.get_facecolor())):
            artist.set(hatch=hatch, hatchcolor="white", edgecolor="white", linewidth=0.3)
    elif isinstance(artist, Line2D) and artist.get_linestyle() == "-" and artist.get_marker() in ("None", ""):
        artist.set_linestyle(DASHES.get(to_hex(artist.get_color()), "-"))
