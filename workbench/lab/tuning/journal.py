"""Stores every trial as soon as it ends: a row of trials.csv and, in the same order, a MetaSchedule record."""

import contextlib
import csv
import io
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import filelock
import pandas as pd
import pydantic
from tvm import s_tir

from workbench.common.errors import InputError, RunError, first_line
from workbench.common.files import append_line, whole_lines, write_atomically
from workbench.common.folders import Folder
from workbench.compiler.records.database import Record, parse_record, record_line, workload_line
from workbench.compiler.records.file_names import ALL_TRIALS, RECORDS, WORKLOADS
from workbench.compiler.spaces.knobs import named_decisions
from workbench.compiler.spaces.tasks import Task

TRIALS, BASELINES = "trials.csv", "baselines.json"
RETIRED = -1  # in place of the hash of a kernel that is no longer among the tasks
RecordsByTask = Mapping[str, Sequence[Record]]


class Trial(NamedTuple):
    task: str
    strategy: str
    repeat: int
    trial: int  # counted from 1 within its strategy and repeat
    status: str
    latency_ms: float | None
    elapsed_s: float
    search_s: float
    build_s: float
    check_s: float
    run_s: float
    cause: str
    comment: str


COLUMNS = list(Trial._fields)
_TRIAL = pydantic.TypeAdapter(Trial)


class Journal:
    """The trials in a folder. Opening it drops any trial that an interruption left incomplete in either file.

    Trials of kernels that the compiler no longer makes stay in the files, and are ignored.
    """

    def __init__(self, folder: Path, tasks: Mapping[str, Task]) -> None:
        self.tasks, self._database = tasks, folder / ALL_TRIALS
        self._trials, self._records = folder / TRIALS, self._database / RECORDS
        self.baseline_times = self._stored_baselines()  # by workload; a timer adds to them
        self.notes: list[str] = []  # sentences about the stored trials that were skipped
        self.entries: list[tuple[Trial, Record]] = []
        self._targets: dict[str, tuple[str, str]] = {}
        rows, lines = whole_lines(self._trials)[0][1:], whole_lines(self._records)[0]
        rows, lines = rows[: len(lines)], lines[: len(rows)]
        stored = {_hash_in(line): line for line in whole_lines(self._database / WORKLOADS)[0]} if rows else {}
        current = {name: workload_line(task) for name, task in tasks.items()}
        names = {_hash_in(line): name for name, line in current.items()}
        if rows and not stored.keys() & names.keys():
            raise InputError(
                f"out: {folder} holds trials of other kernels; use a new folder, and pass this one as `records`"
            )
        workloads = stored | {_hash_in(line): line for line in current.values()}
        self._numbers = {name: list(workloads).index(_hash_in(line)) for name, line in current.items()}
        self._workloads = [tasks[names[key]].identity if key in names else RETIRED for key in workloads]
        self._read(rows, lines)
        write_atomically(self._database / WORKLOADS, "".join(line + "\n" for line in workloads.values()))
        write_atomically(self._records, "".join(line + "\n" for line in lines))
        write_atomically(self._trials, "".join(row + "\n" for row in [_csv_row(COLUMNS), *rows]))

    def add(self, trial: Trial, sch: s_tir.Schedule) -> None:
        task, seconds = self.tasks[trial.task], trial.latency_ms / 1e3 if trial.latency_ms else None
        line = record_line(self._numbers[trial.task], task, sch, seconds)
        if task.identity in self.baseline_times and task.identity not in self._stored_baselines():
            write_atomically(self._database / BASELINES, json.dumps(self.baseline_times))
        append_line(self._records, line)
        append_line(self._trials, _csv_row(trial))
        self.entries.append((trial, parse_record(line, self._workloads, self._targets)))

    def of(self, strategy: str, repeat: int) -> list[tuple[Trial, Record]]:
        return [
            (trial, record) for trial, record in self.entries if (trial.strategy, trial.repeat) == (strategy, repeat)
        ]

    def baseline_ms(self) -> dict[str, float]:
        """The time of each task's default schedule alone, where the timer has measured it."""
        return {name: time for name, task in self.tasks.items() if (time := self.baseline_times.get(task.identity))}

    def table(self) -> pd.DataFrame:
        return pd.DataFrame([trial for trial, _ in self.entries], columns=COLUMNS).astype({"latency_ms": float})

    def table_with_gflops(self, evidence: str = "measured") -> pd.DataFrame:
        """The table that users get. It raises RunError if there are trials and all of them failed."""
        table = self.table()
        if len(table) and not (table.status == "ok").any():
            first = table.iloc[0]
            raise RunError(f"none of the {len(table)} trials was valid. The first, of {first.task}: {first.comment}")
        flops = [self.tasks[name].total(self.tasks[name].kernel.flops) for name in table.task]
        configs = [json.dumps(named_decisions(*json.loads(each.trace or "[[], []]"))) for _, each in self.entries]
        return table.assign(gflops=flops / table.latency_ms / 1e6, evidence=evidence, config=configs)

    def _read(self, rows: list[str], lines: list[str]) -> None:
        by_identity = {task.identity: task for task in self.tasks.values()}
        for number, (row, line) in enumerate(zip(rows, lines, strict=True), start=1):
            try:
                values = dict(zip(COLUMNS, next(csv.reader([row])), strict=True))
                trial = _TRIAL.validate_python(values | {"latency_ms": values["latency_ms"] or None})
                record = parse_record(line, self._workloads, self._targets)
            except (ValueError, TypeError, LookupError) as error:
                where = f"{self._trials} or {self._records}"
                raise InputError(f"out: trial {number} is damaged in {where}: {first_line(error)}") from error
            if task := by_identity.get(record.workload):
                record = replace(record, origin=f"{ALL_TRIALS}/{RECORDS}, line {number}")
                try:
                    record.schedule(task)
                except InputError as error:  # it still counts as a trial, but has no schedule to offer
                    self.notes.append(f"A stored trial was skipped: {str(error).removeprefix('records: ')}")
                    record = replace(record, seconds=None, trace="")
                self.entries.append((trial._replace(task=task.name), record))
        if retired := len(rows) - len(self.entries):
            self.notes.append(f"{retired} earlier trials are of kernels that this version does not make.")

    def _stored_baselines(self) -> dict[int, float]:
        try:
            stored = json.loads((self._database / BASELINES).read_text())
            return {int(workload): float(time) for workload, time in stored.items()}
        except (OSError, ValueError):
            return {}


def by_task(entries: Iterable[tuple[Trial, Record]], earlier: RecordsByTask | None = None) -> dict[str, list[Record]]:
    """Group the records of a journal's entries by task, together with any earlier records."""
    found = defaultdict(list, {name: list(records) for name, records in (earlier or {}).items()})
    for trial, record in entries:
        found[trial.task].append(record)
    return dict(found)


def _csv_row(values: Iterable[object]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(f"{value:.6g}" if isinstance(value, float) else value for value in values)
    return " ".join(text.getvalue().splitlines())


def _hash_in(workload: str) -> str:
    return workload.partition(",")[0]


@contextlib.contextmanager
def search_folder(folder: Path | None) -> Iterator[Path]:
    """Lock the folder of a search, and protect the user's files in it. None stands for a temporary folder."""
    if folder is None:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
        return
    if (folder / "run.json").exists():
        raise InputError(f"out: {folder} is a notebook's run; name a folder of its own, such as one inside it")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(f"out: another search is using {folder}") from None
    except OSError as error:
        raise InputError(f"out: cannot write to {folder}: {error.strerror}") from error
    with lock, Folder(folder, "search"):
        yield folder
