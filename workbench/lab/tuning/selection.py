"""Selects schedules and algorithms. Each replaces its default only by beating it in two separate processes.

One program tries another algorithm for many layers at once, and its profile times each of them in its place. A whole
network therefore takes only a few builds.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set

import numpy as np
import pandas as pd

from workbench.common.statistics import FASTER, Samples, time_ratio, verdict
from workbench.compiler.plan import Plan
from workbench.compiler.records.database import Record, fastest
from workbench.lab.profiling.timelines import Timeline
from workbench.lab.tuning.journal import RecordsByTask

FINALISTS, MIN_SELECTION_ROUNDS, MIN_ALGORITHM_ROUNDS = 3, 9, 15
TRIALS_A_LEADER, MAX_LEADERS = 16, 8
COLUMNS = ["choice", "algorithm", "against", "against_ms", "ms", "ratio", "low", "high", "kept"]
SMALLEST_GAIN = 0.01  # that an algorithm must bring
Variants = Sequence[Mapping[str, str]]  # each has the algorithms that it changes, by their choices' keys
# Times the finalists in a new process. For each task it returns any default's samples, and then each finalist's.
TimeFinalists = Callable[[RecordsByTask], Mapping[str, Sequence[Samples]]]


def confirmed_winners(records: RecordsByTask, time_finalists: TimeFinalists) -> dict[str, Record]:
    """Time the best records twice, since a best time is partly luck and a process's memory layout can favour one."""
    finalists = {name: best for name, found in records.items() if (best := fastest(found, FINALISTS))}
    for _ in range(2):
        times = time_finalists(finalists) if finalists else {}
        finalists = {name: winner for name, found in finalists.items() if (winner := _winner(found, *times[name]))}
    return {name: record for name, (record,) in finalists.items()}


def retimed_leaders(searches: Sequence[RecordsByTask], race: TimeFinalists) -> list[dict[str, Record]]:
    """Time each search's best schedules again, and choose the fastest. None has to beat a default.

    The more trials a task had, the more of its best time is luck, so the more of them are timed again.
    """
    finalists = [
        {name: fastest(found, min(1 + len(found) // TRIALS_A_LEADER, MAX_LEADERS)) for name, found in search.items()}
        for search in searches
    ]
    entered: dict[str, dict[Record, None]] = {}
    for name, best in (each for search in finalists for each in search.items() if len(each[1]) > 1):
        entered.setdefault(name, {}).update(dict.fromkeys(best))
    shares = {}
    for name, times in race({name: list(best) for name, best in entered.items()}).items():
        timed = {record: samples for record, samples in zip(entered[name], times, strict=True) if len(samples)}
        for record, samples in timed.items():  # each round is divided by its own median, which cancels drift
            shares[record] = np.median(samples / np.median(list(timed.values()), axis=0))
    return [
        {name: min(best, key=lambda record: shares.get(record, np.inf)) for name, best in search.items() if best}
        for search in finalists
    ]


def _winner(finalists: Sequence[Record], default: Samples, *rivals: Samples) -> list[Record]:
    ratios = {
        each: time_ratio(times, default)
        for each, times in zip(finalists, rivals, strict=False)
        if len(times) == len(default) > 0
    }
    faster = [each for each, ratio in ratios.items() if verdict(ratio, smallest=0) == FASTER]
    return sorted(faster, key=lambda each: ratios[each].median)[:1]


def search_algorithms(
    plan: Plan, profile: Callable[[Variants], list[Timeline]], on_stage: Callable[[str], None]
) -> pd.DataFrame:
    """Time other algorithms, and return a row for each. `profile` times the plan's program, and then each variant's.

    An algorithm is kept if its whole interval is faster, and is so again in a second process beside the other winners.
    """

    def measured(variants: Variants) -> pd.DataFrame:
        own, *others = profile(variants)
        rows = []
        for variant, other in zip(variants, others, strict=True):
            for key, algorithm in variant.items():
                before, after = layer_times(plan, key, [own, other])
                ratio = time_ratio(after, before)
                times = np.median(before), np.median(after), ratio.median, ratio.low, ratio.high
                rows.append((key, algorithm, plan.choices[key].taken, *times, verdict(ratio, SMALLEST_GAIN) == FASTER))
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
