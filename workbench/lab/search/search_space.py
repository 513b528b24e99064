"""The space of knobs that a strategy searches, and uniform sampling from it without repeats."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.compiler.spaces.knobs import Point
from workbench.lab.search.surrogate import Prior

MAX_REJECTED = 2000  # after this many invalid or repeated points in a row, a space counts as exhausted


@dataclass(frozen=True)
class SearchSpace:
    """Features and priors are functions because they are costly, and only strategies with a model need them."""

    knobs: list[tuple[Any, ...]]  # each knob's options
    features: Callable[[], list[np.ndarray]]  # for each knob, a row of numbers for each option
    priors: Callable[[], Sequence[Prior]]
    listed: np.ndarray | None = None  # the valid points, where a table lists them
    is_kernel: bool = False  # a kernel's points are built in batches, and only building shows which are valid
    # Makes a `Guide` from a random generator, or returns None if the space is not one of TVM's tilings for a CPU.
    guide: Callable[[np.random.Generator], Any] = lambda random: None


class Sampler:
    """`sizes` has the number of each knob's options. `listed` has a row for each valid point, unless all are valid."""

    def __init__(self, sizes: Sequence[int], random: np.random.Generator, listed: np.ndarray | None = None) -> None:
        self.sizes, self.listed, self._random = np.array(sizes), listed, random
        self.rows = {} if listed is None else {tuple(point): row for row, point in enumerate(listed.tolist())}
        self.is_free = np.ones(len(self.rows), bool)  # for each row of `listed`
        self._taken: set[Point] = set()

    def exclude(self, points: Iterable[Point]) -> None:
        for point in points:
            self._taken.add(point)
            if self.listed is not None:
                self.is_free[self.rows[point]] = False

    def sample(self, count: int) -> list[Point]:
        """Draw `count` points that were not excluded, or fewer if the space runs out."""
        if self.listed is not None:
            return self.unseen(self.listed[self.shuffled_rows()[:count]])
        if np.prod(self.sizes, dtype=float) <= 4 * (len(self._taken) + count):
            everything = np.indices(self.sizes.tolist()).reshape(len(self.sizes), -1).T
            return self.unseen(self._random.permutation(everything))[:count]
        found: dict[Point, None] = {}
        while len(found) < count:
            found |= dict.fromkeys(self.unseen(self._random.integers(self.sizes, size=(count, len(self.sizes)))))
        return list(found)[:count]

    def shuffled_rows(self) -> np.ndarray:
        """Return the rows of `listed` that were not excluded, in random order."""
        return self._random.permutation(np.flatnonzero(self.is_free))

    def unseen(self, points: np.ndarray) -> list[Point]:
        """Return the distinct points that were not excluded, in their order."""
        return [point for point in dict.fromkeys(map(tuple, points.tolist())) if point not in self._taken]
