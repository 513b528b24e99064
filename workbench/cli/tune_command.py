"""`workbench tune` runs the tuning notebook with the flags of TVM-Benchmarking, and writes that tool's table."""

import argparse
import csv
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock

from workbench.common.errors import InputError
from workbench.common.files import write_atomically
from workbench.common.validation import Values, validated
from workbench.reports.parameters.declarations import Tuning
from workbench.reports.parameters.notebooks import meanings_of
from workbench.reports.runs.record import OUTPUTS, RECORD, read_record

HEADER = "trials,mean,median,max,min,std,cores,duration,kappa,log,min heap,RML,SDR,AcqFunc,Xi"
# TVM-Benchmarking's defaults, where the notebook's differ.
DEFAULTS = {"kappa": 0.1, "xi": 0.1, "acquisition": "ucb"}
VALUES = {
    "model": ["--model"],
    "trials": ["--numTrials"],
    "strategies": ["--strategy"],
    "acquisition": ["--acqFunc"],
    "kappa": ["--kappa"],
    "xi": ["--xi"],
    "log_limit": ["--logLimit", "--LogLimit"],
    "tag": ["--tag"],
    "repeats": ["--repeats"],
    "threads": ["--cores"],
}
SWITCHES = {"lru": "--LRU", "heap": "--Heap", "sdr": "--SDR", "flush_cache": "--flushCache"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    meanings = meanings_of("tuning") | {"trials": "One budget, or several such as 64,256"}
    for name, flags in VALUES.items():
        parser.add_argument(*flags, dest=name, default=argparse.SUPPRESS, help=meanings[name])
    for name, flag in SWITCHES.items():
        parser.add_argument(flag, dest=name, action="store_true", default=argparse.SUPPRESS, help=meanings[name])
    parser.add_argument("--buildOnly", action="store_true", help="Build and time without tuning")
    parser.add_argument("--table-dir", type=Path, default=OUTPUTS, help="Where {strategy}_{model}.csv is kept")


def tune(arguments: argparse.Namespace, values: Mapping[str, Any]) -> None:
    from workbench.cli.batch import run_notebook

    flags = {name: value for name, value in vars(arguments).items() if name in VALUES | SWITCHES}
    values = Values(DEFAULTS) | values | flags
    given = 0 if arguments.buildOnly else values.get("trials", Tuning().trials)
    budgets = given if isinstance(given, list) else str(given).split(",")
    runs = [validated(Tuning, values | {"trials": budget}) for budget in budgets]
    if len({run.trials for run in runs}) < len(runs):
        raise InputError(f"trials: must not name a budget twice, got {given!r}")
    for run in runs:
        out = Path(run.out, f"trials-{run.trials}") if run.out and len(runs) > 1 else run.out
        earlier = read_record(Path(out)) if out and Path(out, RECORD).exists() else None
        folder = run_notebook("tuning", run.model_dump(exclude_unset=True) | {"out": out and str(out)})
        if not (earlier and earlier.status == "complete" and earlier.parameters["trials"] == run.trials):
            _append_rows(folder, run, arguments.table_dir)


def _append_rows(folder: Path, run: Tuning, table_dir: Path) -> None:
    with (folder / "searches.csv").open(newline="") as file:
        searches = [search for search in csv.DictReader(file) if search["median_ms"]]
    model = re.sub(r"[^\w.-]+", "_", Path(run.model).name)
    options = [run.kappa, run.log_limit, run.heap, run.lru, run.sdr, run.acquisition, run.xi]
    for search in searches:
        times = [search[f"{statistic}_ms"] for statistic in ("mean", "median", "max", "min", "std")]
        row = [search["trials"], *times, read_record(folder).threads, float(search["elapsed_s"]) / 60, *options]
        append_row(table_dir / f"{search['strategy']}_{model}.csv", row)


def append_row(path: Path, row: list[Any]) -> None:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(row)
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_name(f".{path.name}.lock")):
        earlier = path.read_bytes().rstrip(b"\r\n") if path.exists() else b""
        write_atomically(path, (earlier or HEADER.encode()) + b"\n" + line.getvalue().encode())
