"""The compare study's view of tuning logs: the best record of each workload on each target."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from workbench.common.tables import counted, number
from workbench.reports.logs.reader import read_log
from workbench.studies.wording import Fact

COLUMNS = ["log", "number", "workload", "target", "best_ms", "best_gflops", "schedule", "line", "records", "failed"]
COLUMNS += ["config", "evidence"]
MAX_NAMED, MAX_LETTERS = 3, 80


def read_logs(paths: Mapping[str, str]) -> pd.DataFrame:
    """Return the records of these named logs. `number` counts each log's pairs of workload and target."""
    logs = [read_log(path).assign(log=name) for name, path in paths.items()]
    pairs = (each.groupby(["workload", "target"], sort=False, dropna=False).ngroup() for each in logs)
    logs = [each.assign(number=numbers + 1) for each, numbers in zip(logs, pairs, strict=True)]
    return pd.concat(logs, ignore_index=True) if logs else pd.DataFrame()


def best_records(logs: pd.DataFrame) -> pd.DataFrame:
    if logs.empty:
        return pd.DataFrame(columns=COLUMNS)
    keys, logs = ["log", "number"], logs.assign(failed=logs.status == "failed")
    firsts = {name: (name, "first") for name in ("workload", "target", "evidence")}
    counts = {"records": ("status", "size"), "failed": ("failed", "sum"), "best_gflops": ("gflops", "max")}
    best = logs.dropna(subset="latency_ms").sort_values("latency_ms", kind="stable").drop_duplicates(keys)
    best = best.set_index(keys)[["latency_ms", "line", "config"]].rename(columns={"latency_ms": "best_ms"})
    table = logs.groupby(keys, sort=False).agg(**firsts, **counts).join(best)
    return table.assign(schedule=table.config.map(_schedule)).astype({"line": "Int64"}).reset_index()[COLUMNS]


def _schedule(config: Any) -> str:
    """Write a configuration as in "tile_x 4x8, unroll 16"."""
    knobs = json.loads(config) if isinstance(config, str) and config.startswith("{") else {}
    values = ("x".join(map(str, each)) if isinstance(each, list) else each for each in knobs.values())
    return ", ".join(f"{name} {value}" for name, value in zip(knobs, values, strict=True))


def findings(best: pd.DataFrame, fact: Fact) -> Iterator[str]:
    for log, rows in best.groupby("log", sort=False):
        records = counted(fact(f"records in {log}", rows.records.sum()), "record")
        workloads = counted(fact(f"workloads in {log}", rows.workload.nunique(dropna=False)), "workload")
        said = (
            f"The log {log} has {records} of {workloads}, and {fact(f'failures in {log}', rows.failed.sum())} failed."
        )
        slowest = list(rows.dropna(subset="best_ms").nlargest(MAX_NAMED, "best_ms").itertuples())
        best = [_best_record(row, rows.workload.nunique() > 1, rows.target.nunique() > 1) for row in slowest]
        yield from (" ".join([said, *best[:1]]), *best[1:])


def _best_record(row: Any, names_workload: bool, names_target: bool) -> str:
    said = "The best record"
    if names_workload:  # AutoTVM and Ansor name a workload by a list of arguments, which only a table can hold
        name = f"number {row.number}" if "[" in str(row.workload) else f"“{row.workload}”"
        said = f"One of its slowest workloads is {name}. Its best record"
    said += f" for the target “{row.target}”" * names_target
    how = f", with {row.schedule}" if 0 < len(row.schedule) < MAX_LETTERS else ""
    return f"{said} takes {number(row.best_ms)} ms, and is on line {row.line}{how}."
