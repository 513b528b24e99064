"""Guides `bayesian` through TVM's space of tilings, with one model of speed for all the kernels of a network.

The model starts from a count of cycles, and boosted trees learn from every kernel's trials where that count is wrong.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from workbench.compiler.spaces.knobs import Point
from workbench.compiler.spaces.tilings import TILE_FEATURES, UNROLLED, Tiling
from workbench.lab.search.search_space import Sampler

UNIT = 0.2  # a score of one is a time that is shorter by this much, on a logarithmic scale
MAX_SURPRISE = 3  # in those units. A cliff would otherwise rule out all the points around it
SHORT_CODE, LONG_CODE_COST = 32, 0.03  # in statements, and as a share of the time for each doubling beyond them
MIN_TRIALS, REFIT_GROWTH = 8, 1.06
TREES, TREE_SETTINGS = 60, {"max_depth": 4, "eta": 0.15, "min_child_weight": 2, "nthread": 1, "max_bin": 64}
# The promising points are bred from the model's predictions alone, which costs microseconds each.
POPULATION, OFFSPRING, FIRST_GENERATIONS, GENERATIONS, NEAREST = 96, 384, 12, 2, 8


class SpeedModel:
    """Predicts the logarithm of a tiling's time. It outlasts the searches of single kernels."""

    def __init__(self) -> None:
        self._trials: dict[tuple[bytes, Point], tuple[np.ndarray, float]] = {}
        self._trees: Any = None
        self._fitted_to = 0

    def tell(self, kernel: bytes, point: Point, features: np.ndarray, cycles: float, milliseconds: float) -> None:
        self._trials[kernel, point] = features, np.log(milliseconds / cycles)

    def predict(self, features: np.ndarray, cycles: np.ndarray) -> np.ndarray:
        if len(self._trials) >= max(MIN_TRIALS, self._fitted_to * REFIT_GROWTH):
            self._fit()
        # Long code is slow to build and seldom faster, so it must promise more.
        doublings = np.maximum(features[:, UNROLLED] - np.log2(SHORT_CODE), 0)
        return np.log(cycles) + LONG_CODE_COST * doublings + (self._trees.inplace_predict(features) if self._trees else 0)

    def _fit(self) -> None:
        import xgboost  # it takes a second, which other searches need not wait for

        features, errors = map(np.array, zip(*self._trials.values(), strict=True))
        settings = TREE_SETTINGS | {"base_score": float(np.median(errors))}
        self._trees = xgboost.train(settings, xgboost.DMatrix(features, errors, nthread=1), TREES)
        self._fitted_to = len(errors)


class Guide:
    """Describes and scores the points of one kernel. `knobs` has the features of each knob's options."""

    def __init__(
        self, tilings: Sequence[Tiling], knobs: Sequence[np.ndarray], model: SpeedModel, random: np.random.Generator
    ) -> None:
        self._tilings, self._knobs, self._model, self._random = tilings, knobs, model, random
        self._sizes, self._traits = np.array(list(map(len, knobs))), tilings[0].traits
        self._population = self._drawn(4 * OFFSPRING)
        features, _ = self._described(self._population)
        span = np.ptp(features, axis=0)
        self._varies, self._low, self._span = span > 0, features.min(axis=0), span
        self.width, self._generations = int(self._varies.sum()), FIRST_GENERATIONS

    def features(self, points: np.ndarray) -> np.ndarray:
        """Return a row for each point: `width` features between 0 and 1, and then its predicted score."""
        features, cycles = self._described(points)
        # Rounded, so that points which differ only a little count as the same.
        places = (np.round(4 * features) / 4 - self._low)[:, self._varies] / self._span[self._varies]
        return np.column_stack([places.clip(0, 1), -self._model.predict(features, cycles) / UNIT])

    def tell(self, point: Point, milliseconds: float) -> None:
        (features,), (cycles,) = self._described(np.array([point]))
        self._model.tell(self._traits.tobytes(), point, features, cycles, milliseconds)

    @staticmethod
    def scores(milliseconds: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Turn times into scores. A failure, which is NaN, is as bad a surprise as there can be."""
        surprises = -np.log(milliseconds) / UNIT - predicted
        return predicted + np.fmax(surprises, np.nanmedian(surprises) - MAX_SURPRISE)

    def promising(self, sampler: Sampler, leaders: Sequence[Point]) -> list[Point]:
        """Return new points that the model expects to be fast, each with another inner loop."""
        for _ in range(self._generations):
            parents = np.vstack([self._population, *leaders])
            offspring = self.mutated(parents[self._random.integers(len(parents), size=OFFSPRING)])
            points = np.array(sampler.unseen(np.vstack([self._population, offspring, self._drawn(POPULATION)])))
            if not len(points):
                return []
            features, cycles = self._described(points)
            order = np.argsort(self._model.predict(features, cycles), kind="stable")
            _, firsts = np.unique(features[order, :TILE_FEATURES], axis=0, return_index=True)
            self._population = points[order[np.sort(firsts)[:POPULATION]]]
        self._generations = GENERATIONS
        return sampler.unseen(self._population)

    def mutated(self, points: np.ndarray) -> np.ndarray:
        """Change one knob of each point, or two. Most changes move one factor of a loop to another level."""
        points, chances = points.copy(), np.log(self._sizes) / np.log(self._sizes).sum()
        for share in (1, 0.5):
            knobs = self._random.choice(len(chances), len(points), p=chances)
            for knob in np.unique(knobs):
                rows = np.flatnonzero((knobs == knob) & (self._random.random(len(points)) < share))
                nearest = self._nearest[knob]
                near = nearest[points[rows, knob], self._random.integers(nearest.shape[1], size=len(rows))]
                anywhere = self._random.integers(self._sizes[knob], size=len(rows))
                points[rows, knob] = np.where(self._random.random(len(rows)) < 0.7, near, anywhere)
        return points

    @functools.cached_property
    def _nearest(self) -> list[np.ndarray]:
        """For each option of each knob, the other options that are most like it."""
        return [np.array([np.argsort(cdist([row], knob)[0])[1 : 1 + NEAREST] for row in knob]) for knob in self._knobs]

    def _drawn(self, count: int) -> np.ndarray:
        """Draw points, favouring those that leave many levels empty. Good tilings do, and uniform draws seldom."""
        odds = [2.0 ** (knob == 0).sum(axis=1) if knob.shape[1] > 1 else np.ones(len(knob)) for knob in self._knobs]
        return np.column_stack([self._random.choice(len(each), count, p=each / each.sum()) for each in odds])

    def _described(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = [np.flatnonzero(points[:, 0] == sketch) for sketch in range(len(self._tilings))]
        parts = [each.describe(points[some]) for each, some in zip(self._tilings, rows, strict=True) if len(some)]
        order = np.argsort(np.concatenate(rows))
        features, cycles = (np.concatenate(each)[order] for each in zip(*parts, strict=True))
        return np.hstack([features, np.tile(self._traits, (len(points), 1))]), cycles
