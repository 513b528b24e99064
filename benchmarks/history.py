"""How much the trials of two other shapes speed up a search of TVM's stock space."""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import models, publish
from benchmarks.searching import STOCK, main_task, measure_afresh, timer_for
from workbench.compiler.records.database import Record, fastest
from workbench.compiler.spaces.tasks import Task
from workbench.lab.search.resolving import resolve_strategy
from workbench.lab.trials.timer import KernelTimer
from workbench.lab.tuning.journal import Journal
from workbench.lab.tuning.loop import SearchSettings, run_searches

SHAPES = ("matmul:64x256x128", "matmul:192x96x256", "matmul:128x128x128")  # the last is searched
TINY_SHAPES = ("matmul:4x8x8", "matmul:8x8x8")
TRIALS, SEEDS, MARGIN = 64, 6, 1.02


def search(task: Task, timer: KernelTimer, trials: int, seed: int, history: Sequence[Record] = ()) -> list[Record]:
    settings = SearchSettings([resolve_strategy("bayesian")], trials, seed, start_from_default=False, history=history)
    with tempfile.TemporaryDirectory() as folder:
        journal = Journal(Path(folder), {task.name: task})
        run_searches(journal, settings, timer)
    return [record for _, record in journal.entries]


def main(arguments: argparse.Namespace) -> None:
    shapes, trials, seeds, size = (TINY_SHAPES, 2, 1, (1, 3)) if arguments.tiny else (SHAPES, TRIALS, SEEDS, (3, 50))
    *others, task = (main_task(STOCK + name) for name in models(arguments, shapes))
    rows = []
    with timer_for(task) as timer:
        for seed in range(arguments.draw or seeds):
            history = [record for other in others for record in search(other, timer, trials, seed)]
            for start, given in (("cold", []), ("history", history)):
                records = search(task, timer, trials, seed, given)
                for count in range(1, trials + 1):
                    rows += [(start, seed, count, leader) for leader in fastest(records[:count], 1)]
    table = pd.DataFrame(rows, columns=["start", "seed", "trials", "record"])
    leaders = table.pop("record")
    fresh_ms = measure_afresh(task, leaders, *size).median(axis=1)[[each.trace for each in leaders]]
    table["gflops"] = task.kernel.flops / fresh_ms.to_numpy() / 1e6
    table.to_csv(arguments.out / "history_leaders.csv", index=False)
    goal = table.query(f"start == 'cold' and trials == {trials}").gflops.median() / MARGIN
    print(f"The goal, {goal:.1f} GFLOPS, is within 2% of the cold searches' median after {trials}.")
    needed = table.trials.where(table.gflops >= goal, np.inf).groupby([table.start, table.seed]).min()
    summary = table[table.trials.isin((4, 8, 16, 32, trials))].pivot_table("gflops", "start", "trials", "median")
    summary = summary.add_prefix("gflops_at_").assign(trials_to_goal=needed.groupby("start").median())
    publish(arguments, "history", summary.reset_index())
