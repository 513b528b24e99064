"""The compare study: finished runs side by side, and tuning logs. It measures nothing, and imports no TVM."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.common.errors import InputError, RunError
from workbench.common.statistics import FASTER, SLOWER, Interval, verdict
from workbench.common.tables import as_text, counted, number, read_table
from workbench.lab.timing.results import RESULT_COLUMNS
from workbench.reports.logs.reader import read_log
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import Compare
from workbench.reports.runs.record import BUNDLE, OUTPUTS, RunRecord, current_record, find_runs, subject
from workbench.reports.session.run import Run
from workbench.studies.strategies import Contest, pooled

SPEEDUP = ["speedup", "low", "high", "verdict"]
CHANGES = ["series", "run", "baseline", "value", "unit", *SPEEDUP, "evidence", "note", "label"]
OURS = ("tuned", "workbench", "end_to_end", "default")  # what each study calls its main variant
MAX_NAMED = 8


class CompareStudy:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.parameters: Compare = run.parameters

    @functools.cached_property
    def logs(self) -> pd.DataFrame:
        paths = self.parameters.logs
        logs = [read_log(path).assign(log=name) for path, name in zip(paths, _names(paths), strict=True)]
        logs = [each.assign(number=pd.factorize(each.workload)[0] + 1) for each in logs]
        return pd.concat(logs, ignore_index=True) if logs else pd.DataFrame()

    def run_table(self) -> pd.DataFrame:
        rows = [
            (name, self._labels[name], record.notebook, subject(record.parameters), record.status, record.started)
            for name, (_, record) in self._records.items()
        ]
        return pd.DataFrame(rows, columns=["run", "label", "study", "subject", "status", "started"])

    @property
    def folders(self) -> dict[str, Path]:
        """Each run's folder, under its name and under its label."""
        return {key: folder for name, (folder, _) in self._records.items() for key in (name, self._labels[name])}

    @functools.cached_property
    def contests(self) -> list[Contest]:
        """The comparisons of search strategies that the tuning runs hold, joined over their seeds."""
        return pooled(dict(self._records.values()))

    def contest_table(self, table_of: Callable[[Contest], pd.DataFrame]) -> pd.DataFrame:
        tables = [table_of(each).assign(Model=each.model).set_index("Model").reset_index() for each in self.contests]
        return pd.concat(tables or [pd.DataFrame()], ignore_index=True)

    def ranking(self) -> pd.DataFrame:
        """Rank the runs of each study by the time of their main variant, or else of their fastest."""
        rows = self.history[self.history.unit == "ms"]
        rows = rows[rows.groupby("notebook").run.transform("nunique") > 1]
        rows = rows.assign(is_other=~rows.variant.isin(OURS)).sort_values(["is_other", "value"])
        rows = rows.drop_duplicates(["run", "workload"])
        rows = rows.sort_values(["notebook", "value"]).rename(columns={"notebook": "study"})
        rows = rows.assign(rank=rows.groupby("study").cumcount() + 1)
        labels = ["study", "rank", "label", "workload", "variant", "target"]
        return rows[[*labels, "median_ms", "low_ms", "high_ms", "gflops", "rounds", "evidence"]]

    def results(self) -> pd.DataFrame:
        """Return every run's rows, followed by the best record of each workload in each log."""
        best = self.log_table().rename(columns={"log": "variant", "best_ms": "median_ms", "best_gflops": "gflops"})
        best = best.assign(status=np.where(best.median_ms.notna(), "ok", "failed"), comment="the best record")
        return pd.concat([self._rows, best.reindex(columns=self._rows.columns)], ignore_index=True)

    def differences(self) -> pd.DataFrame:
        """List each parameter, machine fact and version in which a run differs from its study's first run."""
        rows, firsts = [], dict[str, dict[str, Any]]()
        for name, (_, record) in self._records.items():
            facts = record.parameters | record.machine | record.versions | {"resolved target": record.target}
            first = firsts.setdefault(record.notebook, facts)
            rows += [
                (name, key, as_text(first.get(key)), as_text(facts.get(key)))
                for key in {**first, **facts}
                if first.get(key) != facts.get(key) and key != "tag"
            ]
        return pd.DataFrame(rows, columns=["run", "what", "first_run", "this_run"])

    def log_table(self) -> pd.DataFrame:
        """Return the best record of each workload in each log, with its line and its schedule."""
        of_best = ["best_ms", "best_gflops", "line", "config"]
        columns = ["log", "number", *of_best, "records", "failed", "workload", "target", "evidence"]
        if self.logs.empty:
            return pd.DataFrame(columns=columns)
        keys, logs = ["log", "workload"], self.logs.assign(failed=self.logs.status == "failed")
        counts = logs.groupby(keys, sort=False).agg(
            records=("status", "size"), failed=("failed", "sum"), best_gflops=("gflops", "max")
        )
        best = logs.dropna(subset="latency_ms").sort_values("latency_ms", kind="stable").drop_duplicates(keys)
        best = best.set_index(keys)[["latency_ms", "line", "config"]].rename(columns={"latency_ms": "best_ms"})
        table = counts.join(logs.groupby(keys)[["number", "target", "evidence"]].first()).join(best)
        return table.astype({"line": "Int64"}).reset_index()[columns]

    def findings(self) -> Iterator[str]:
        self.run.require_latest()
        yield from dict.fromkeys(line for contest in self.contests for line in contest.findings())
        yield from self._bundle_findings()
        yield from self._change_findings()
        for study, rows in self.ranking().groupby("study", sort=False):
            if rows.workload.nunique() > 1 and rows.workload.is_unique:  # otherwise the changes say more
                first, last = (f"{row.label} at {number(row.median_ms)} ms" for row in rows.iloc[[0, -1]].itertuples())
                yield f"Of the {study} runs, the fastest is {first}, and the slowest {last}."
        if self._records and self.changes.empty and self.ranking().empty:
            yield "No study has two finished runs here. Run one again, and they are compared."
        for row in self._new_failures().itertuples():
            yield f"{row.workload}, {row.variant} worked before, and failed in {row.run}: {row.comment}"
        yield from self._log_findings()
        if unfinished := [name for name, (_, record) in self._records.items() if record.status != "complete"]:
            yield Caveat(f"Left out, because they did not finish: {', '.join(unfinished)}.")
        if len(self.changes) or len(self.ranking()):
            yield Caveat("The runs were timed at different moments, so a busy machine can look like a change.")
        if not self._records and self.logs.empty:
            yield "There is nothing to compare yet. Name some `runs` or `logs`."

    def _bundle_findings(self) -> Iterator[str]:
        """Repeat the findings of a bundle's runs, which have no report of their own."""
        for name, (folder, record) in self._records.items():
            if record.notebook == BUNDLE:
                ratios = read_table(folder / "results.csv").set_index("variant").filter(like="speedup").dropna()
                for (variant, column), value in ratios.stack().items():
                    self.run.fact(f"{column} over {variant} in {name}", value)
                yield f"{name}: {' '.join(record.findings)}"

    def _change_findings(self) -> Iterator[str]:
        changes = self.changes
        if self.contests:  # searches with different seeds are repeats of one experiment
            seeds = {name: record.parameters.get("seed") for name, (_, record) in self._records.items()}
            is_search = changes.series.str.startswith("tuning: ")
            changes = changes[~is_search | (changes.run.map(seeds) == changes.baseline.map(seeds))]
        if changes.empty:
            return
        fact, counts = self.run.fact, changes.verdict.value_counts()
        total = counted(fact("results compared", len(changes)), "result")
        told = ", ".join(f"{fact(str(word), count)} {word}" for word, count in counts.items())
        yield f"{total} can be compared with an earlier run: {told}."
        for word in (SLOWER, FASTER):
            rows = changes[changes.verdict == word].sort_values("speedup", ascending=word == SLOWER)
            for row in rows.head(MAX_NAMED).itertuples():
                how = f"is {Interval(row.speedup, row.low, row.high)} times as fast"
                if word == SLOWER:
                    ends = [fact(f"slow-down: 1 / {number(end)}", 1 / end) for end in (row.speedup, row.high, row.low)]
                    how = f"takes {Interval(*ends)} times as long"
                change = f"{row.series} is {word} in {row.label} than in {self._labels[row.baseline]}: it {how}."
                yield f"{change} {row.note}".strip()
            if len(rows) > MAX_NAMED:
                yield f"The table of changes names the other {word} results."

    def _log_findings(self) -> Iterator[str]:
        for log, rows in self.log_table().groupby("log", sort=False):
            records = counted(self.run.fact(f"records in {log}", rows.records.sum()), "record")
            workloads = counted(self.run.fact(f"workloads in {log}", len(rows)), "workload")
            failed = self.run.fact(f"failures in {log}", rows.failed.sum())
            yield f"{log} has {records} of {workloads}; {failed} failed."
            for row in rows.dropna(subset="best_ms").nlargest(3, "best_ms").itertuples():
                which = "Its" if len(rows) == 1 else f"Workload {row.number} is among the slowest. Its"
                schedule = f": {row.config}" if isinstance(row.config, str) and len(row.config) < 300 else "."
                yield f"{which} best record takes {number(row.best_ms)} ms, on line {row.line}{schedule}"

    def check_for_regression(self) -> None:
        if not self.parameters.fail_on_regression:
            return
        if problems := [*self.changes[self.changes.verdict == SLOWER].series, *self._new_failures().workload]:
            raise RunError(f"regression: {len(problems)} result(s) got slower or failed, the first being {problems[0]}")
        if self.changes.empty or any(record.status != "complete" for _, record in self._records.values()):
            raise RunError("fail_on_regression: it needs complete runs that share a result")

    @functools.cached_property
    def _rows(self) -> pd.DataFrame:
        tables = [
            read_table(folder / "results.csv").assign(run=name, notebook=record.notebook, started=record.started)
            for name, (folder, record) in self._records.items()
            if record.status == "complete"
        ]
        columns = [*RESULT_COLUMNS, "spread", "packets", "run", "notebook", "started"]
        return pd.concat([table.reindex(columns=columns) for table in tables or [pd.DataFrame()]], ignore_index=True)

    @functools.cached_property
    def _records(self) -> dict[str, tuple[Path, RunRecord]]:
        """Each run's folder and record, in the order given, and by age within a folder of runs."""
        given = self.parameters
        found: dict[Path, RunRecord] = {}
        for source in map(Path, given.runs or ([] if given.logs else [str(OUTPUTS)])):
            folders = [folder.resolve() for folder in find_runs(source.expanduser())]
            if given.runs and not folders:
                raise InputError(f"runs: there is no run in {source}")
            records = [(folder, current_record(folder)) for folder in folders if folder != self.run.folder]
            records.sort(key=lambda each: each[1].started)
            found |= {folder: record for folder, record in records if record.notebook != "compare"}
        self.run.note(inputs=list(map(str, found)))
        return dict(zip(_names(list(found)), found.items(), strict=True))

    @functools.cached_property
    def _settings(self) -> dict[str, str]:
        """For each run, the fewest parameters that tell it from its study's other runs, such as `threads=2`."""
        settings: dict[str, str] = {}
        for study in {record.notebook for _, record in self._records.values()}:
            runs = {
                name: record.parameters | ({"threads": record.threads} if record.threads else {})
                for name, (_, record) in self._records.items()
                if record.notebook == study
            }
            values = pd.DataFrame(runs, dtype=object).drop("tag", errors="ignore").dropna(how="all").T.map(as_text)
            values = values[[key for key in values if all(key in each for each in runs.values())]]
            keys: list[str] = []
            for key in sorted(values, key=lambda key: values[key].str.len().max()):
                if len(values[[*keys, key]].drop_duplicates()) > (len(values[keys].drop_duplicates()) if keys else 1):
                    keys.append(key)
            settings |= {name: ", ".join(f"{key}={values[key][name]}" for key in keys) for name in runs}
        return settings

    @functools.cached_property
    def _labels(self) -> dict[str, str]:
        """Each run's settings if they are unique and short, and otherwise the name of its folder."""
        counts = Counter(self._settings.values())
        return {
            name: each if counts[each] == 1 and 0 < len(each) <= 100 else name for name, each in self._settings.items()
        }

    @functools.cached_property
    def history(self) -> pd.DataFrame:
        """All measured times and counted packets. `series` names a result, and is the same in every run."""
        rows = self._rows[(self._rows.status == "ok") & self._rows.evidence.isin(["measured", "emulated"])]
        emulated = rows.evidence == "emulated"
        values = {
            name: rows[f"{source}_ms"].mask(emulated, rows.packets)
            for name, source in (("value", "median"), ("low", "low"), ("high", "high"))
        }
        rows = rows.assign(**values, unit=np.where(emulated, "packets", "ms")).dropna(subset="value")
        series = rows.notebook.astype(str) + ": " + rows.workload.astype(str) + ", " + rows.variant.astype(str)
        for column in ("dtype", "target"):  # part of the name only where one run has several
            several = rows.groupby([series, rows.run])[column].transform("nunique").groupby(series).transform("max") > 1
            series = series.mask(several, series + ", " + rows[column].astype(str))
        return rows.assign(
            series=series, label=rows.run.map(self._labels), settings=rows.run.map(self._settings)
        ).drop_duplicates(["series", "run", "unit"])

    @functools.cached_property
    def changes(self) -> pd.DataFrame:
        """Compare each result with the first run that has it."""
        rows = []
        for (series, unit), same in self.history.groupby(["series", "unit"], sort=False):
            first, *later = same.itertuples()
            for each in later:
                # The runs were not timed in turns, so the interval spans the far ends of both of theirs.
                time = Interval(each.value / first.value, each.low / first.high, each.high / first.low)
                speedup = 1 / time.median, 1 / time.high, 1 / time.low, verdict(time, self.parameters.tolerance)
                note = self._note_on(first, each)
                rows.append((series, each.run, first.run, each.value, unit, *speedup, each.evidence, note, each.label))
        return pd.DataFrame(rows, columns=CHANGES).astype({"speedup": float})

    def _note_on(self, first: Any, later: Any) -> str:
        """Say if two results differ in their target, dtype or CPU."""
        cpus = [self._records[row.run][1].machine.get("cpu", "") for row in (first, later)]
        pairs = {"target": [first.target, later.target], "dtype": [first.dtype, later.dtype], "CPU": cpus}
        others = [f"{name} ({before} to {now})" for name, (before, now) in pairs.items() if before != now]
        return f"They differ in {' and '.join(others)}." if others else ""

    def _new_failures(self) -> pd.DataFrame:
        """Return the results that failed after an earlier run had them working."""
        keys = [self._rows[name] for name in ("notebook", "workload", "variant", "dtype", "target")]
        return self._rows[(self._rows.status == "failed") & ((self._rows.status == "ok").groupby(keys).cumsum() > 0)]


def _names(paths: list[Any]) -> list[str]:
    """Name each path by the shortest ending that tells it from the others."""
    parts = [Path(path).absolute().parts for path in paths]
    for count in range(1, max(map(len, parts), default=0)):
        names = ["/".join(each[-count:]) for each in parts]
        if len(set(names)) == len(names):
            return names
    return [str(path) for path in paths]
