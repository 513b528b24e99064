"""The base of a user's strategy, which sees a space as knobs and needs to know nothing of MetaSchedule."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from workbench.common.errors import InputError, first_line
from workbench.compiler.spaces.knobs import Point

MAX_REJECTED = 2000  # points in a row that are invalid or known, before a space counts as used up


class Strategy(ABC):
    """Subclass it and write `propose`. These attributes are set before the first call.

    Attributes:
        knobs: Each decision's options. A point holds one index into each. A kernel's first picks its loops.
        trials: The budget for this kernel, with the trials that `measured` already holds.
        measured: Milliseconds by point, or None where it failed or is invalid. It grows as the search goes on.
        random: A generator with the search's seed.
    """

    knobs: list[tuple[Any, ...]]
    trials: int
    measured: dict[Point, float | None]
    random: np.random.Generator
    _listed: np.ndarray | None = None  # the valid points, where a table lists them

    @abstractmethod
    def propose(self, count: int) -> Iterable[Sequence[int]]:
        """Up to `count` points to measure next, or none to end the search. A repeated point costs no trial."""

    def random_point(self) -> Point:
        if self._listed is not None:
            return tuple(self.random.choice(self._listed).tolist())
        return tuple(int(self.random.integers(len(options))) for options in self.knobs)

    def for_meta_schedule(self) -> Any:
        """As a strategy for TVM's own `tune_tir`."""
        from workbench.lab.search.own_strategies import Adapter  # a plain search should not wait for TVM

        return Adapter(self)


def proposals(strategy: Strategy, count: int) -> list[Point]:
    name = type(strategy).__name__
    try:
        proposed = strategy.propose(count)
        points = [tuple(map(int, each)) for each in itertools.islice(() if proposed is None else proposed, count)]
    except Exception as error:  # a user's code may raise anything
        raise InputError(f"strategy: {name}.propose failed: {type(error).__name__}: {first_line(error)}") from error
    sizes = [len(options) for options in strategy.knobs]
    for point in points:
        if len(point) != len(sizes) or not all(0 <= at < size for at, size in zip(point, sizes, strict=True)):
            raise InputError(f"strategy: {name} proposed {point}, but a point holds an index below each of {sizes}")
    return points
