"""Runs a strategy on any objective, to an exact budget, and makes the table of its trials."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import pandas as pd
from threadpoolctl import ThreadpoolController

from workbench.common.errors import InputError
from workbench.compiler.spaces.knobs import LATENCY, Point, Space, column, features, measurements
from workbench.lab.search.priors import Prior, SharedKnob, from_history, power_of_two_priors
from workbench.lab.search.search_space import MAX_REJECTED, SearchSpace
from workbench.lab.search.strategy import Strategy

BATCH = 4  # as for a kernel
Measure = Callable[[Point], float | None]
Trial = tuple[Point, float | None, float]  # with its milliseconds, and the seconds spent choosing it


def search(
    measure: Measure, space: Space, strategy: Strategy, trials: int, seed: int, history: Sequence[pd.DataFrame]
) -> Iterator[Trial]:
    """Yield each trial. The search ends early only when the space or the strategy runs out of points."""
    # On matrices this small, BLAS threads only spin, and they would go on spinning while a trial is timed.
    pools, idle_since = ThreadpoolController(), time.perf_counter()
    with pools.limit(limits=1):
        strategy.begin_search(_search_space(space, history), trials, seed)
    valid = None if space.listed is None else set(map(tuple, space.listed.tolist()))
    seen, left, rejected = set[Point](), min(trials, space.size), 0
    while left and rejected < MAX_REJECTED:
        with pools.limit(limits=1):
            points = strategy.checked_proposals(min(BATCH, left))
        if not points:
            return
        for point in points:
            if point in seen or (valid is not None and point not in valid):
                strategy.mark_invalid(point)
                rejected += 1
                continue
            seen.add(point)
            search_s, left, rejected = time.perf_counter() - idle_since, left - 1, 0
            strategy.measured[point] = latency_ms = measure(point)
            yield point, latency_ms, search_s
            idle_since = time.perf_counter()


def _search_space(space: Space, history: Sequence[pd.DataFrame]) -> SearchSpace:
    def priors() -> list[Prior]:
        keys = space.keys
        shared = {name: SharedKnob(keys[name], itemgetter((..., place))) for place, name in enumerate(keys)}
        return [*power_of_two_priors(list(keys.values())), *from_history(history, shared)]

    knobs = list(space.options.values())
    return SearchSpace(knobs, lambda: list(map(features, space.keys.values())), priors, space.listed)


def trial_table(space: Space, found: Sequence[Trial]) -> pd.DataFrame:
    rows = [space.configuration(point) for point, _, _ in found]
    table = pd.DataFrame({name: column([row[name] for row in rows]) for name in space.options})
    table.insert(0, "trial", range(1, len(found) + 1))
    latency = pd.Series([latency_ms for _, latency_ms, _ in found], dtype=float)
    return table.assign(
        latency_ms=latency,
        status=latency.notna().map({True: "ok", False: "failed"}),
        best_ms=latency.cummin().ffill(),
        search_s=[search_s for _, _, search_s in found],
    )


def history_tables(history: Any, space: Space) -> list[pd.DataFrame]:
    """Check a user's `history`, and return a table of knobs and latencies for each workload and target in it."""
    tables: list[pd.DataFrame] = []
    is_list = isinstance(history, Iterable) and not isinstance(history, pd.DataFrame | str)
    for number, table in enumerate(history if is_list else [history], start=1):
        if not isinstance(table, pd.DataFrame) or LATENCY not in table or not table.columns.is_unique:
            raise InputError(f"history: item {number} must be a DataFrame with a column for each knob, and {LATENCY}")
        if len(table) and not set(measurements(table)) & set(space.options):
            raise InputError(f"history: table {number} has none of the knobs {', '.join(map(str, space.options))}")
        tables += map(measurements, workloads(table))
    return tables


def workloads(table: pd.DataFrame) -> list[pd.DataFrame]:
    """Split a table from `read_log` by workload and target. Any other table is one workload."""
    if not {"workload", "target", "config", "format"} <= set(table):
        return [table]
    return [part for _, part in table.groupby(["workload", "target"], dropna=False, sort=False)]
