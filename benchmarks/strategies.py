"""Bayesian against evolutionary and random search. Each search's best schedules are measured again, in turns."""

import argparse
import contextlib
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import mannwhitneyu

from benchmarks.common import models, publish
from workbench.common.host import core_count
from workbench.compiler.backends.stock import StockSpaceBackend
from workbench.compiler.records.database import Record, fastest
from workbench.compiler.spaces.tasks import Task, extract_tasks
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.compiling import Settings, plan_of
from workbench.frontend.models.catalog import load_model
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.search.options import SearchOptions
from workbench.lab.search.resolving import resolve_strategy
from workbench.lab.trials.timer import KernelTimer, race_kernels
from workbench.lab.tuning.journal import Journal
from workbench.lab.tuning.loop import SearchSettings, run_searches

STOCK = "stock/"
MARGIN = 1.02


@dataclass(frozen=True)
class Size:
    operators: tuple[str, ...] = (
        "dense:128x512x1024",
        "conv2d:512x28x28x128x1",
        "conv2d:256x28x28x256x3x2",
        "depthwise:192x28x28x3",
        f"{STOCK}matmul:128x128x128",
    )
    # TVM's default, and the workbench's, which learns from smaller batches. The better of the two sets the goal.
    populations: tuple[int, ...] = (512, 64)
    baseline_trials: int = 192
    baseline_seeds: int = 5  # evolutionary search takes five times as long
    trials: int = 96
    seeds: int = 10
    step: int = 8  # trials between checkpoints
    races: int = 3
    rounds: int = 50

    @property
    def third(self) -> int:
        return self.baseline_trials // 3

    @property
    def baselines(self) -> dict[str, int]:
        return {f"evolutionary_{population}": population for population in self.populations}


TINY = Size(("dense:8x16x16",), (8,), baseline_trials=3, baseline_seeds=1, trials=2, seeds=1, step=1, races=1, rounds=3)


def main_task(operator: str) -> Task:
    settings = Settings(resolve_target(threads=1), backend=StockSpaceBackend() if operator.startswith(STOCK) else None)
    plan = plan_of(load_model(operator.removeprefix(STOCK)), settings)
    return max(extract_tasks(plan).values(), key=lambda task: task.kernel.flops)


def timer_for(task: Task) -> contextlib.closing[KernelTimer]:
    return contextlib.closing(KernelTimer(DeviceSpec(str(task.target))))


def search(task: Task, folder: Path, size: Size) -> list[dict[str, object]]:
    """Return each search's best record at each checkpoint. The strategies take turns, seed by seed."""
    strategies = [
        replace(resolve_strategy("evolutionary", SearchOptions(population=population), name), threads=core_count())
        for name, population in size.baselines.items()
    ]
    strategies += [resolve_strategy("bayesian"), resolve_strategy("random")]
    rows: list[dict[str, object]] = []
    with timer_for(task) as timer:
        for seed in range(size.seeds):
            for strategy in strategies:
                is_baseline = strategy.name in size.baselines
                if is_baseline and seed >= size.baseline_seeds:
                    continue
                trials = size.baseline_trials if is_baseline else size.trials
                journal = Journal(folder / f"{strategy.name}-{seed}", {task.name: task})
                run_searches(journal, SearchSettings([strategy], trials, seed, start_from_default=False), timer)
                done, records = zip(*journal.entries, strict=True)
                for count in (size.third, trials) if is_baseline else range(size.step, trials + 1, size.step):
                    point = {"strategy": strategy.name, "seed": seed, "trials": count}
                    point["seconds"] = done[count - 1].elapsed_s
                    rows += [point | {"record": leader} for leader in fastest(records[:count], 1)]
    return rows


def measure_afresh(task: Task, records: Iterable[Record], size: Size) -> pd.DataFrame:
    """Return milliseconds, with a row for each trace and a column for each process, since memory layout matters."""
    modules = {record.trace: record.schedule(task).mod for record in records}
    candidates = {str(number): (task.workload, module) for number, module in enumerate(modules.values())}
    columns = []
    for _ in range(size.races):
        rows = race_kernels(DeviceSpec(str(task.target)), candidates, size.rounds)
        times = np.array([row.samples_ms for row in rows.values()])
        # Each round is divided by its own median, which cancels the drift between rounds.
        columns.append((np.median(times / np.median(times, axis=0), axis=1), np.median(times)))
    shares, scales = zip(*columns, strict=True)
    return pd.DataFrame(np.transpose(shares) * np.median(scales), index=list(modules))


def compare(operator: str, folder: Path, size: Size) -> pd.DataFrame:
    task = main_task(operator)
    table = pd.DataFrame(search(task, folder, size))
    records = table.pop("record")
    races = measure_afresh(task, records, size).loc[[record.trace for record in records]].to_numpy()
    fresh_ms = np.median(races, axis=1)
    return table.assign(
        operator=operator,
        programs=task.space_size,
        fresh_ms=fresh_ms,
        gflops=task.kernel.flops / fresh_ms / 1e6,
        spread=np.ptp(races, axis=1) / fresh_ms,
    )


def summarise(leaders: pd.DataFrame, size: Size) -> dict[str, object]:
    def at(strategy: str, trials: int) -> pd.DataFrame:
        return leaders[(leaders.strategy == strategy) & (leaders.trials == trials)]

    row: dict[str, Any] = {name: leaders[name].iloc[0] for name in ("operator", "programs")}
    row |= {name: at(name, size.baseline_trials).gflops.median() for name in size.baselines}
    goal = max(row[name] for name in size.baselines) / MARGIN
    for name in ("bayesian", "random"):
        searches = leaders[leaders.strategy == name].groupby("seed")
        needs = [min(each.trials[each.gflops >= goal], default=np.inf) for _, each in searches]
        row |= {name: at(name, size.third).gflops.median(), f"{name}_needs": np.median(needs)}
    chance = mannwhitneyu(
        at("bayesian", size.third).gflops, at("random", size.third).gflops, alternative="greater"
    ).pvalue
    return row | {"p_beats_random": chance, "spread": leaders.spread.median()}


def main(arguments: argparse.Namespace) -> None:
    size = TINY if arguments.tiny else Size()
    print(f"Median GFLOPS: evolutionary after {size.baseline_trials} trials, the others after {size.third}.")
    print("`needs` is the median trials to come within 2% of the better evolutionary search.")
    searches, tables = arguments.out / "searches", []
    if not arguments.resume:
        shutil.rmtree(searches, ignore_errors=True)
    for operator in models(arguments, size.operators):
        tables.append(compare(operator, searches / operator.replace(":", "_"), size))
        pd.concat(tables).to_csv(arguments.out / "strategy_leaders.csv", index=False)
        publish(arguments, "strategies", pd.DataFrame(summarise(each, size) for each in tables))
