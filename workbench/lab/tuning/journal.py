"""Every trial, on disk when it ends: a row of trials.csv and, in the same order, a MetaSchedule record."""

import csv
import io
import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path

import pandas as pd
from tvm import s_tir

from workbench.common.errors import InputError
from workbench.common.files import append_line, whole_lines, write_atomically
from workbench.compiler.records.database import Record, parse_record, record_line, workload_line
from workbench.compiler.records.file_names import ALL_TRIALS, RECORDS, WORKLOADS
from workbench.compiler.spaces.tasks import Task

TRIALS, BASELINES = "trials.csv", "baselines.json"
RETIRED = -1  # in place of the hash of a kernel that is no longer among the tasks


@dataclass(frozen=True)
class Trial:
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


COLUMNS = [column.name for column in fields(Trial)]


def _row(values: tuple[object, ...] | list[str]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(f"{value:.6g}" if isinstance(value, float) else value for value in values)
    return " ".join(text.getvalue().splitlines())


def _parse(line: str) -> Trial:
    task, strategy, repeat, trial, status, latency, *seconds, cause, comment = next(csv.reader([line]))
    elapsed, search, build, check, run = map(float, seconds)
    return Trial(
        task,
        strategy,
        int(repeat),
        int(trial),
        status,
        float(latency) if latency else None,
        elapsed,
        search,
        build,
        check,
        run,
        cause,
        comment,
    )


def _hash_in(workload: str) -> str:
    return workload.partition(",")[0]


def _read_baselines(path: Path) -> dict[int, float]:
    try:
        return {int(workload): float(time) for workload, time in json.loads(path.read_text()).items()}
    except (OSError, ValueError):
        return {}


class Journal:
    def __init__(self, folder: Path, tasks: Mapping[str, Task]) -> None:
        """Opens what an earlier attempt left, without any trial that is not whole in both files.

        Trials of kernels that the compiler no longer makes stay in the files, and count for nothing.
        """
        self._trials, self._records = folder / TRIALS, folder / ALL_TRIALS / RECORDS
        self.folder = folder
        self.baseline_times = _read_baselines(folder / ALL_TRIALS / BASELINES)  # by workload; a timer adds to them
        self._tasks, self._targets = tasks, dict[str, tuple[str, str]]()
        rows, lines = whole_lines(self._trials)[0][1:], whole_lines(self._records)[0]
        rows, lines = rows[: len(lines)], lines[: len(rows)]
        stored = {_hash_in(line): line for line in whole_lines(folder / ALL_TRIALS / WORKLOADS)[0]} if rows else {}
        current = {name: workload_line(task) for name, task in tasks.items()}
        names = {_hash_in(line): name for name, line in current.items()}
        if rows and not stored.keys() & names.keys():
            raise InputError(
                f"out: {folder} holds trials of other kernels; use a new folder, and pass this one as `records`"
            )
        merged = stored | {_hash_in(line): line for line in current.values()}
        workloads, places = list(merged.values()), {key: number for number, key in enumerate(merged)}
        self._numbers = {name: places[_hash_in(line)] for name, line in current.items()}
        self._workloads = [tasks[names[key]].identity if key in names else RETIRED for key in merged]
        by_identity = {task.identity: task for task in tasks.values()}
        self.notes: list[str] = []  # on what was passed over
        self.entries: list[tuple[Trial, Record]] = []
        for number, (row, line) in enumerate(zip(rows, lines, strict=True), start=1):
            try:
                trial, record = _parse(row), parse_record(line, self._workloads, self._targets)
            except (ValueError, TypeError, LookupError) as error:
                raise InputError(
                    f"out: trial {number} is damaged in {self._trials} or {self._records}: {error}"
                ) from error
            if task := by_identity.get(record.workload):
                usable = self._replayable(replace(record, origin=f"{ALL_TRIALS}/{RECORDS}, line {number}"), task)
                self.entries.append((replace(trial, task=task.name), usable))
        if retired := len(rows) - len(self.entries):
            self.notes.append(f"{retired} earlier trials are of kernels that this version does not make.")
        write_atomically(folder / ALL_TRIALS / WORKLOADS, "".join(line + "\n" for line in workloads))
        write_atomically(self._records, "".join(line + "\n" for line in lines))
        write_atomically(self._trials, "".join(row + "\n" for row in [_row(COLUMNS), *rows]))

    def _replayable(self, record: Record, task: Task) -> Record:
        """One that does not replay still counts as a trial, but has no schedule to offer."""
        try:
            record.schedule(task)
        except InputError as error:
            self.notes.append(f"Passed over, in the {error}")
            return replace(record, seconds=None, trace="")
        return record

    def add(self, trial: Trial, sch: s_tir.Schedule) -> None:
        seconds = trial.latency_ms / 1e3 if trial.latency_ms else None
        line = record_line(self._numbers[trial.task], self._tasks[trial.task], sch, seconds)
        if self._tasks[trial.task].identity not in _read_baselines(path := self.folder / ALL_TRIALS / BASELINES):
            write_atomically(path, json.dumps(self.baseline_times))
        append_line(self._records, line)
        append_line(self._trials, _row(astuple(trial)))
        self.entries.append((trial, parse_record(line, self._workloads, self._targets)))

    def of(self, strategy: str, repeat: int) -> list[tuple[Trial, Record]]:
        return [entry for entry in self.entries if (entry[0].strategy, entry[0].repeat) == (strategy, repeat)]

    def table(self) -> pd.DataFrame:
        return pd.DataFrame([astuple(trial) for trial, _ in self.entries], columns=COLUMNS).astype(
            {"latency_ms": float}
        )
