"""`workbench.minimize`: runs a strategy to an exact budget, on any objective or on recorded times."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from threadpoolctl import ThreadpoolController

from workbench.common.errors import InputError
from workbench.common.statistics import ERROR_RATE
from workbench.common.validation import validated
from workbench.compiler.spaces.knobs import LATENCY, Point, Space, column, configurations, features, measurements
from workbench.lab.search.resolving import SearchArguments
from workbench.lab.search.search_space import MAX_REJECTED, SearchSpace
from workbench.lab.search.strategy import Strategy
from workbench.lab.search.surrogate import Prior, SharedKnob, from_history, power_of_two_priors

BATCH = 4  # points in a round, as for a kernel
Measure = Callable[[Point], float | None]


def minimize(
    objective: Callable[[dict[str, Any]], Any],
    space: pd.DataFrame | Mapping[str, Iterable[Any]],
    trials: int = 100,
    strategy: Any = "bayesian",
    seed: int = 0,
    history: Sequence[pd.DataFrame] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Search for the configuration that takes least time.

    Example:
        trials = workbench.minimize(lambda knobs: time_ms(**knobs), {"block": [16, 32, 64], "unroll": range(1, 9)})

    Args:
        objective: Takes one configuration as a dict, and returns milliseconds, or None for a failure.
        space: A table of the valid configurations, or each knob's values.
        trials: How often to call `objective`, never twice with one configuration. A small space ends sooner.
        strategy: `bayesian`, `evolutionary`, `random`, or a `workbench.Strategy`.
        history: Tables of the knobs and `latency_ms`, from other devices or shapes, for `bayesian` to learn from.
        options: The options of the built-in strategies, such as `kappa`; see docs/search.md.

    Returns:
        A row for each trial: `trial`, the knobs, `latency_ms`, `status`, `best_ms` so far, and `search_s`.
        An exception from `objective`, or Ctrl-C, ends the search, and has that table as its attribute `trials`.
    """
    given = validated(SearchArguments, {"trials": trials, "seed": seed} | options)
    if not callable(objective):
        raise InputError("objective: must be a function of one configuration")
    knobs = Space.of(space)
    tables = history_tables(() if history is None else history, knobs)

    def measure(point: Point) -> float | None:
        returned = objective(knobs.configuration(point))
        if returned is None or returned is pd.NA:
            return None
        value = returned.item() if getattr(returned, "shape", None) in ((), (1,)) else returned
        if isinstance(value, bool) or not isinstance(value, Real):
            raise InputError(
                f"objective: must return milliseconds or None, but gave {returned!r} for {knobs.configuration(point)}"
            )
        return float(value) if math.isfinite(value) else None

    return _search(measure, knobs, given.resolve(strategy, bool(tables)).for_knobs(), given.trials, given.seed, tables)


def _search(
    measure: Measure, space: Space, strategy: Strategy, trials: int, seed: int, history: Sequence[pd.DataFrame]
) -> pd.DataFrame:
    """Return the table of trials. The search ends early only when the space or the strategy runs out of points."""
    # On matrices this small, BLAS threads only spin, and they would go on spinning while a trial is timed.
    pools, idle_since = ThreadpoolController(), time.perf_counter()
    valid = None if space.listed is None else set(map(tuple, space.listed.tolist()))
    found: dict[Point, tuple[float | None, float]] = {}  # each one's milliseconds, and the seconds spent choosing it
    budget, rejected = min(trials, space.size), 0
    try:
        with pools.limit(limits=1):
            strategy.begin_search(_search_space(space, history), trials, seed)
        while len(found) < budget and rejected < MAX_REJECTED:
            with pools.limit(limits=1):
                points = strategy.checked_proposals(min(BATCH, budget - len(found)))
            if not points:
                break
            for point in points:
                if point in found or (valid is not None and point not in valid):
                    strategy.mark_invalid(point)
                    rejected += 1
                    continue
                search_s, rejected = time.perf_counter() - idle_since, 0
                strategy.measured[point] = latency_ms = measure(point)
                found[point], idle_since = (latency_ms, search_s), time.perf_counter()
    except BaseException as error:
        error.trials = _trial_table(space, found)  # type: ignore[attr-defined]
        error.add_note(f"The {len(found)} trials before this are in the exception's attribute `trials`.")
        raise
    return _trial_table(space, found)


def _search_space(space: Space, history: Sequence[pd.DataFrame]) -> SearchSpace:
    def priors() -> list[Prior]:
        keys = space.keys
        shared = {name: SharedKnob(keys[name], itemgetter((..., place))) for place, name in enumerate(keys)}
        return [*power_of_two_priors(list(keys.values())), *from_history(history, shared)]

    knobs = list(space.options.values())
    return SearchSpace(knobs, lambda: list(map(features, space.keys.values())), priors, space.listed)


def _trial_table(space: Space, found: dict[Point, tuple[float | None, float]]) -> pd.DataFrame:
    rows = list(map(space.configuration, found))
    table = pd.DataFrame({name: column([row[name] for row in rows]) for name in space.options})
    table.insert(0, "trial", range(1, len(found) + 1))
    latency = pd.Series([latency_ms for latency_ms, _ in found.values()], dtype=float)
    return table.assign(
        latency_ms=latency,
        status=latency.notna().map({True: "ok", False: "failed"}),
        best_ms=latency.cummin().ffill(),
        search_s=[search_s for _, search_s in found.values()],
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


class Recording:
    """A table's times, which stand in for a device. A configuration that was measured twice takes its median."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table = configurations(measurements(table))
        if not table[LATENCY].notna().any():
            raise InputError("it holds no configuration with both knobs and a time")
        self.space = Space.of(table)
        points, places = np.unique(self.space.points(table), axis=0, return_inverse=True)
        medians = table[LATENCY].groupby(places.ravel()).median()
        self.times: dict[Point, float | None] = {
            tuple(point): None if np.isnan(time) else time for point, time in zip(points.tolist(), medians, strict=True)
        }
        self.optimum_ms = float(medians.min())

    def replay(self, strategy: Strategy, trials: int, seed: int, history: Sequence[pd.DataFrame]) -> pd.DataFrame:
        """Return the trials, with the column `share`: the optimum's time divided by the best time so far."""
        table = _search(self.times.__getitem__, self.space, strategy, trials, seed, history)
        return table.assign(share=(self.optimum_ms / table.best_ms).fillna(0))


def mean_with_interval(shares: Sequence[float]) -> tuple[float, float, float]:
    """Return the mean over seeds and the ends of its 95% t-interval, which are NaN with fewer than three seeds."""
    mean, count = float(np.mean(shares)), len(shares)
    half = stats.t.ppf(1 - ERROR_RATE / 2, count - 1) * stats.sem(shares) if count >= 3 else np.nan
    return mean, float(np.maximum(mean - half, 0)), float(np.minimum(mean + half, 1))
