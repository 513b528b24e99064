"""The interface of every search strategy, whether built in or a user's own."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from workbench.common.errors import InputError, first_line
from workbench.compiler.spaces.knobs import Point
from workbench.lab.search.search_space import SearchSpace


class Strategy(ABC):
    """The base class of search strategies. Subclass it and write `propose`.

    Example:
        class Guessing(workbench.Strategy):
            def propose(self, count):
                return [self.random_point() for _ in range(count)]

    Attributes:
        knobs: The options of each knob. A point holds one index into each. A kernel's first knob picks its loops.
        trials: The budget for this search, including the trials that `measured` already holds.
        measured: Milliseconds by point, or None for a point that failed or is invalid. It grows during the search.
        random: A numpy generator with the search's seed.
    """

    knobs: list[tuple[Any, ...]]
    trials: int
    measured: dict[Point, float | None]
    random: np.random.Generator

    @abstractmethod
    def propose(self, count: int) -> Iterable[Sequence[int]]:
        """Return up to `count` points to measure next, or none to end the search. A repeated point costs no trial."""

    def random_point(self) -> Point:
        """Draw a point uniformly from the space."""
        if self._listed is not None:
            return tuple(self.random.choice(self._listed).tolist())
        return tuple(int(self.random.integers(len(options))) for options in self.knobs)

    def for_meta_schedule(self) -> Any:
        """Convert this to a strategy for TVM's own `tune_tir`."""
        from workbench.lab.search.adapter import Adapter  # `minimize` should not wait for TVM's import

        return Adapter(self)

    def begin_search(self, space: SearchSpace, trials: int, seed: int) -> None:
        """Set the attributes. The search loop calls this before the first proposal."""
        self.knobs, self.trials, self._listed = space.knobs, trials, space.listed
        self.measured, self.random = {}, np.random.default_rng(seed)
        self._invalid: set[Point] = set()

    def mark_invalid(self, point: Point) -> None:
        """Record that a proposed point could not be measured, and so cost no trial."""
        if point not in self.measured:
            self.measured[point] = None
            self._invalid.add(point)

    def checked_proposals(self, count: int) -> list[Point]:
        """Call `propose`, and raise an `InputError` if it fails or returns anything but points of this space."""
        name = type(self).__name__
        try:
            proposed = self.propose(count)
            points = [tuple(map(int, each)) for each in itertools.islice(() if proposed is None else proposed, count)]
        except Exception as error:  # a user's code may raise anything
            raise InputError(f"strategy: {name}.propose failed: {type(error).__name__}: {first_line(error)}") from error
        sizes = [len(options) for options in self.knobs]
        for point in points:
            if len(point) != len(sizes) or not all(0 <= at < size for at, size in zip(point, sizes, strict=True)):
                raise InputError(f"strategy: {name} proposed {point}, but a point holds an index below each of {sizes}")
        return points
