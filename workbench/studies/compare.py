"""Runs side by side, and the logs that users already have. Nothing is measured, and TVM is not imported."""

import functools
from collections import Counter
from collections.abc import Iterator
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

CHANGES = [
    "series",
    "run",
    "baseline",
    "value",
    "unit",
    "speedup",
    "low",
    "high",
    "verdict",
    "evidence",
    "note",
    "label",
]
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
        """By each run's name, and by its label."""
        return {key: folder for name, (folder, _) in self._records.items() for key in (name, self._labels[name])}

    def ranking(self) -> pd.DataFrame:
        """The runs of each study that has several, the fastest first. Each counts by its main variant, or its best."""
        rows = self.history[self.history.unit == "ms"]
        rows = rows[rows.groupby("notebook").run.transform("nunique") > 1]
        rows = rows.assign(is_other=~rows.variant.isin(OURS)).sort_values(["is_other", "value"])
        rows = rows.drop_duplicates(["run", "workload"])
        rows = rows.sort_values(["notebook", "value"]).rename(columns={"notebook": "study"})
        columns = [
            "study",
            "rank",
            "label",
            "workload",
            "variant",
            "target",
            "median_ms",
            "low_ms",
            "high_ms",
            "gflops",
        ]
        return rows.assign(rank=rows.groupby("study").cumcount() + 1)[[*columns, "rounds", "evidence"]]

    def results(self) -> pd.DataFrame:
        """Every run's rows, then the best of each workload in each log."""
        best = self.log_table().rename(columns={"log": "variant", "best_ms": "median_ms", "best_gflops": "gflops"})
        best = best.assign(status=np.where(best.median_ms.notna(), "ok", "failed"), comment="the best record")
        return pd.concat([self._rows, best.reindex(columns=self._rows.columns)], ignore_index=True)

    def differences(self) -> pd.DataFrame:
        """Each parameter, machine fact and version on which a run differs from its study's first."""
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
        """Each workload's best record, with its line and its schedule."""
        columns = [
            "log",
            "number",
            "best_ms",
            "best_gflops",
            "line",
            "config",
            "records",
            "failed",
            "workload",
            "target",
            "evidence",
        ]
        if self.logs.empty:
            return pd.DataFrame(columns=columns)
        keys = ["log", "workload"]
        groups = self.logs.assign(failed=self.logs.status == "failed").groupby(keys, sort=False)
        counts = {"records": ("status", "size"), "failed": ("failed", "sum"), "target": ("target", "first")}
        table = groups.agg(
            **counts, number=("number", "first"), best_ms=("latency_ms", "min"), best_gflops=("gflops", "max")
        )
        best = self.logs.dropna(subset="latency_ms").sort_values("latency_ms", kind="stable").drop_duplicates(keys)
        table = table.join(best.set_index(keys)[["line", "config"]]).astype({"line": "Int64"})
        return table.reset_index().assign(evidence="recorded")[columns]

    def findings(self) -> Iterator[str]:
        self.run.require_latest()
        yield from self._bundle_findings()
        yield from self._change_findings()
        for study, rows in self.ranking().groupby("study", sort=False):
            if rows.workload.nunique() > 1 and rows.workload.is_unique:  # otherwise the changes say more
                first, last = (f"{row.label} at {number(row.median_ms)} ms" for row in rows.iloc[[0, -1]].itertuples())
                yield f"Of the {study} runs, the fastest is {first}, and the slowest {last}."
        if self._records and self.changes.empty and self.ranking().empty:
            yield "No study has two finished runs here. Run one again, and they are compared."
        for row in self._lost().itertuples():
            yield f"{row.workload}, {row.variant} worked before, and failed in {row.run}: {row.comment}"
        yield from self._log_findings()
        if unfinished := [name for name, (_, record) in self._records.items() if record.status != "complete"]:
            yield Caveat(f"Left out, because they did not finish: {', '.join(unfinished)}.")
        if len(self.changes) or len(self.ranking()):
            yield Caveat("Runs are not timed in turns with each other, so a busy machine can pass for a change.")
        if not self._records and self.logs.empty:
            yield "There is nothing to compare yet. Name some `runs` or `logs`."

    def _bundle_findings(self) -> Iterator[str]:
        """Such a run has no report of its own."""
        for name, (folder, record) in self._records.items():
            if record.notebook == BUNDLE:
                ratios = read_table(folder / "results.csv").set_index("variant").filter(like="speedup").dropna()
                for (variant, column), value in ratios.stack().items():
                    self.run.fact(f"{column} over {variant} in {name}", value)
                yield f"{name}: {' '.join(record.findings)}"

    def _change_findings(self) -> Iterator[str]:
        if (changes := self.changes).empty:
            return
        fact, counts = self.run.fact, changes.verdict.value_counts()
        told = ", ".join(f"{fact(str(word), count)} {word}" for word, count in counts.items())
        yield f"Compared with an earlier run, {counted(fact('results compared', len(changes)), 'result')}: {told}."
        for word in (SLOWER, FASTER):
            rows = changes[changes.verdict == word].sort_values("speedup", ascending=word == SLOWER)
            for row in rows.head(MAX_NAMED).itertuples():
                ratio, before = Interval(row.speedup, row.low, row.high), self._labels[row.baseline]
                change = f"{row.series} is {word} in {row.label} than in {before}: a speed-up of {ratio}."
                yield f"{change} {row.note}".strip()
            if len(rows) > MAX_NAMED:
                yield f"The table of changes names the other {word} results."

    def _log_findings(self) -> Iterator[str]:
        for log, rows in self.log_table().groupby("log", sort=False):
            records, workloads, failed = (
                self.run.fact(f"{what} in {log}", count)
                for what, count in (
                    ("records", rows.records.sum()),
                    ("workloads", len(rows)),
                    ("failures", rows.failed.sum()),
                )
            )
            yield f"{log} has {counted(records, 'record')} of {counted(workloads, 'workload')}; {failed} failed."
            for row in rows.dropna(subset="best_ms").nlargest(3, "best_ms").itertuples():
                which = "Its best" if len(rows) == 1 else f"The best of workload {row.number}, among the slowest,"
                schedule = f": {row.config}" if isinstance(row.config, str) and len(row.config) < 300 else "."
                yield f"{which} takes {number(row.best_ms)} ms, on line {row.line}{schedule}"

    def check_for_regression(self) -> None:
        if not self.parameters.fail_on_regression:
            return
        if problems := [*self.changes[self.changes.verdict == "slower"].series, *self._lost().workload]:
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
        """In the order given, and by age within a folder. The first run that has a result is its baseline."""
        given = self.parameters
        found: dict[Path, RunRecord] = {}
        for source in map(Path, given.runs or ([] if given.logs else [str(OUTPUTS)])):
            folders = [folder.resolve() for folder in find_runs(source.expanduser())]
            if given.runs and not folders:
                raise InputError(f"runs: there is no run in {source}")
            records = [(folder, current_record(folder)) for folder in folders if folder != self.run.folder]
            found |= dict(
                sorted((each for each in records if each[1].notebook != "compare"), key=lambda each: each[1].started)
            )
        self.run.note(inputs=list(map(str, found)))
        return dict(zip(_names(list(found)), found.items(), strict=True))

    @functools.cached_property
    def _settings(self) -> dict[str, str]:
        """For each run, its values of the fewest and shortest parameters that tell its study's runs apart."""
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
        """Its settings, where those tell it from the others in a few words; or else its folder's name."""
        counts = Counter(self._settings.values())
        return {
            name: each if counts[each] == 1 and 0 < len(each) <= 100 else name for name, each in self._settings.items()
        }

    @functools.cached_property
    def history(self) -> pd.DataFrame:
        """Times that were measured and packets that were counted, under a name that is the same in every run."""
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
        rows = []
        for (series, unit), same in self.history.groupby(["series", "unit"], sort=False):
            first, *later = same.itertuples()
            for each in later:
                # From the ends of both intervals: unpaired runs deserve the wider one.
                time = Interval(each.value / first.value, each.low / first.high, each.high / first.low)
                others = [
                    f"{name} ({before} to {now})"
                    for name, before, now in (
                        ("target", first.target, each.target),
                        ("dtype", first.dtype, each.dtype),
                        ("CPU", self._cpu(first.run), self._cpu(each.run)),
                    )
                    if before != now
                ]
                note = f"They differ in {' and '.join(others)}." if others else ""
                speedup, word = (1 / time.median, 1 / time.high, 1 / time.low), verdict(time, self.parameters.tolerance)
                rows.append(
                    (series, each.run, first.run, each.value, unit, *speedup, word, each.evidence, note, each.label)
                )
        return pd.DataFrame(rows, columns=CHANGES).astype({"speedup": float})

    def _lost(self) -> pd.DataFrame:
        """Rows that failed where an earlier run's worked."""
        keys = [self._rows[name] for name in ("notebook", "workload", "variant", "dtype", "target")]
        return self._rows[(self._rows.status == "failed") & ((self._rows.status == "ok").groupby(keys).cumsum() > 0)]

    def _cpu(self, run: str) -> str:
        return self._records[run][1].machine.get("cpu", "")


def _names(paths: list[Any]) -> list[str]:
    """The shortest endings that tell the paths apart."""
    parts = [Path(path).absolute().parts for path in paths]
    for count in range(1, max(map(len, parts), default=0)):
        if len(set(names := ["/".join(each[-count:]) for each in parts])) == len(parts):
            return names
    return [str(path) for path in paths]
