"""What the trials of two other shapes are worth to a live search of TVM's stock space."""

import argparse
import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import models, publish
from benchmarks.strategies import STOCK, main_task, measure_afresh
from workbench.compiler.records.database import Record, fastest
from workbench.compiler.spaces.tasks import Task
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.search.options import BayesianOptions
from workbench.lab.search.strategies import built_in
from workbench.lab.trials.timer import KernelTimer
from workbench.lab.tuning.journal import Journal
from workbench.lab.tuning.tuner import Budget, tune

SHAPES = ("matmul:64x256x128", "matmul:192x96x256", "matmul:128x128x128")  # the last is searched
TRIALS, SEEDS, MARGIN = 64, 6, 1.02


def search(task: Task, timer: KernelTimer, seed: int, history: Sequence[Record] = ()) -> list[Record]:
    with tempfile.TemporaryDirectory() as folder:
        journal = Journal(Path(folder), tasks := {task.name: task})
        budget = Budget(TRIALS, {task.name: 1}, start_from_default=False, history=history)
        tune(tasks, built_in("bayesian", BayesianOptions(), 0), budget, timer, journal, seed)
    return [record for _, record in journal.entries]


def main(arguments: argparse.Namespace) -> None:
    *others, task = (main_task(STOCK + name) for name in models(arguments, SHAPES))
    rows = []
    with contextlib.closing(KernelTimer(DeviceSpec(str(task.target)))) as timer:
        for seed in range(arguments.draw or SEEDS):
            history = [record for other in others for record in search(other, timer, seed)]
            for start, given in (("cold", []), ("history", history)):
                records = search(task, timer, seed, given)
                for count in range(1, TRIALS + 1):
                    rows += [(start, seed, count, leader) for leader in fastest(records[:count], 1)]
    table = pd.DataFrame(rows, columns=["start", "seed", "trials", "record"])
    leaders = table.pop("record")
    fresh_ms = measure_afresh(task, leaders).median(axis=1)[[each.trace for each in leaders]]
    table["gflops"] = task.kernel.flops / fresh_ms.to_numpy() / 1e6
    table.to_csv(arguments.out / "history_leaders.csv", index=False)
    goal = table.query(f"start == 'cold' and trials == {TRIALS}").gflops.median() / MARGIN
    print(f"Measured afresh. The goal, {goal:.1f} GFLOPS, is within 2% of the cold searches' median after {TRIALS}.")
    needed = table.trials.where(table.gflops >= goal, np.inf).groupby([table.start, table.seed]).min()
    summary = table[table.trials.isin((4, 8, 16, 32, TRIALS))].pivot_table("gflops", "start", "trials", "median")
    summary = summary.add_prefix("gflops_at_").assign(trials_to_goal=needed.groupby("start").median())
    publish(arguments, "history", summary.reset_index())
