"""Plots of a profile."""

import itertools

import numpy as np
import pandas as pd
from matplotlib.patches import Patch

from workbench.reports.plots.theme import (
    LIMIT,
    MARKERS,
    OTHERS,
    OURS,
    Plot,
    bar_height,
    colours,
    error_bars,
    new_plot,
    of_all,
    plain_log_axis,
    short,
)


def _family_colours(table: pd.DataFrame, time: str) -> dict[str, str]:
    return colours(table.groupby("family")[time].sum().sort_values(ascending=False).index)


def _with_others(table: pd.DataFrame, time: str, count: int = 10) -> pd.DataFrame:
    """The families beyond the slowest few become one."""
    totals = table.groupby("family")[time].sum()
    if len(totals) <= count + 1:
        return table
    return table.assign(
        family=table.family.where(table.family.isin(totals.nlargest(count).index), f"{len(totals) - count} others")
    )


def _family_legend(plot: Plot, palette: dict[str, str], shown: pd.Series) -> None:
    handles = [
        Patch(color=colour, label=family)
        for family, colour in palette.items()
        if family in set(shown) and colour != OTHERS
    ]
    plot.figure.legend(handles=handles, loc="outside lower right", ncols=4, frameon=False)


def top_kernels(operators: pd.DataFrame, count: int = 12) -> Plot:
    rows, palette = operators.nlargest(count, "total_ms")[::-1], _family_colours(operators, "total_ms")
    plot, axes = new_plot("The slowest kernels", rows, bar_height(len(rows)) + 0.3)
    names = [f"{kernel} ({calls}x)" for kernel, calls in zip(rows.kernel, rows.calls, strict=True)]
    bars = axes.barh(names, rows.total_ms, color=rows.family.map(palette))
    axes.bar_label(bars, [short(layer.partition(", ")[0], 30) for layer in rows.layer], padding=4, fontsize=8)
    axes.set(xlabel="milliseconds over all calls, with the first layer served", xlim=(0, 1.35 * rows.total_ms.max()))
    _family_legend(plot, palette, rows.family)
    return plot


def families(operators: pd.DataFrame) -> Plot:
    palette = _family_colours(operators, "total_ms")
    rows = (
        _with_others(operators, "total_ms")
        .groupby("family")[["total_ms", "share"]]
        .sum()
        .sort_values("total_ms")
        .reset_index()
    )
    plot, axes = new_plot("Time by operator family", rows, bar_height(len(rows)))
    bars = axes.barh(rows.family, rows.total_ms, color=rows.family.map(palette).fillna(OTHERS))
    axes.bar_label(bars, [f"{share:.1%}" for share in rows.share], padding=4)
    axes.set(xlabel="milliseconds", xlim=(0, 1.12 * rows.total_ms.max()))
    return plot


def fallbacks(table: pd.DataFrame, count: int = 12) -> Plot | None:
    if table.empty:
        return None
    rows = table.nlargest(count, "total_ms")[::-1]
    shown = f"; the {count} slowest of {len(table)}" * (len(table) > count)
    plot, axes = new_plot(f"Layers on the fallback schedule{shown}", rows, bar_height(len(rows)))
    bars = axes.barh(range(len(rows)), rows.total_ms, color=LIMIT)
    axes.set_yticks(range(len(rows)), [short(layer) for layer in rows.layer])
    axes.bar_label(bars, [f"{share:.1%}" for share in rows.share], padding=4)
    axes.set(xlabel="milliseconds, with the share of all kernels' time", xlim=(0, 1.15 * rows.total_ms.max()))
    return plot


