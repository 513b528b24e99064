"""Trials a minute beside stock `tune_tir`, and whether a long search slows down or grows."""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import psutil

from benchmarks.common import publish
from benchmarks.strategies import main_task
from workbench.devices.kernels import KernelTimer
from workbench.devices.places import Place
from workbench.parameters import BayesianOptions
from workbench.search.journal import Journal, Trial
from workbench.search.strategies import built_in
from workbench.search.tuner import Budget, tune

OPERATOR, STOCK_TRIALS, MARKS = "matmul:256x256x256", 64, (64, 200, 2000)

# TVM's defaults throughout, but for a longer build timeout: its workers' imports can use up the default one.
STOCK = f"""
import sys, time
from tvm import te
from tvm.s_tir import meta_schedule as ms
from workbench.host import usable_cpus
from workbench.targets import resolve_target
a, b, k = te.placeholder((256, 256)), te.placeholder((256, 256)), te.reduce_axis((0, 256))
function = te.create_prim_func([a, b, te.compute((256, 256), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))])
started, cores = time.perf_counter(), len(usable_cpus())
builder = ms.builder.LocalBuilder(max_workers=cores, timeout_sec=120)
target = resolve_target(threads=1)
database = ms.tune_tir(function, target, sys.argv[1], {STOCK_TRIALS}, builder=builder, num_tuning_cores=cores, seed=1)
print(len(database), time.perf_counter() - started)
"""


def main(arguments: argparse.Namespace) -> None:
    task, rows = main_task(OPERATOR), []
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run(
            [sys.executable, "-c", STOCK, f"{scratch}/stock"], capture_output=True, text=True, check=True
        )
        trials, seconds = map(float, done.stdout.split()[-2:])
        rows.append({"search": "stock tune_tir", "trials": int(trials), "seconds": seconds})
        started, tasks = time.perf_counter(), {task.name: task}
        journal = Journal(Path(scratch), tasks)
        peak = 0

        def note(trial: Trial) -> None:
            nonlocal peak
            if trial.trial % 8 == 0:
                peak = max(
                    peak, sum(each.memory_info().rss for each in (psutil.Process(), *psutil.Process().children()))
                )
            if trial.trial in MARKS:
                seconds, searching = (time.perf_counter() - started, sum(each.search_s for each, _ in journal.entries))
                rows.append(
                    {
                        "search": "bayesian",
                        "trials": trial.trial,
                        "seconds": seconds,
                        "search_share": searching / seconds,
                        "peak_gb": peak / 1e9,
                    }
                )

        with contextlib.closing(KernelTimer(Place(str(task.target)))) as timer:
            budget = Budget(MARKS[-1], {task.name: 1}, start_from_default=False)
            tune(tasks, built_in("bayesian", BayesianOptions(), 0), budget, timer, journal, seed=0, on_trial=note)
    table = pd.DataFrame(rows)
    publish(arguments, "throughput", table.assign(trials_per_minute=60 * table.trials / table.seconds))
