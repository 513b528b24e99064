"""Guides `bayesian` through TVM's space of tilings, with one model of speed for all the kernels of a network.

The model starts from a count of cycles, and boosted trees learn from every kernel's trials where that count is wrong.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from workbench.compiler.spaces.knobs import Point
from workbench.compiler.spaces.tilings import LOOP_FEATURES, TILE_FEATURES, UNROLLED, Tiling
from workbench.lab.search.search_space import Sampler

UNIT = 0.2  # a score of one is a time that is shorter by this much, on a logarithmic scale
MAX_SURPRISE = 3  # in those units. A cliff would otherwise rule out all the points around it
SHORT_CODE, LONG_CODE_COST = 32, 0.03  # in statements, and as a share of the time for each doubling beyond them
MIN_TRIALS, REFIT_GROWTH = 8, 1.06
TREES, TREE_SETTINGS = 60, {"max_depth": 4, "eta": 0.1, "min_child_weight": 2, "lambda": 5, "base_score": 0.0}
TREE_SETTINGS |= {"subsample": 0.8, "colsample_bytree": 0.4, "max_bin": 64, "nthread": 1}
# The promising points are bred from the model's predictions alone, which costs microseconds each.
POPULATION, OFFSPRING, FIRST_GENERATIONS, GENERATIONS, NEAREST = 96, 256, 12, 2, 8
LOOPS_PER_TILE = 4  # so that the population holds many register tiles


class SpeedModel:
    """Predicts the logarithm of a tiling's time, but for a constant. It outlasts the searches of single kernels."""

    def __init__(self) -> None:
        # By kernel and point: its features, and the logarithm of its time over its count of cycles.
        self._trials: dict[object, dict[Point, tuple[np.ndarray, float]]] = {}
        self._trees: Any = None
        self._fitted_to = 0

    def tell(self, kernel: object, point: Point, features: np.ndarray, cycles: float, milliseconds: float) -> None:
        self._trials.setdefault(kernel, {})[point] = features, np.log(milliseconds / cycles)

    def predict(self, features: np.ndarray, cycles: np.ndarray) -> np.ndarray:
        if sum(map(len, self._trials.values())) >= max(MIN_TRIALS, self._fitted_to * REFIT_GROWTH):
            self._fit()
        # Long code is slow to build and seldom faster, so it must promise more.
        doublings = np.maximum(features[:, UNROLLED] - np.log2(SHORT_CODE), 0)
        return (
            np.log(cycles) + LONG_CODE_COST * doublings + (self._trees.inplace_predict(features) if self._trees else 0)
        )

    def _fit(self) -> None:
        import xgboost  # it takes a second, which other searches need not wait for

        kernels = [list(zip(*trials.values(), strict=True)) for trials in self._trials.values()]
        # Only differences within a kernel count, since each kernel's times are on a scale of their own.
        errors = np.concatenate([np.subtract(errors, np.median(errors)) for _, errors in kernels])
        errors, features = (
            errors.clip(-MAX_SURPRISE * UNIT, MAX_SURPRISE * UNIT),
            np.vstack([rows for rows, _ in kernels]),
        )
        self._trees = xgboost.train(TREE_SETTINGS, xgboost.DMatrix(features, errors, nthread=1), TREES)
        self._fitted_to = len(errors)


class Guide:
    """Describes and scores the points of one kernel. `knobs` has the features of each knob's options."""

    def __init__(
        self, tilings: Sequence[Tiling], knobs: Sequence[np.ndarray], model: SpeedModel, random: np.random.Generator
    ) -> None:
        self._tilings, self._knobs, self._model, self._random = tilings, knobs, model, random
        self._sizes, self._traits = np.array(list(map(len, knobs))), tilings[0].traits
        self._population = self._drawn(4 * OFFSPRING)
        features, cycles = self._described(self._population)
        self._fewest_cycles = cycles.min()
        span = np.ptp(features, axis=0)
        self._varies, self._low, self._span = span > 0, features.min(axis=0), span
        self.width, self._generations = int(self._varies.sum()), FIRST_GENERATIONS

    def features(self, points: np.ndarray) -> np.ndarray:
        """Return a row for each point: `width` features between 0 and 1, and then its predicted score."""
        features, cycles = self._described(points)
        # Rounded, so that points which differ only a little count as the same.
        places = (np.round(4 * features) / 4 - self._low)[:, self._varies] / self._span[self._varies]
        return np.column_stack([places.clip(0, 1), -self._model.predict(features, cycles / self._fewest_cycles) / UNIT])

    def tell(self, point: Point, milliseconds: float) -> None:
        (features,), (cycles,) = self._described(np.array([point]))
        self._model.tell(self, point, features, cycles, milliseconds)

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
            order = order[_ranks(features[order, :LOOP_FEATURES]) == 0]
            self._population = points[order[_ranks(features[order, :TILE_FEATURES]) < LOOPS_PER_TILE][:POPULATION]]
        self._generations = GENERATIONS
        return sampler.unseen(self._population)

    def tiles(self, points: Sequence[Point]) -> list[bytes]:
        """Return a key for each point's register tile."""
        return [row.tobytes() for row in self._described(np.array(points))[0][:, :TILE_FEATURES]]

    def loops(self, points: Sequence[Point]) -> list[bytes]:
        """Return a key for each point's tile and inner loop. Loops of about the same length share one."""
        rows = self._described(np.array(points))[0][:, : UNROLLED + 1]
        return [row.tobytes() for row in np.hstack([rows[:, :TILE_FEATURES], rows[:, TILE_FEATURES:].round()])]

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


def _ranks(rows: np.ndarray) -> np.ndarray:
    """Count for each row the equal rows before it."""
    return (
        pd.Series(keys := np.unique(rows, axis=0, return_inverse=True)[1].ravel()).groupby(keys).cumcount().to_numpy()
    )