def roofline(
    operators: pd.DataFrame, peak_gflops: float, bandwidth_gb_s: float, integer_gops: float = np.nan
) -> Plot | None:
    rows = operators[operators.flops > 0]
    if rows.empty or np.isnan(peak_gflops):
        return None
    rows = rows.assign(intensity=rows.flops / rows.bytes, peak_gflops=peak_gflops, bandwidth_gb_s=bandwidth_gb_s)
    plot, axes = new_plot("Roofline; a point's area is its share of the time", rows, 4.4)
    ridge, palette = peak_gflops / bandwidth_gb_s, _family_colours(operators, "total_ms")
    span = np.array([min(rows.intensity.min(), ridge) / 2, ridge, max(rows.intensity.max(), ridge) * 2])
    roof = f"{bandwidth_gb_s:.0f} GB/s from memory, {peak_gflops:.0f} GFLOPS peak"
    axes.plot(span, np.minimum(span * bandwidth_gb_s, peak_gflops), color=LIMIT, label=roof)
    if np.isfinite(integer_gops):
        span = np.array([ridge, integer_gops / bandwidth_gb_s, max(span[-1], 2 * integer_gops / bandwidth_gb_s)])
        roof = f"{integer_gops:.0f} GOPS peak in int8"
        axes.plot(span, np.minimum(span * bandwidth_gb_s, integer_gops), color=LIMIT, linestyle="--", label=roof)
    for (family, colour), marker in zip(palette.items(), itertools.cycle(MARKERS)):
        if len(part := rows[rows.family == family]):
            axes.scatter(part.intensity, part.gflops, 20 + 700 * part.share, colour, marker=marker, alpha=0.75)
            axes.plot(
                [],
                [],
                marker,
                color=colour,
                label=family + ", which saves multiplications" * bool(part.above_peak.any()),
            )
    axes.set(xscale="log", yscale="log", xlabel="FLOPs per byte of operands", ylabel="GFLOPS of the direct algorithm")
    plain_log_axis(axes.xaxis)
    plain_log_axis(axes.yaxis)
    axes.margins(y=0.12)
    axes.legend(frameon=False, loc="lower right")
    return plot


def timeline(calls: pd.DataFrame) -> Plot:
    usual, calls = _family_colours(calls, "median_ms"), _with_others(calls, "median_ms")
    palette = {family: usual.get(family, OTHERS) for family in _family_colours(calls, "median_ms")}
    plot, axes = new_plot("One inference, call by call", calls, bar_height(len(palette)))
    for row, (family, colour) in enumerate(palette.items()):
        ours = calls[calls.family == family]
        axes.broken_barh(
            list(zip(ours.start_ms, ours.median_ms, strict=True)),
            (row - 0.4, 0.8),
            facecolor=colour,
            edgecolor=colour,
            lw=0.3,
        )
    axes.set_yticks(range(len(palette)), list(palette))
    axes.invert_yaxis()
    axes.set(xlabel="milliseconds from the first kernel")
    return plot


def difference(table: pd.DataFrame, count: int = 10) -> Plot | None:
    """The layers that lose most to another variant, and those that gain most."""
    rows = table.dropna(subset="difference_ms")
    if rows.empty:
        return None
    other, total, rows = rows.variant.iloc[0], len(rows), rows.sort_values("difference_ms")
    rows = rows if total <= count else pd.concat([rows.head(count // 2), rows.tail(count // 2)])
    title = of_all(f"Against {other}, with {error_bars(rows)}", len(rows), total, "layers")
    plot, axes = new_plot(title, rows, bar_height(len(rows)), evidence=next(iter(rows.get("evidence", [])), "measured"))
    errors = (
        np.abs(rows[["difference_low_ms", "difference_high_ms"]].to_numpy().T - rows.difference_ms.to_numpy())
        if "verdict" in rows
        else None
    )
    shades = [LIMIT if value > 0 else OURS for value in rows.difference_ms]
    axes.barh(range(len(rows)), rows.difference_ms, xerr=errors, color=shades, error_kw={"lw": 1})
    axes.set_yticks(range(len(rows)), [short(layer) for layer in rows.layer])
    axes.axvline(0, color="black", lw=0.8)
    axes.set(xlabel=f"milliseconds more than {other} (left of zero is faster)")
    return plot
