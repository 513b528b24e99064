"""The stored runs that a comparison reads: their results in one table, and what sets each run apart."""

import functools
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.common.errors import InputError
from workbench.common.statistics import MIN_ROUNDS
from workbench.common.tables import as_text, read_table
from workbench.lab.timing.results import RATIO_COLUMNS, RESULT_COLUMNS
from workbench.reports.parameters.declarations import Compare
from workbench.reports.runs.record import OUTPUTS, RunRecord, current_record, find_runs
from workbench.reports.session.run import Run
from workbench.studies.changes import MAIN
from workbench.studies.wording import listing

# These say how a program is measured, or beside what. They cannot be why it got slower.
MEASURING = {"tag", "rounds", "peers", "runtimes", "against", "top", "per_layer", "checkpoints", "without"}
MEASURING |= {"rpc_host", "rpc_port", "rpc_timeout"}


class StoredRuns:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.parameters: Compare = run.parameters

    @functools.cached_property
    def records(self) -> dict[str, tuple[Path, RunRecord]]:
        """Each run's folder and record: any baseline's, then in the order given, and by age within a folder of runs."""
        given = self.parameters
        found = self._runs_in(given.baseline, "baseline") if given.baseline else {}
        for source in given.runs or ([] if given.logs and not given.baseline else [str(OUTPUTS)]):
            found |= self._runs_in(source, "runs" if given.runs else "")
        self.run.note(inputs=list(map(str, found)))
        return dict(zip(short_names(list(found)), found.items(), strict=True))

    @functools.cached_property
    def baselines(self) -> list[str]:
        folders = self._runs_in(self.parameters.baseline, "baseline") if self.parameters.baseline else {}
        return [name for name, (folder, _) in self.records.items() if folder in folders]

    @functools.cached_property
    def rows(self) -> pd.DataFrame:
        tables = [
            _with_races(read_table(folder / "results.csv"), name).assign(
                notebook=record.notebook, started=record.started
            )
            for name, (folder, record) in self.records.items()
            if record.status == "complete"
        ]
        columns = [*RESULT_COLUMNS, *RATIO_COLUMNS[:3], "spread", "packets", "step", "context"]
        columns += ["run", "race", "notebook", "started"]
        return pd.concat([table.reindex(columns=columns) for table in tables or [pd.DataFrame()]], ignore_index=True)

    @functools.cached_property
    def history(self) -> pd.DataFrame:
        """All measured times and counted packets. `series` names a result, and is the same in every run."""
        rows = self.rows[(self.rows.status == "ok") & self.rows.evidence.isin(["measured", "emulated"])]
        emulated = rows.evidence == "emulated"
        values = {
            name: rows[f"{source}_ms"].mask(emulated, rows.packets)
            for name, source in (("value", "median"), ("low", "low"), ("high", "high"))
        }
        rows = rows.assign(**values, unit=np.where(emulated, "packets", "ms")).dropna(subset="value")
        series = rows.notebook.astype(str) + ": " + rows.workload.astype(str) + ", " + rows.variant.astype(str)
        for column in ("dtype", "target", "step", "context"):  # part of the name only where one run has several
            several = rows.groupby([series, rows.run])[column].transform("nunique").groupby(series).transform("max") > 1
            series = series.mask(several, series + ", " + rows[column].astype(str))
        return rows.assign(
            series=series,
            is_range=~emulated & (rows.rounds < MIN_ROUNDS),
            label=rows.run.map(self.labels),
            settings=rows.run.map(self._settings),
        ).drop_duplicates(["series", "run", "unit"])

    @functools.cached_property
    def _settings(self) -> dict[str, str]:
        """For each run, the parameters that can set its speed apart from its study's other runs, as in `threads=2`."""
        settings = {}
        for name, (_, record) in self.records.items():
            others = [other for other, (_, each) in self.records.items() if each.notebook == record.notebook]
            keys = {key for other in others for key in self._causes(name, other)}
            settings[name] = ", ".join(
                f"{key}={as_text(value)}" for key, value in _values(record).items() if key in keys
            )
        return settings

    @functools.cached_property
    def labels(self) -> dict[str, str]:
        """Each run's settings if they are unique and short, and otherwise the name of its folder."""
        counts = Counter(self._settings.values())
        return {
            name: each if counts[each] == 1 and 0 < len(each) <= 60 else name for name, each in self._settings.items()
        }

    def note_on(self, before: str, after: str) -> str:
        (_, old), (_, new), causes = self.records[before], self.records[after], self._causes(before, after)
        told = [*causes, *(["the model's file"] if old.model_files != new.model_files else [])]
        told += ["the CPU"] if old.machine.get("cpu") != new.machine.get("cpu") else []
        told += [
            f"the version of {name}" for name, each in new.versions.items() if old.versions.get(name, each) != each
        ]
        return f"The two runs differ in {listing(told)}." if told else ""

    def differences(self) -> pd.DataFrame:
        """List each parameter, machine fact and version in which a run differs from its study's first run."""
        rows, firsts = [], dict[str, dict[str, Any]]()
        for name, (_, record) in self.records.items():
            facts = record.parameters | record.machine | record.versions | {"resolved target": record.target}
            first = firsts.setdefault(record.notebook, facts)
            rows += [
                (name, key, as_text(first.get(key)), as_text(facts.get(key)))
                for key in {**first, **facts}
                if first.get(key) != facts.get(key) and key != "tag"
            ]
        return pd.DataFrame(rows, columns=["run", "what", "first_run", "this_run"])

    def new_failures(self) -> pd.DataFrame:
        """Return the results that failed after an earlier run had them working."""
        keys = [self.rows[name] for name in ("notebook", "workload", "variant", "dtype", "target")]
        return self.rows[(self.rows.status == "failed") & ((self.rows.status == "ok").groupby(keys).cumsum() > 0)]

    def _runs_in(self, source: str, parameter: str) -> dict[Path, RunRecord]:
        folders = [folder.resolve() for folder in find_runs(Path(source).expanduser())]
        if parameter and not folders:
            raise InputError(f"{parameter}: there is no run in {source}")
        records = [(folder, current_record(folder)) for folder in folders if folder != self.run.folder]
        records.sort(key=lambda each: each[1].started)
        return {folder: record for folder, record in records if record.notebook != "compare"}

    def _causes(self, before: str, after: str) -> list[str]:
        """Return the parameters in which two runs differ."""
        old, new = (_values(self.records[name][1]) for name in (before, after))
        return [key for key, value in new.items() if _differ(key, old.get(key, value), value)]


