"""Bayesian against evolutionary and random search, judged on leaders that are measured afresh and in turns."""

import argparse
import contextlib
import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import models, publish
from workbench.compiler.plan import make_plan, make_stock_plan
from workbench.devices.kernels import KernelTimer, race_kernels
from workbench.devices.places import Place
from workbench.host import usable_cpus
from workbench.models.catalog import load_model
from workbench.parameters import BayesianOptions
from workbench.search.journal import Journal
from workbench.search.records import fastest
from workbench.search.strategies import built_in
from workbench.search.tasks import Task, extract_tasks
from workbench.search.tuner import Budget, tune
from workbench.targets import resolve_target

OPERATORS = ("dense:128x768x768", "conv2d:256x14x14x1024x1", "conv2d:128x56x56x128x3x2", "depthwise:144x56x56x3")
STOCK_OPERATOR = "matmul:128x128x128"
BUDGETS = {"evolutionary": 192, "bayesian": 96, "random": 64}
CHECKPOINTS = (16, 24, 32, 48, 64, 96)
TVM_POPULATION, ROUNDS, SEEDS, STOCK_SEEDS = 512, 150, 5, 3


def main_task(operator: str, space: str = "workbench") -> Task:
    network, target = load_model(operator).network, resolve_target(threads=1)
    plan = make_stock_plan(network, target) if space == "stock" else make_plan(network, target)
    return max(extract_tasks(plan).values(), key=lambda task: task.kernel.flops)


def compare(operator: str, space: str, seeds: int) -> pd.DataFrame:
    task = main_task(operator, space)
    tasks, leaders = {task.name: task}, {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(KernelTimer(Place(str(task.target)))) as timer:
        journal = Journal(Path(scratch), tasks)
        for seed in range(seeds):
            for name, trials in BUDGETS.items():
                strategy = dataclasses.replace(
                    built_in(name, BayesianOptions(), TVM_POPULATION), threads=len(usable_cpus())
                )
                tune(tasks, strategy, Budget(trials, {task.name: 1}, start_from_default=False), timer, journal, 0, seed)
                records = [record for _, record in journal.of(name, seed)]
                for count in [trials] if name == "evolutionary" else [each for each in CHECKPOINTS if each <= trials]:
                    (leaders[name, seed, count],) = fastest(records[:count], 1)
    distinct = list({record.trace: record for record in leaders.values()}.values())
    entrants = {str(number): (task.workload, record.schedule(task).mod) for number, record in enumerate(distinct)}
    times = np.array([row.samples_ms for row in race_kernels(Place(str(task.target)), entrants, ROUNDS).values()])
    # Each round is divided by its own median, which cancels the drift between rounds.
    steady = np.median(times / np.median(times, axis=0), axis=1) * np.median(times)
    fresh = {record.trace: time for record, time in zip(distinct, steady, strict=True)}
    rows = [(*key, fresh[record.trace]) for key, record in leaders.items()]
    table = pd.DataFrame(rows, columns=["strategy", "seed", "trials", "fresh_ms"])
    return table.assign(
        operator=operator, space=space, programs=task.space_size, gflops=task.kernel.flops / table.fresh_ms / 1e6
    )


def summarise(leaders: pd.DataFrame) -> dict[str, object]:
    gflops = leaders.groupby(["strategy", "trials"]).gflops.median()
    goal = 1.02 * leaders[leaders.strategy == "evolutionary"].fresh_ms.median()
    row = {name: leaders[name].iloc[0] for name in ("operator", "space", "programs")}
    row |= {
        f"{name}_{count}": gflops[name, count]
        for name, count in [("evolutionary", 192), ("bayesian", 64), ("random", 64), ("bayesian", 96)]
    }
    for name in ("bayesian", "random"):
        searches = leaders[leaders.strategy == name].groupby("seed")
        row[f"{name}_needs"] = np.median(
            [min(search.trials[search.fresh_ms <= goal], default=np.inf) for _, search in searches]
        )
    return row


def main(arguments: argparse.Namespace) -> None:
    print("Median GFLOPS after so many trials, and the median trials to come within 2% of evolutionary_192.")
    operators = models(arguments, (*OPERATORS, STOCK_OPERATOR))
    cases = [
        (name, "stock", STOCK_SEEDS) if name == STOCK_OPERATOR else (name, "workbench", SEEDS) for name in operators
    ]
    tables = []
    for case in cases:
        tables.append(compare(*case))
        pd.concat(tables).to_csv(arguments.out / "strategy_leaders.csv", index=False)
        publish(arguments, "strategies", pd.DataFrame(map(summarise, tables)))
