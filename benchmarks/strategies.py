"""Bayesian against evolutionary and random search, judged on leaders that are measured afresh and in turns."""

import argparse
import contextlib
import dataclasses
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import mannwhitneyu

from benchmarks.common import models, publish
from workbench.common.host import core_count
from workbench.compiler.planning import make_plan, make_stock_plan
from workbench.compiler.records.database import Record, fastest
from workbench.compiler.spaces.tasks import Task, extract_tasks
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.models.catalog import load_model
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.search.options import BayesianOptions
from workbench.lab.search.strategies import Search, built_in
from workbench.lab.trials.timer import KernelTimer, race_kernels
from workbench.lab.tuning.journal import Journal
from workbench.lab.tuning.tuner import Budget, tune

OPERATORS = ("dense:128x512x1024", "conv2d:512x28x28x128x1", "conv2d:256x28x28x256x3x2", "depthwise:192x28x28x3")
STOCK = "stock/"
STOCK_OPERATOR = f"{STOCK}matmul:128x128x128"
BASELINE_TRIALS, THIRD, TRIALS, STEP = 192, 64, 96, 8
BASELINE_SEEDS, SEEDS = 5, 10  # evolutionary search takes five times as long
RACES, ROUNDS, MARGIN = 3, 50, 1.02
# TVM's default, and the workbench's, which learns from smaller batches. The better of the two sets the goal.
POPULATIONS = {"evolutionary_512": 512, "evolutionary_64": 64}


def main_task(operator: str) -> Task:
    network, target = load_model(operator.removeprefix(STOCK)).network, resolve_target(threads=1)
    plan = make_stock_plan(network, target) if operator.startswith(STOCK) else make_plan(network, target)
    return max(extract_tasks(plan).values(), key=lambda task: task.kernel.flops)


def contestants() -> dict[str, tuple[Search, int]]:
    options, cores = BayesianOptions(), core_count()
    baselines = {
        name: (dataclasses.replace(built_in("evolutionary", options, population), threads=cores), BASELINE_TRIALS)
        for name, population in POPULATIONS.items()
    }
    return baselines | {name: (built_in(name, options, 0), TRIALS) for name in ("bayesian", "random")}


def search(task: Task, folder: Path) -> list[dict[str, object]]:
    """Each search's leader at each checkpoint. The strategies take turns, seed by seed."""
    tasks, rows = {task.name: task}, list[dict[str, object]]()
    journals = {name: Journal(folder / name, tasks) for name in contestants()}
    with contextlib.closing(KernelTimer(DeviceSpec(str(task.target)))) as timer:
        for seed in range(SEEDS):
            for name, (strategy, trials) in contestants().items():
                if name in POPULATIONS and seed >= BASELINE_SEEDS:
                    continue
                budget = Budget(trials, {task.name: 1}, start_from_default=False)
                tune(tasks, strategy, budget, timer, journals[name], 0, seed)
                done, records = zip(*journals[name].of(strategy.name, seed), strict=True)
                for count in (THIRD, trials) if name in POPULATIONS else range(STEP, trials + 1, STEP):
                    point = {"strategy": name, "seed": seed, "trials": count, "seconds": done[count - 1].elapsed_s}
                    rows += [point | {"record": leader} for leader in fastest(records[:count], 1)]
    return rows


def measure_afresh(task: Task, records: Iterable[Record]) -> pd.DataFrame:
    """Milliseconds: a row for each trace, and a column for each process, since where code and data land matters."""
    modules = {record.trace: record.schedule(task).mod for record in records}
    candidates = {str(number): (task.workload, module) for number, module in enumerate(modules.values())}
    columns = []
    for _ in range(RACES):
        times = np.array(
            [row.samples_ms for row in race_kernels(DeviceSpec(str(task.target)), candidates, ROUNDS).values()]
        )
        # Each round is divided by its own median, which cancels the drift between rounds.
        columns.append((np.median(times / np.median(times, axis=0), axis=1), np.median(times)))
    shares, scales = zip(*columns, strict=True)
    return pd.DataFrame(np.transpose(shares) * np.median(scales), index=list(modules))


def compare(operator: str, folder: Path) -> pd.DataFrame:
    task = main_task(operator)
    table = pd.DataFrame(search(task, folder))
    records = table.pop("record")
    races = measure_afresh(task, records).loc[[record.trace for record in records]].to_numpy()
    fresh_ms = np.median(races, axis=1)
    return table.assign(
        operator=operator,
        programs=task.space_size,
        fresh_ms=fresh_ms,
        gflops=task.kernel.flops / fresh_ms / 1e6,
        spread=np.ptp(races, axis=1) / fresh_ms,
    )


def summarise(leaders: pd.DataFrame) -> dict[str, object]:
    def at(strategy: str, trials: int) -> pd.DataFrame:
        return leaders[(leaders.strategy == strategy) & (leaders.trials == trials)]

    row = {name: leaders[name].iloc[0] for name in ("operator", "programs")}
    row |= {name: at(name, BASELINE_TRIALS).gflops.median() for name in POPULATIONS}
    goal = max(row[name] for name in POPULATIONS) / MARGIN
    for name in ("bayesian", "random"):
        searches = leaders[leaders.strategy == name].groupby("seed")
        needs = [min(each.trials[each.gflops >= goal], default=np.inf) for _, each in searches]
        row |= {name: at(name, THIRD).gflops.median(), f"{name}_needs": np.median(needs)}
    chance = mannwhitneyu(at("bayesian", THIRD).gflops, at("random", THIRD).gflops, alternative="greater").pvalue
    return row | {"p_beats_random": chance, "spread": leaders.spread.median()}


def main(arguments: argparse.Namespace) -> None:
    print(f"Median GFLOPS: evolutionary after {BASELINE_TRIALS} trials, the others after {THIRD}.")
    print("`needs` is the median trials to come within 2% of the better evolutionary search.")
    searches, tables = arguments.out / "searches", []
    if not arguments.resume:
        shutil.rmtree(searches, ignore_errors=True)
    for operator in models(arguments, (*OPERATORS, STOCK_OPERATOR)):
        tables.append(compare(operator, searches / operator.replace(":", "_")))
        pd.concat(tables).to_csv(arguments.out / "strategy_leaders.csv", index=False)
        publish(arguments, "strategies", pd.DataFrame(map(summarise, tables)))