def _values(record: RunRecord) -> dict[str, Any]:
    values = record.parameters | ({"threads": record.threads} if record.threads else {})
    return {name: value for name, value in values.items() if name not in MEASURING}


def _differ(parameter: str, old: Any, new: Any) -> bool:
    """A grid that only gains or loses some cells still has the others as they were."""
    if parameter in ("model", "target", "dtype") and isinstance(old, list) and isinstance(new, list):
        return not any(each in new for each in old)
    return old != new


def _with_races(results: pd.DataFrame, run: str) -> pd.DataFrame:
    """Add `run`, and `race`, which rows that took turns share. `ratio` becomes each time over the main variant's."""
    if "speedup" in results:  # the network benchmark's name for it, which its own row lacks
        results = results.rename(columns=lambda name: name.replace("speedup", "ratio"))
        results.loc[results.variant.isin(MAIN), RATIO_COLUMNS[:3]] = 1.0
    keys = results.filter(["workload", "cell", "step", "context", *(["dtype"] if "step" in results else [])])
    return results.assign(run=run, race=[f"{run} {row}" for row in keys.to_numpy().tolist()])


def short_names(paths: list[Any]) -> list[str]:
    """Name each path by the shortest ending that tells it from the others."""
    parts = [Path(path).absolute().parts for path in paths]
    for count in range(1, max(map(len, parts), default=0)):
        names = ["/".join(each[-count:]) for each in parts]
        if len(set(names)) == len(names):
            return names
    return [str(path) for path in paths]
