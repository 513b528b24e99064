"""Plots that explain a time: a kernel's bounds, the slots of Hexagon's packets, and the knobs of a search."""

from typing import Any

import pandas as pd

from workbench.common.tables import number
from workbench.reports.plots import charts
from workbench.reports.plots.theme import LIMIT, OTHERS, OURS, PALETTE, Plot, new_plot, of_all, short

MAX_PANELS, MAX_KNOBS, MAX_EFFECTS, MAX_PACKETS = 6, 10, 4, 32
SLOT_KINDS = (
    "vector load",
    "vector store",
    "vector arithmetic",
    "vector multiply",
    "vector permute",
    "unaligned access",
)


def bounds(table: pd.DataFrame) -> Plot:
    """Draw a panel for each `kernel`, if there is such a column."""
    parts = list(table.groupby("kernel", sort=False)) if "kernel" in table else [("", table)]
    title = of_all("Each bound, as a share of the measured time", MAX_PANELS, len(parts), "kernels")
    parts = parts[:MAX_PANELS]
    columns = min(len(parts), 2)
    layout = {"nrows": -(-len(parts) // columns), "ncols": columns, "squeeze": False, "sharey": True}
    plot, panels = new_plot(title, table, 0.6 + 2.1 * layout["nrows"], "modelled", **layout)
    for axes, (name, rows) in zip(panels.flat, parts, strict=False):
        measured, rows = rows.iloc[0], rows.iloc[1:]
        drawn = axes.barh(rows.limit, 100 * rows.share, color=[LIMIT if each else OTHERS for each in rows.binds])
        axes.bar_label(drawn, rows.share.map("{:.0%}".format), fontsize=9, **charts.ON_WHITE)
        axes.axvline(100, color="black", lw=0.8, zorder=1)
        axes.set(xlim=(0, 122 * max(1, *rows.share)), ylim=(len(rows) - 0.4, -0.6), xticks=[])
        axes.set_title(f"{short(str(name), 36)} {number(measured.ms)} ms".strip(), loc="left", fontsize=10)
        axes.grid(visible=False)
    for axes in panels.flat[len(parts) :]:
        axes.set_visible(False)
    plot.add_colour_legend({"the bound that binds": LIMIT, "the others": OTHERS})
    return plot


def slots(table: pd.DataFrame) -> Plot:
    """Draw a column for each packet, and a panel for each `variant` if there is such a column."""
    parts = list(table.groupby("variant", sort=False)) if "variant" in table else [("", table)]
    palette = dict(zip(SLOT_KINDS, PALETTE, strict=False)) | {"scalar": OTHERS}
    width, layout = min(table.packet.max(), MAX_PACKETS), {"nrows": len(parts), "squeeze": False, "sharex": True}
    plot, panels = new_plot("The slots of each packet in the hot loop", table, 0.9 + 1.25 * len(parts), "", **layout)
    for axes, (name, rows) in zip(panels.flat, parts, strict=True):
        shown = rows[rows.packet <= width]
        for slot in range(4):
            axes.bar(shown.packet.unique(), 0.86, 0.9, slot - 0.43, color="none", edgecolor="#d5dae0", lw=0.6)
        # An unaligned access also takes slot 1.
        heights = 0.86 + (shown.kind == "unaligned access")
        axes.bar(shown.packet, heights, 0.9, shown.slot - 0.43, color=shown.kind.map(palette))
        axes.set(xlim=(0.4, width + 0.6), yticks=range(4), ylabel="slot")
        axes.set_title(of_all(short(str(name), 70), width, rows.packet.max(), "packets"), loc="left", fontsize=10)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.grid(visible=False)
    panels.flat[-1].set_xlabel("packet")
    plot.add_colour_legend({kind: colour for kind, colour in palette.items() if kind in set(table.kind)})
    return plot


def knobs(table: pd.DataFrame) -> Plot:
    """Draw each knob's importance, and below that the effects of those that matter most."""
    shares = table.groupby("knob", sort=False).importance.first()
    first, shown, best = table.iloc[0], shares[:MAX_KNOBS], list(map(str, shares.index[:MAX_EFFECTS]))
    title = of_all("Which decisions matter", MAX_KNOBS, len(shares), "knobs")
    title += f", for {short(first.task)}" if first.task else ""
    heights = [0.4 + 0.26 * len(shown), *[1.6] * -(-len(best) // 2)]
    plot, empty = new_plot(
        f"{title}; the model predicts {first.explained:.0%} of the variance", table, 1.7 * sum(heights)
    )
    empty.remove()
    grid = plot.figure.add_gridspec(len(heights), 2, height_ratios=heights)
    axes: Any = plot.figure.add_subplot(grid[0, :])
    drawn = axes.barh([short(str(name), 24) for name in shown.index], 100 * shown, color=OURS)
    axes.bar_label(drawn, shown.map("{:.0%}".format), fontsize=9, **charts.ON_WHITE)
    axes.set(xlabel="importance, percent", ylim=(len(shown) - 0.4, -0.6), xmargin=0.1)
    axes.grid(axis="y", visible=False)
    effects = table[table.knob.astype(str).isin(best)]
    for place, (knob, rows) in enumerate(effects.groupby("knob", sort=False)):
        axes = plot.figure.add_subplot(grid[1 + place // 2, place % 2])
        axes.plot(range(len(rows)), rows.relative_time, "o", color=OURS)
        is_long = rows.value.str.len().sum() > 24
        axes.set_xticks(range(len(rows)), rows.value.map(lambda text: short(text, 14)), rotation=90 * is_long)
        axes.set(xlabel=short(str(knob), 24), ylabel="" if place % 2 else "relative time", xmargin=0.12)
        axes.set_ylim(1 - 0.08 * (spread := max(effects.relative_time.max() - 1, 0.05)), 1 + 1.08 * spread)
    return plot
