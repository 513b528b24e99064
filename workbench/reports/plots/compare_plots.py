"""Plots for comparing runs and logs."""

import re
import textwrap

import matplotlib.dates
import pandas as pd

from workbench.common.tables import number
from workbench.reports.plots.charts import LOW_HIGH, MILLISECONDS, SPEEDUPS, bars, errors, grouped_bars, verdict_colour
from workbench.reports.plots.theme import Plot, new_plot, of_all, plain_log_axis, series, short

MAX_ROWS, MAX_LINES, MAX_CHANGES = 24, 8, 8


def speedups(changes: pd.DataFrame) -> Plot | None:
    """Plot the largest changes against their baselines."""
    if changes.empty:
        return None
    size = changes.speedup.where(changes.speedup > 1, 1 / changes.speedup)
    rows = changes.loc[size.nlargest(MAX_CHANGES).index].sort_values("speedup", ascending=False)
    title = of_all("Speed-up over the baseline", len(rows), len(changes), "changes, the largest")
    names = [f"{short(row.series, 50)}\n{short(row.label, 50)}" for row in rows.itertuples()]
    labels = [f"{number(row.speedup)}, {row.verdict}" for row in rows.itertuples()]
    rows, colour = rows.assign(speedup_low=rows.low, speedup_high=rows.high), rows.verdict.map(verdict_colour)
    unit = "the baseline's time over this run's (above 1 is faster)"
    return bars(title, rows, names, "speedup", unit, SPEEDUPS, colour, labels, mark=1)


def _panels(study: pd.Series, target: pd.Series) -> pd.Series:
    """Name a panel for each study and device. Runs on one device share a panel, whatever their threads."""
    return study.astype(str) + " on " + target.astype(str).str.replace(r" x\d+\b", "", regex=True)


def ranking(table: pd.DataFrame) -> Plot | None:
    rows = table.groupby("study", sort=False).head(MAX_ROWS)
    label_is_enough = [str(row.workload) in str(row.label) and rows.label.is_unique for row in rows.itertuples()]
    names = rows.label.where(label_is_enough, rows.workload.astype(str) + ": " + rows.label.astype(str))
    names = names.map(lambda text: textwrap.shorten(text, 44, placeholder="…")).astype(str)
    names = names.mask(names.duplicated(keep=False), rows["rank"].astype(str) + ". " + names)
    rows = rows.assign(name=names, panel=_panels(rows.study, rows.target))
    title = of_all("Runs by latency", len(rows), len(table), "runs, the fastest")
    return grouped_bars(title, rows, "name", "variant", "median_ms", "milliseconds", MILLISECONDS, "panel")


def _shared_times(history: pd.DataFrame) -> pd.DataFrame:
    return history[(history.unit == "ms") & (history.groupby("series").run.transform("nunique") > 1)]


def side_by_side(history: pd.DataFrame) -> Plot | None:
    """Plot the results that several runs share."""
    times = _shared_times(history)
    rows = times[times.run.isin(times.run.unique()[-MAX_LINES:])].groupby("run", sort=False).head(MAX_LINES)
    names = (rows.workload.astype(str) + ", " + rows.variant.astype(str)).map(short)
    rows = rows.assign(name=names, panel=_panels(rows.notebook, rows.target))
    title = of_all("Latency as each run timed it", len(rows), len(times), f"results, up to {MAX_LINES} a run")
    return grouped_bars(title, rows, "name", "label", "value", "milliseconds", LOW_HIGH, "panel")


def over_time(history: pd.DataFrame) -> Plot | None:
    """Plot each result against the date. Only runs with the same parameters are joined by a line."""
    settings = history.settings.map(lambda text: f" ({text})" if text else "").astype(str)
    times = _shared_times(history.assign(series=history.series + settings))
    if times.empty:
        return None
    names = times.series.unique()
    rows = times[times.series.isin(names[:MAX_LINES])].sort_values("started")
    plot, axes = new_plot(of_all("History", MAX_LINES, len(names), "results, the first"), rows, 4)
    for name, line, colour, marker in series(rows, "series"):
        dates, spread = pd.to_datetime(line.started), errors(line, "value", LOW_HIGH)
        axes.errorbar(dates, line.value, spread, fmt="none", color=colour)
        axes.plot(dates, line.value, marker=marker, ms=5, color=colour, label=short(name, 50))
    axes.xaxis.set_major_formatter(
        matplotlib.dates.ConciseDateFormatter(axes.xaxis.get_major_locator(), show_offset=False)
    )
    axes.set(
        xlabel=f"start of the run, from {rows.started.iloc[0][:10]} on (UTC)", ylabel="milliseconds", ylim=(0, None)
    )
    plot.add_legend(2)
    return plot


def _brief(workload: str) -> str:
    """Shorten a log's name for a workload, which is mostly punctuation, to its task and its first sizes."""
    sizes = re.sub(r'"?(TENSOR|float\d+|u?int\d+)"?|[\[\]"]', "", re.sub(r"(?<=\d),(?=\d)", "x", workload))
    return textwrap.shorten(re.sub(r"[ ,]+", " ", sizes), 44, placeholder=" …") if " " in sizes else sizes[:44]


def log_progress(logs: pd.DataFrame) -> Plot | None:
    """Plot the best time so far, for the workloads with the most valid records."""
    if logs.empty or logs.latency_ms.isna().all():
        return None
    rows = logs.dropna(subset="latency_ms")
    names = rows.number.astype(str) + ". " + rows.workload.astype(str).map(_brief)  # numbered as in the table
    if "target" in rows and rows.groupby("log").target.nunique().max() > 1:
        names += " on " + rows.target.astype(str).map(lambda target: textwrap.shorten(target, 28, placeholder=" …"))
    rows = rows.assign(workload=names)
    workloads = rows.groupby(["log", "workload"], sort=False)
    longest = sorted((each for each in workloads if len(each[1]) > 2), key=lambda each: -len(each[1]))[:MAX_LINES]
    if not longest:  # too few records make no curve
        best = workloads.latency_ms.min().nlargest(MAX_ROWS).reset_index()
        title = of_all("Best times", len(best), len(workloads), "workloads, the slowest")
        return grouped_bars(title, best, "workload", "log", "latency_ms", "milliseconds", evidence="recorded")
    curves = []
    for (log, workload), part in longest:
        name = f"{short(log, 30)}, {workload}: {number(part.latency_ms.min())} ms"
        best = part.latency_ms.cummin()
        curves.append(pd.DataFrame({"name": name, "record": range(1, len(best) + 1), "best_ms": best}))
    title = of_all("Best so far", len(longest), len(workloads), "workloads, those with most records")
    plot, axes = new_plot(title, pd.concat(curves), 3.8, "recorded")
    for name, line, colour, marker in series(plot.data, "name"):
        axes.step(line.record, line.best_ms, where="post", color=colour, marker=marker, markevery=[-1], label=name)
    axes.set(xlabel="valid records", ylabel="milliseconds", yscale="log")
    plain_log_axis(axes.yaxis)
    plot.add_legend(1, fontsize=8)
    return plot
