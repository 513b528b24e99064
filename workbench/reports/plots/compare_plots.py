"""Plots for comparing runs and logs."""

import re
import textwrap

import matplotlib.dates
import pandas as pd

from workbench.common.tables import number
from workbench.reports.plots.theme import (
    LIMIT,
    MARKERS,
    OTHERS,
    OURS,
    Plot,
    bar_height,
    colours,
    error_bars,
    grouped_bars,
    new_plot,
    of_all,
    plain_log_axis,
    short,
)

MAX_ROWS, MAX_LINES = 24, 8


def _evidence(rows: pd.DataFrame) -> str:
    return " and ".join(rows.evidence.unique())


def speedups(changes: pd.DataFrame) -> Plot | None:
    """The largest changes."""
    if changes.empty:
        return None
    size = changes.speedup.where(changes.speedup > 1, 1 / changes.speedup)
    rows = changes.loc[size.nlargest(MAX_ROWS).index].sort_values("speedup")
    title = of_all("Speed-up over the baseline", len(rows), len(changes), "changes, the largest")
    plot, axes = new_plot(title, rows, 1.3 + 0.42 * len(rows), evidence=_evidence(rows))
    for at, row in enumerate(rows.itertuples()):
        colour = {"faster": OURS, "slower": LIMIT}.get(row.verdict, OTHERS)
        axes.errorbar(row.speedup, at, xerr=[[row.speedup - row.low], [row.high - row.speedup]], fmt="o", color=colour)
        axes.annotate(
            f"{row.speedup:.2f}, {row.verdict}",
            (row.speedup, at),
            (0, 5),
            textcoords="offset points",
            ha="center",
            fontsize=8,
        )
    axes.set_yticks(
        range(len(rows)),
        [f"{short(row.series, 50)}\n{short(getattr(row, 'label', row.run), 50)}" for row in rows.itertuples()],
        fontsize=8,
    )
    axes.axvline(1, color="black", lw=0.8)
    axes.margins(x=0.15)
    axes.set(
        xlabel="baseline over this run (above 1 is faster), between the far ends of both", ylim=(-0.6, len(rows) - 0.2)
    )
    return plot


def _device(target: pd.Series) -> pd.Series:
    """Runs on one device share an axis, whatever their threads."""
    return target.astype(str).str.replace(r" x\d+\b", "", regex=True)


def ranking(table: pd.DataFrame) -> Plot | None:
    rows = table.groupby("study", sort=False).head(MAX_ROWS)
    name = rows.label.where(
        [str(w) in str(label) and rows.label.is_unique for w, label in zip(rows.workload, rows.label, strict=True)],
        rows.workload.astype(str) + ": " + rows.label.astype(str),
    )
    rows = rows.assign(
        name=name.map(lambda text: textwrap.shorten(text, 44, placeholder="…")),
        panel=rows.study.astype(str) + " on " + _device(rows.target),
    )
    title = of_all(f"Runs by latency, with {error_bars(rows)}", len(rows), len(table), "runs, the fastest")
    return grouped_bars(
        title,
        rows.assign(
            name=rows.name.where(~rows.name.duplicated(keep=False), rows["rank"].astype(str) + ". " + rows.name)
        ),
        "name",
        "variant",
        "median_ms",
        "milliseconds",
        ("low_ms", "high_ms"),
        "panel",
    )


def side_by_side(history: pd.DataFrame) -> Plot | None:
    """The results that several runs share."""
    times = history[(history.unit == "ms") & (history.groupby("series").run.transform("nunique") > 1)]
    rows = times[times.run.isin(times.run.unique()[-MAX_LINES:])].groupby("run", sort=False).head(MAX_LINES)
    rows = rows.assign(name=(rows.workload.astype(str) + ", " + rows.variant.astype(str)).map(short))
    rows = rows.assign(
        panel=rows.notebook.astype(str) + " on " + _device(rows.target), label=rows.get("label", rows.run)
    )
    title = of_all("Latency", len(rows), len(times), f"results, up to {MAX_LINES} a run")
    return grouped_bars(title, rows, "name", "label", "value", "milliseconds", ("low", "high"), "panel")


def over_time(history: pd.DataFrame) -> Plot | None:
    """Only runs with the same parameters make a trend."""
    if "settings" in history:
        history = history.assign(series=history.series + history.settings.map(lambda text: text and f" ({text})"))
    repeated = history[(history.unit == "ms") & (history.groupby("series").run.transform("nunique") > 1)]
    names = repeated.series.unique()
    if (rows := repeated[repeated.series.isin(names[:MAX_LINES])].sort_values("started")).empty:
        return None
    plot, axes = new_plot(of_all("History", MAX_LINES, len(names), "results, the first"), rows, 4.6)
    for (series, colour), marker in zip(colours(rows.series).items(), MARKERS, strict=False):
        ours = rows[rows.series == series]
        spread = [ours.value - ours.low, ours.high - ours.value]
        axes.errorbar(
            pd.to_datetime(ours.started), ours.value, spread, marker=marker, ms=4, color=colour, label=short(series, 50)
        )
    axes.xaxis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(axes.xaxis.get_major_locator()))
    axes.set(xlabel="start of the run (UTC)", ylabel="milliseconds", ylim=(0, None))
    plot.figure.legend(loc="outside lower right", ncols=2, frameon=False)
    return plot


def _brief(workload: str) -> str:
    """A log's name for a workload is mostly punctuation. Its task and its first sizes say most."""
    sizes = re.sub(r'"?(TENSOR|float\d+|u?int\d+)"?|[\[\]"]', "", re.sub(r"(?<=\d),(?=\d)", "x", workload))
    return textwrap.shorten(re.sub(r"[ ,]+", " ", sizes), 44, placeholder=" …") if " " in sizes else sizes[:44]


def log_progress(logs: pd.DataFrame) -> Plot | None:
    """The best time so far, for the workloads with the most valid records."""
    if logs.empty or (rows := logs.dropna(subset="latency_ms")).empty:
        return None
    numbers = rows["number"] if "number" in rows else pd.Series(pd.factorize(rows.workload)[0] + 1, rows.index)
    rows = rows.assign(workload=numbers.astype(str) + ". " + rows.workload.map(_brief))  # as in the table
    workloads = rows.groupby(["log", "workload"], sort=False)
    groups = sorted(workloads, key=lambda group: -len(group[1]))[:MAX_LINES]
    if len(groups[0][1]) < 3:
        best = workloads.latency_ms.min().nlargest(MAX_ROWS).reset_index()
        title = of_all("Best times", len(best), len(workloads), "workloads, the slowest")
        return grouped_bars(title, best, "workload", "log", "latency_ms", "milliseconds", evidence="recorded")
    curves = [
        pd.DataFrame(
            {
                "name": f"{short(log, 30)}, {name}: {number(part.latency_ms.min())} ms",
                "record": range(1, len(part) + 1),
                "best_ms": part.latency_ms.cummin(),
            }
        )
        for (log, name), part in groups
    ]
    title = of_all("Best so far", len(groups), len(workloads), "workloads, those with most records")
    plot, axes = new_plot(title, pd.concat(curves), bar_height(len(curves)) + 2.4, evidence="recorded")
    for curve, marker in zip(curves, MARKERS, strict=False):
        axes.step(
            curve.record, curve.best_ms, where="post", marker=marker, ms=5, markevery=[-1], label=curve.name.iloc[0]
        )
    axes.set(xlabel="valid records", ylabel="milliseconds", yscale="log")
    plain_log_axis(axes.yaxis)
    plot.figure.legend(loc="outside lower left", frameon=False, fontsize=8)
    return plot
