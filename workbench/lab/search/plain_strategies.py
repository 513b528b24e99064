"""The built-in strategies, for a space that is no TVM schedule's."""

import itertools
from collections.abc import Iterable, Sequence
from operator import itemgetter

import numpy as np
import pandas as pd

from workbench.compiler.spaces.knobs import Point, Space, features
from workbench.lab.search import advice
from workbench.lab.search.optimiser import MAX_SCORED, Optimiser
from workbench.lab.search.options import BayesianOptions
from workbench.lab.search.strategy import Strategy

# As in MetaSchedule's evolutionary search.
GENERATIONS, MEASURED_SHARE, RANDOM_SHARE = 4, 0.2, 0.05


class Bayesian(Strategy):
    """One point at a time, so that each is chosen with all that is known. `heap` takes the best few together."""

    def __init__(self, space: Space, options: BayesianOptions, seed: int, history: Sequence[pd.DataFrame]) -> None:
        keys, listed = space.keys, space.listed
        if listed is None and space.size <= MAX_SCORED:
            listed = np.array(list(itertools.product(*(range(len(each)) for each in keys.values()))))
        settings = {
            name: advice.Setting(values, itemgetter((..., place))) for place, (name, values) in enumerate(keys.items())
        }
        advisers = [*advice.round_sizes(list(keys.values())), *advice.from_history(history, settings)]
        self._optimiser = Optimiser(list(map(features, keys.values())), options, seed, advisers, listed)
        self._is_batched, self._told = options.heap, 0

    def propose(self, count: int) -> Iterable[Point]:
        for point, time in itertools.islice(self.measured.items(), self._told, None):
            self._optimiser.tell(point, None if time is None else -time)
        self._told = len(self.measured)
        return self._optimiser.propose(count if self._is_batched else 1)


class Random(Strategy):
    def __init__(self, space: Space, seed: int) -> None:
        knobs = [np.arange(len(each), dtype=float)[:, None] for each in space.options.values()]
        self._optimiser = Optimiser(knobs, BayesianOptions(), seed, listed=space.listed)

    def propose(self, count: int) -> Iterable[Point]:
        for point in self._optimiser.sample(count):
            self._optimiser.exclude(point)
            yield point


class Evolutionary(Random):
    """MetaSchedule's own needs TensorIR. This has its design: mutation, judged by XGBoost, from the best and a draw."""

    def __init__(self, space: Space, seed: int, population: int) -> None:
        super().__init__(space, seed)
        self._features, self._population = list(map(features, space.keys.values())), population
        self._valid = None if space.listed is None else set(map(tuple, space.listed.tolist()))

    def propose(self, count: int) -> Iterable[Point]:
        import xgboost  # it takes a second, which the other strategies need not wait for

        timed = {point: time for point, time in self.measured.items() if time is not None}
        if not timed or not (fresh := self._optimiser.sample(self._population)):
            yield from super().propose(count)
            return
        model = xgboost.XGBRegressor(max_depth=10, gamma=0.001, learning_rate=0.2, n_estimators=30, n_jobs=1)
        best = min(timed.values())
        model.fit(self._rows(self.measured), [best / time if time else 0 for time in self.measured.values()])
        population = [*sorted(timed, key=timed.__getitem__)[: int(MEASURED_SHARE * self._population)], *fresh]
        scores: dict[Point, float] = {}
        for _ in range(GENERATIONS + 1):
            scores |= zip(population, (predicted := model.predict(self._rows(population))).tolist(), strict=True)
            chances = np.maximum(predicted.astype(float), 1e-6)
            parents = self.random.choice(len(population), self._population, p=chances / chances.sum())
            population = [self._mutated(population[parent]) for parent in parents]
        ranked = sorted((each for each in scores if each not in self.measured), key=scores.__getitem__, reverse=True)
        for place, point in enumerate(ranked[:count]):
            point = fresh[place % len(fresh)] if self.random.random() < RANDOM_SHARE else point
            self._optimiser.exclude(point)
            yield point

    def _rows(self, points: Iterable[Point]) -> np.ndarray:
        columns = np.array(list(points)).T
        return np.hstack([knob[column] for knob, column in zip(self._features, columns, strict=True)])

    def _mutated(self, parent: Point) -> Point:
        knob = self.random.integers(len(parent))
        child = (*parent[:knob], int(self.random.integers(len(self.knobs[knob]))), *parent[knob + 1 :])
        return child if self._valid is None or child in self._valid else parent
