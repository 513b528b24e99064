"""Searches for the fastest algorithm for each layer, inside the model.

Each program tries another algorithm for many layers at once, and its profile times each of them in its place. A whole
network therefore takes only a few builds.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from workbench.common.statistics import FASTER, time_ratio, verdict
from workbench.compiler.plan import Plan
from workbench.lab.profiling.timelines import Timeline

if TYPE_CHECKING:  # it imports PyTorch
    from workbench.lab.tuning.builder import Builder

COLUMNS = ["choice", "algorithm", "against", "against_ms", "ms", "ratio", "low", "high", "kept"]
MIN_ROUNDS, SMALLEST_GAIN = 15, 0.01


def search_algorithms(builder: "Builder", plan: Plan, baseline: Path, on_stage: Callable[[str], None]) -> pd.DataFrame:
    """Time other algorithms against those of `plan`, whose program is in `baseline`. Returns a row for each.

    An algorithm is kept if its whole interval is faster, and is so again in a second process beside the other winners.
    """

    def measured(variants: Sequence[Mapping[str, str]]) -> pd.DataFrame:
        candidates = ((builder.plan({**plan.algorithms, **each}), ()) for each in variants)
        own, *others = builder.profile(baseline, candidates, MIN_ROUNDS)
        rows = []
        for variant, other in zip(variants, others, strict=True):
            for key, algorithm in variant.items():
                before, after = layer_times(plan, key, [own, other])
                ratio, times = time_ratio(after, before), (np.median(before), np.median(after))
                is_faster = verdict(ratio, SMALLEST_GAIN) == FASTER
                rows.append(
                    (key, algorithm, plan.choices[key].taken, *times, ratio.median, ratio.low, ratio.high, is_faster)
                )
        return pd.DataFrame(rows, columns=COLUMNS)

    if not (variants := list(_variants(plan))):
        return pd.DataFrame(columns=COLUMNS)
    on_stage(f"Trying {sum(map(len, variants))} other algorithms, in {len(variants)} programs")
    table = measured(variants)
    faster = table[table.kept].assign(saved=lambda rows: rows.against_ms * (1 - rows.ratio))
    best = faster.sort_values("saved", ascending=False).drop_duplicates("choice")
    kept: dict[str, str] = {}
    if finalists := _independent(plan, list(zip(best.choice, best.algorithm, strict=True))):
        on_stage(f"Measuring the {len(finalists)} best algorithms again")
        kept = kept_algorithms(measured([finalists]))
    table["kept"] = [kept.get(row.choice) == row.algorithm for row in table.itertuples()]
    return table.sort_values(["choice", "ratio"], ignore_index=True)


def kept_algorithms(table: pd.DataFrame) -> dict[str, str]:
    return {row.choice: row.algorithm for row in table.itertuples() if row.kept}


def layer_times(plan: Plan, key: str, timelines: Sequence[Timeline]) -> list[np.ndarray]:
    """Return each program's time by round for a choice's layers, and any that share a kernel with them."""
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
    """Yield sets of changes that together try every other algorithm once."""
    choices = plan.choices if plan.in_order else {}  # a profile cannot tell calls under a branch or a loop apart
    others = [[(key, name) for name in each.algorithms if name != each.taken] for key, each in choices.items()]
    waiting = [each for rank in itertools.zip_longest(*others) for each in rank if each]
    while waiting:
        variant = _independent(plan, waiting)
        yield variant
        waiting = [(key, name) for key, name in waiting if variant.get(key) != name]


def _independent(plan: Plan, changes: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Pick, in order, the changes that share no kernel with an earlier one, so that each can be timed separately."""
    chosen = _chosen_layers(plan)
    kernels = [*(chosen.intersection(site.layers) for site in plan.sites), *(c.layers for c in plan.choices.values())]
    variant, used = {}, set[str]()
    for key, algorithm in changes:
        if not used & plan.choices[key].layers:
            variant[key] = algorithm
            used |= _with_neighbours(plan.choices[key].layers, kernels)
    return variant
