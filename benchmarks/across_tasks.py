"""What `bayesian` gains on a whole network, from cold, by learning from all its kernels together."""

import argparse
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import models, publish
from benchmarks.searching import STOCK, measure_afresh, plan_for, timer_for
from workbench.compiler.records.database import fastest
from workbench.compiler.spaces.tasks import extract_tasks
from workbench.lab.search.resolving import resolve_strategy
from workbench.lab.tuning.journal import Journal, by_task
from workbench.lab.tuning.loop import SearchSettings, run_searches
from workbench.lab.tuning.shares import Claim

NETWORKS, TRIALS_A_TASK, SEEDS, ROUNDS = ("resnet18", "mobilenetv1"), 6, 4, 9


def times(network: str, trials_a_task: int, seeds: int) -> pd.DataFrame:
    """Return the milliseconds of the network's products and convolutions, by seed and strategy."""
    plan = plan_for(STOCK + network)
    calls = Counter(site.kernel for site in plan.sites)
    tasks = {name: task for name, task in extract_tasks(plan).items() if task.kernel.flops}
    together = resolve_strategy("bayesian", name="together")
    strategies = [together, replace(together, name="apart", learns_across_tasks=False)]
    settings = SearchSettings(strategies, trials_a_task * len(tasks), repeats=seeds, start_from_default=False)
    with tempfile.TemporaryDirectory() as folder, timer_for(next(iter(tasks.values()))) as timer:
        journal = Journal(Path(folder), tasks)
        run_searches(journal, replace(settings, shares="equal"), timer, dict.fromkeys(tasks, Claim()))
    total = pd.Series(0.0, pd.MultiIndex.from_tuples(settings.searches))
    for name, task in tasks.items():
        leaders = [fastest(by_task(journal.of(*each))[name], 1)[0] for each in settings.searches]
        fresh_ms = measure_afresh(task, leaders, 1, ROUNDS)[0]
        total += calls[name] * fresh_ms[[each.trace for each in leaders]].to_numpy()
    return total.unstack(0)


def main(arguments: argparse.Namespace) -> None:
    rows = []
    for network in models(arguments, ["matmul:4x8x8"] if arguments.tiny else NETWORKS):
        table = times(network, *((1, 1) if arguments.tiny else (TRIALS_A_TASK, arguments.draw or SEEDS)))
        ratios = table.together / table.apart
        summary = {"ratio": np.exp(np.log(ratios).mean()), "lowest": ratios.min(), "highest": ratios.max()}
        rows.append({"network": network, **table.median().add_suffix("_ms"), **summary})
    publish(arguments, "across_tasks", pd.DataFrame(rows))
