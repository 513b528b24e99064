"""Searches over algorithms, inside the model.

One program tries another algorithm for many layers at once, and its profile times each among its own neighbours.
So a whole network takes a few builds, however many layers it has.
"""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from workbench.common.host import core_count
from workbench.common.statistics import FASTER, time_ratio, verdict
from workbench.compiler.build import build
from workbench.compiler.plan import Plan
from workbench.compiler.records.record_files import Planning
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.profiling.timelines import Timeline, record_timelines
from workbench.runtime.example import Example

COLUMNS = ["choice", "algorithm", "against", "against_ms", "ms", "ratio", "low", "high", "kept"]
MIN_ROUNDS, SMALLEST_GAIN = 15, 0.01
MAX_BUILDS_AT_ONCE = 4  # each holds a copy of the weights


def search_algorithms(
    plan: Plan,
    program: Path,
    planning: Planning,
    example: Example,
    rounds: int,
    spec: DeviceSpec | None = None,
    progress: Callable[[str], None] = lambda text: None,
) -> pd.DataFrame:
    """A row for each algorithm that was tried against the plan's own. `program` is the plan, built.

    One is kept if its whole interval is faster, and is so again in a second process, beside the others that are kept.
    """

    def measured(variants: Sequence[Mapping[str, str]]) -> pd.DataFrame:
        with tempfile.TemporaryDirectory() as scratch:
            plans = (planning(plan.algorithms | dict(each)) for each in variants)
            folders = [program, *_built(plans, example, Path(scratch))]
            own, *others = record_timelines(folders, max(rounds, MIN_ROUNDS), plain=False, spec=spec)
        rows = []
        for variant, other in zip(variants, others, strict=True):
            for key, algorithm in variant.items():
                choice = plan.choices[key]
                before, after = layer_times(plan, key, [own, other])
                ratio, times = time_ratio(after, before), (np.median(before), np.median(after))
                is_faster = verdict(ratio, SMALLEST_GAIN) == FASTER
                named = key, algorithm, choice.taken
                rows.append((*named, *times, ratio.median, ratio.low, ratio.high, is_faster))
        return pd.DataFrame(rows, columns=COLUMNS)

    if not (variants := list(_variants(plan))):
        return pd.DataFrame(columns=COLUMNS)
    progress(f"Trying {sum(map(len, variants))} other algorithms, in {len(variants)} programs")
    table = measured(variants)
    faster = table[table.kept].assign(saved=lambda rows: rows.against_ms * (1 - rows.ratio))
    best = faster.sort_values("saved", ascending=False).drop_duplicates("choice")
    kept: set[tuple[str, str]] = set()
    if finalists := _apart(plan, list(zip(best.choice, best.algorithm, strict=True))):
        progress(f"Measuring the {len(finalists)} best afresh")
        again = measured([finalists])
        kept = set(zip(again.choice[again.kept], again.algorithm[again.kept], strict=True))
    table = table.assign(kept=[each in kept for each in zip(table.choice, table.algorithm, strict=True)])
    return table.sort_values(["choice", "ratio"], ignore_index=True)


def winners(table: pd.DataFrame) -> dict[str, str]:
    return {row.choice: row.algorithm for row in table.itertuples() if row.kept}


def layer_times(plan: Plan, key: str, timelines: Sequence[Timeline]) -> list[np.ndarray]:
    """By round, the time of a choice's layers, with those that share a kernel with them in any of the programs."""
    chosen = _chosen_layers(plan)
    calls = [[chosen.intersection(names) for _, names, _ in each.manifest.sites] for each in timelines]
    layers = _with_neighbours(plan.choices[key].layers, [names for each in calls for names in each])
    return [
        timeline.duration_ms[:, [bool(names & layers) for names in each]].sum(axis=1)
        for timeline, each in zip(timelines, calls, strict=True)
    ]


def _chosen_layers(plan: Plan) -> set[str]:
    return {layer for choice in plan.choices.values() for layer in choice.layers}


def _with_neighbours(layers: Set[str], kernels: Sequence[Set[str]]) -> set[str]:
    found: set[str] = set()
    while found != layers:
        found = set(layers)
        layers = found.union(*(names for names in kernels if names & found))
    return found


def _variants(plan: Plan) -> Iterator[dict[str, str]]:
    """Calls under a branch or a loop cannot be told apart in a profile, so such a program keeps its defaults."""
    others = [
        [(key, name) for name in choice.algorithms if name != choice.taken]
        for key, choice in plan.choices.items()
        if plan.in_order
    ]
    waiting = [each for rank in itertools.zip_longest(*others) for each in rank if each]
    while waiting:
        yield (variant := _apart(plan, waiting))
        waiting = [(key, name) for key, name in waiting if variant.get(key) != name]


def _apart(plan: Plan, changes: Sequence[tuple[str, str]]) -> dict[str, str]:
    """The first changes that share no kernel, so that each can be timed on its own."""
    chosen = _chosen_layers(plan)
    kernels = [*(chosen.intersection(site.layers) for site in plan.sites), *(c.layers for c in plan.choices.values())]
    variant, used = {}, set[str]()
    for key, algorithm in changes:
        if not used & plan.choices[key].layers:
            variant[key] = algorithm
            used |= _with_neighbours(plan.choices[key].layers, kernels)
    return variant


def _built(plans: Iterator[Plan], example: Example, scratch: Path) -> list[Path]:
    """LLVM works on several at once."""
    folders: list[Path] = []
    with ThreadPoolExecutor(workers := min(core_count(), MAX_BUILDS_AT_ONCE)) as pool:
        while batch := list(itertools.islice(plans, workers)):
            places = [scratch / str(len(folders) + number) for number in range(len(batch))]
            folders += pool.map(lambda plan, place: build(plan, example=example).export(place), batch, places)
    return folders
