"""Every trial, on disk when it ends: a row of trials.csv and, in the same order, a MetaSchedule record."""

import csv
import io
from collections.abc import Mapping
from dataclasses import astuple, dataclass, fields
from pathlib import Path

import pandas as pd
from tvm import s_tir

from workbench.errors import InputError
from workbench.files import append_line, whole_lines, write_atomically
from workbench.search.records import ALL_TRIALS, RECORDS, WORKLOADS, Record, parse_record, record_line, workload_line
from workbench.search.tasks import Task

TRIALS = "trials.csv"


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


class Journal:
    def __init__(self, folder: Path, tasks: Mapping[str, Task]) -> None:
        """Opens what an earlier attempt left, without any trial that is not whole in both files."""
        self._trials, self._records = folder / TRIALS, folder / ALL_TRIALS / RECORDS
        self._tasks, self._numbers = tasks, {name: number for number, name in enumerate(tasks)}
        self._workloads, self._targets = [task.identity for task in tasks.values()], dict[str, str]()
        rows, lines = whole_lines(self._trials)[0][1:], whole_lines(self._records)[0]
        rows, lines = rows[: len(lines)], lines[: len(rows)]
        workloads = [workload_line(task) for task in tasks.values()]
        stored = whole_lines(folder / ALL_TRIALS / WORKLOADS)[0]
        hashes = [[line.partition(",")[0] for line in each] for each in (stored, workloads)]
        if rows and hashes[0] != hashes[1][: len(stored)]:
            raise InputError(
                f"out: {folder} holds trials of other kernels; use a new folder, and pass this one as `records`"
            )
        self.entries: list[tuple[Trial, Record]] = []
        for number, (row, line) in enumerate(zip(rows, lines, strict=True), start=1):
            try:
                self.entries.append((_parse(row), parse_record(line, self._workloads, self._targets)))
            except (ValueError, TypeError, LookupError) as error:
                raise InputError(
                    f"out: trial {number} is damaged in {self._trials} or {self._records}: {error}"
                ) from error
        write_atomically(folder / ALL_TRIALS / WORKLOADS, "".join(line + "\n" for line in workloads))
        write_atomically(self._records, "".join(line + "\n" for line in lines))
        write_atomically(self._trials, "".join(row + "\n" for row in [_row(COLUMNS), *rows]))

    def add(self, trial: Trial, sch: s_tir.Schedule) -> None:
        seconds = trial.latency_ms / 1e3 if trial.latency_ms else None
        line = record_line(self._numbers[trial.task], self._tasks[trial.task], sch, seconds)
        append_line(self._records, line)
        append_line(self._trials, _row(astuple(trial)))
        self.entries.append((trial, parse_record(line, self._workloads, self._targets)))

    def of(self, strategy: str, repeat: int) -> list[tuple[Trial, Record]]:
        return [entry for entry in self.entries if (entry[0].strategy, entry[0].repeat) == (strategy, repeat)]

    def table(self) -> pd.DataFrame:
        return pd.DataFrame([astuple(trial) for trial, _ in self.entries], columns=COLUMNS).astype(
            {"latency_ms": float}
        )
