"""Trials a minute beside stock `tune_tir`, and whether a long search slows down or grows."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import psutil

from benchmarks.common import publish
from benchmarks.searching import STOCK, main_task, timer_for
from workbench.lab.search.resolving import resolve_strategy
from workbench.lab.tuning.journal import Journal
from workbench.lab.tuning.loop import SearchSettings, run_searches

OPERATOR, STOCK_TRIALS = "matmul:256x256x256", 64

# TVM's defaults throughout, but for a longer build timeout: its workers' imports can use up the default one.
TUNE_TIR = f"""
import sys, time
from tvm import te
from tvm.s_tir import meta_schedule as ms
from workbench.common.host import core_count
from workbench.compiler.targets.resolving import resolve_target
a, b, k = te.placeholder((256, 256)), te.placeholder((256, 256)), te.reduce_axis((0, 256))
function = te.create_prim_func([a, b, te.compute((256, 256), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))])
started, cores = time.perf_counter(), core_count()
builder = ms.builder.LocalBuilder(max_workers=cores, timeout_sec=120)
target = resolve_target(threads=1)
database = ms.tune_tir(function, target, sys.argv[1], {STOCK_TRIALS}, builder=builder, num_tuning_cores=cores, seed=1)
print(len(database), time.perf_counter() - started)
"""


def stock_row() -> dict[str, object]:
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run([sys.executable, "-c", TUNE_TIR, scratch], capture_output=True, text=True, check=True)
    trials, seconds = map(float, done.stdout.split()[-2:])
    return {"search": "stock tune_tir", "space": "stock", "trials": int(trials), "seconds": seconds}


def resident_bytes() -> int:
    return sum(each.memory_full_info().pss for each in (psutil.Process(), *psutil.Process().children(recursive=True)))


def our_rows(strategy: str, space: str, marks: Sequence[int], operator: str = OPERATOR) -> list[dict[str, object]]:
    """Return a row for each number of trials in `marks`. The times include starting the workers."""
    task = main_task(STOCK + operator if space == "stock" else operator)
    memory: dict[int, int] = {}

    def note_memory(_text: str, done: int, _total: int) -> None:
        if done % 8 == 0 or done in marks:  # looking is slow
            memory[done] = resident_bytes()

    settings = SearchSettings([resolve_strategy(strategy)], marks[-1], start_from_default=False)
    with tempfile.TemporaryDirectory() as scratch, timer_for(task) as timer:
        journal = Journal(Path(scratch), {task.name: task})
        run_searches(journal, settings, timer, on_trial=note_memory)
    trials, rows = journal.table(), []
    for mark in marks:
        seconds, half = trials.elapsed_s[mark - 1], mark // 2
        rows.append(
            {
                "search": strategy,
                "space": space,
                "trials": mark,
                "seconds": seconds,
                "search_share": trials.search_s[:mark].sum() / seconds,
                # Over the later half, or the start-up would flatter a long search.
                "late_ms_per_trial": 1e3 * (seconds - trials.elapsed_s[half - 1]) / (mark - half),
                "peak_gb": max(size for trial, size in memory.items() if trial <= mark) / 1e9,
            }
        )
    return rows


def main(arguments: argparse.Namespace) -> None:
    if arguments.tiny:  # without stock `tune_tir`, whose imports alone take a minute
        rows = our_rows("bayesian", "workbench", (2, 4), "matmul:8x16x16")
    else:
        rows = [
            stock_row(),
            *our_rows("bayesian", "workbench", (STOCK_TRIALS, 200, 2000)),
            *our_rows("bayesian", "stock", (STOCK_TRIALS,)),
            *our_rows("evolutionary", "workbench", (STOCK_TRIALS,)),
        ]
    table = pd.DataFrame(rows)
    rate = 60 * table.trials / table.seconds
    over_stock = (rate / rate[0]).where(table.trials == STOCK_TRIALS)  # a longer search spreads its start-up thinner
    publish(arguments, "throughput", table.assign(trials_per_minute=rate, over_stock=over_stock))
