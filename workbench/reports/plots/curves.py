"""A measurement against a size, with a line for each variant."""

import pandas as pd

from workbench.reports.plots.theme import Plot, colours, new_plot, plain_log_axis, short


def curves(
    title: str,
    table: pd.DataFrame,
    columns: tuple[str, str, str, str],
    labels: tuple[str, str],
    panel: str,
    logarithmic: bool,
) -> Plot | None:
    """`columns` are the size, the value and the ends of its interval. Sizes are on a logarithmic axis."""
    size, value, low, high = columns
    if table.empty or (table := table.dropna(subset=value)).empty:
        return None
    parts, palette = list(table.groupby(panel, sort=False)), colours(table.variant)
    plot, panels = new_plot(title, table, 0.6 + 3 * len(parts), rows=len(parts), squeeze=False)
    for axes, (name, rows) in zip(panels.flat, parts, strict=True):
        for variant, line in rows.sort_values(size).groupby("variant", sort=False):
            axes.plot(line[size], line[value], "o-", color=palette[variant], label=variant)
            axes.fill_between(line[size], line[low], line[high], color=palette[variant], alpha=0.2, lw=0)
        axes.set(xscale="log", yscale="log" if logarithmic else "linear", xlabel=labels[0], ylabel=labels[1])
        plain_log_axis(axes.yaxis) if logarithmic else axes.set_ylim(bottom=0)
        axes.set_xticks(ticks := sorted(set(rows[size])), [f"{each:,}" for each in ticks])
        axes.set_xticks([], minor=True)
        axes.set_title(short(str(name), 80), loc="left", fontsize=9)
        axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    return plot
