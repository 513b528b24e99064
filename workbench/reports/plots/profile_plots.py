"""Plots of a profile."""

import numpy as np
import pandas as pd

from workbench.reports.plots import theme
from workbench.reports.plots.charts import DIFFERENCES, add_roof, bars, named_rows
from workbench.reports.plots.theme import LIMIT, OTHERS, OURS, Plot, new_plot, of_all, series, short

MAX_FAMILIES, MAX_LETTERS = 10, 24


def _family_colours(table: pd.DataFrame, time: str) -> dict[str, str]:
    """Colour the families from the slowest down, so that each has one colour in all the plots of a profile."""
    return theme.colours(table.groupby("family")[time].sum().sort_values(ascending=False).index)


def _with_others(table: pd.DataFrame, time: str) -> pd.DataFrame:
    """Merge all but the slowest families into one, such as "5 others"."""
    totals = table.groupby("family")[time].sum()
    if len(totals) <= MAX_FAMILIES + 1:
        return table
    is_slow = table.family.isin(totals.nlargest(MAX_FAMILIES).index)
    return table.assign(family=table.family.where(is_slow, f"{len(totals) - MAX_FAMILIES} others"))


def top_kernels(operators: pd.DataFrame, count: int = 12) -> Plot:
    rows, palette = operators.nlargest(count, "total_ms"), _family_colours(operators, "total_ms")
    names = [
        f"{row.kernel[:MAX_LETTERS]}{'…' * (len(row.kernel) > MAX_LETTERS)} ({row.calls}x)" for row in rows.itertuples()
    ]
    layers = [f"“{short(layer.partition(', ')[0], 22)}”" if layer else "" for layer in rows.layer]
    unit = "milliseconds over all of a kernel's calls; its first layer is named"
    has_families = rows.family.duplicated().any()  # in TVM's own space, each kernel is a family
    colour = rows.family.map(palette) if has_families else OURS
    plot = bars("The slowest kernels", rows, names, "total_ms", unit, colour=colour, labels=layers)
    if has_families:
        plot.add_colour_legend({family: colour for family, colour in palette.items() if family in set(rows.family)})
    return plot


def families(operators: pd.DataFrame) -> Plot:
    totals = _with_others(operators, "total_ms").groupby("family", as_index=False)[["total_ms", "share"]].sum()
    rows = totals.sort_values("total_ms", ascending=False)
    colour = rows.family.map(_family_colours(operators, "total_ms")).fillna(OTHERS)
    shares = rows.share.map("{:.1%}".format)
    return bars("Time by operator family", rows, rows.family, "total_ms", "milliseconds", colour=colour, labels=shares)


def fallbacks(table: pd.DataFrame, count: int = 12) -> Plot | None:
    if table.empty:
        return None
    rows = table.nlargest(count, "total_ms")
    title = of_all("Layers on the fallback schedule", count, len(table), "layers, the slowest")
    unit, shares = "milliseconds, with the share of all kernels' time", rows.share.map("{:.1%}".format)
    return bars(title, rows, rows.layer.map(short), "total_ms", unit, colour=LIMIT, labels=shares)


def roofline(
    operators: pd.DataFrame,
    peak_gflops: float,
    bandwidth_gb_s: float,
    narrow_gops: float = np.nan,
    narrow_type: str = "",
) -> Plot | None:
    rows = operators[operators.flops > 0]
    if rows.empty or np.isnan(peak_gflops):
        return None
    rows = rows.assign(
        intensity=rows.executed_gflops * rows.total_ms * 1e6 / rows.bytes,
        peak_gflops=peak_gflops,
        bandwidth_gb_s=bandwidth_gb_s,
    )
    plot, axes = new_plot("Roofline; a point's area is its share of the time", rows, 4.4)
    palette = _family_colours(operators, "total_ms")
    for family, part, _, marker in series(rows, "family"):
        axes.scatter(
            part.intensity, part.executed_gflops, 20 + 700 * part.share, palette[family], marker=marker, alpha=0.75
        )
        axes.plot([], [], marker, color=palette[family], label=family)  # so that the legend's markers have one size
    if np.isfinite(narrow_gops):
        label = f"{narrow_gops:.0f} GOPS peak in {narrow_type}"
        add_roof(axes, rows.intensity, narrow_gops, bandwidth_gb_s, label, ls="--")
    add_roof(axes, rows.intensity, peak_gflops, bandwidth_gb_s)
    axes.set_ylabel("GFLOPS that the CPU really does")
    plot.add_legend(3)
    return plot


def timeline(calls: pd.DataFrame) -> Plot:
    palette, calls = _family_colours(calls, "median_ms"), _with_others(calls, "median_ms")
    shown = list(_family_colours(calls, "median_ms"))
    plot, axes = named_rows("One inference, call by call", calls, shown, "milliseconds from the first kernel")
    for row, family in enumerate(shown):
        spans = calls[calls.family == family][["start_ms", "median_ms"]].to_numpy()
        axes.broken_barh(spans, (row - 0.4, 0.8), color=palette.get(family, OTHERS), lw=0.3)
    return plot


def difference(table: pd.DataFrame, count: int = 10) -> Plot | None:
    """Plot the layers that lose most to another variant, and those that gain most."""
    layers = table.dropna(subset="difference_ms").sort_values("difference_ms", ascending=False)
    if layers.empty:
        return None
    rows = layers if len(layers) <= count else pd.concat([layers.head(count // 2), layers.tail(count // 2)])
    other = rows.variant.iloc[0]
    title = of_all(f"Against {other}", len(rows), len(layers), "layers")
    unit = f"milliseconds more than {other} (left of zero is faster)"
    ends = DIFFERENCES if "verdict" in rows else None
    colour = [LIMIT if value > 0 else OURS for value in rows.difference_ms]
    return bars(title, rows, rows.layer.map(short), "difference_ms", unit, ends, colour, mark=0)
