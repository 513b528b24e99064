"""Runs a strategy on any objective, to an exact budget."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from threadpoolctl import ThreadpoolController

from workbench.compiler.spaces.knobs import Point, Space
from workbench.lab.search.strategy import MAX_REJECTED, Strategy, proposals

BATCH = 4  # as for a kernel


@dataclass(frozen=True)
class Measured:
    point: Point
    latency_ms: float | None
    search_s: float


def search(
    measure: Callable[[Point], float | None], space: Space, create: Callable[[], Strategy], trials: int, seed: int
) -> Iterator[Measured]:
    """Ends early only when the space or the strategy runs out."""
    # On matrices this small, BLAS threads only spin, and they would go on spinning while a trial is timed.
    pools, idle_since = ThreadpoolController(), time.perf_counter()
    with pools.limit(limits=1):
        strategy = create()
    strategy.knobs, strategy.trials, strategy._listed = list(space.options.values()), trials, space.listed
    strategy.measured, strategy.random = {}, np.random.default_rng(seed)
    valid = None if space.listed is None else set(map(tuple, space.listed.tolist()))
    seen, left, rejected = set[Point](), min(trials, space.size), 0
    while left and rejected < MAX_REJECTED:
        with pools.limit(limits=1):
            if not (points := proposals(strategy, min(BATCH, left))):
                return
        for point in points:
            if point in seen or (valid is not None and point not in valid):
                strategy.measured.setdefault(point, None)
                rejected += 1
                continue
            seen.add(point)
            search_s, left, rejected = time.perf_counter() - idle_since, left - 1, 0
            strategy.measured[point] = latency_ms = measure(point)
            yield Measured(point, latency_ms, search_s)
            idle_since = time.perf_counter()
