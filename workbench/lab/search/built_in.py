"""The random and the evolutionary strategy, and the built-in strategies for TVM's own `tune_tir`."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from workbench.common.validation import validated
from workbench.compiler.spaces.knobs import Point
from workbench.lab.search.optimiser import Bayesian
from workbench.lab.search.options import BayesianOptions
from workbench.lab.search.search_space import Sampler, SearchSpace
from workbench.lab.search.strategy import Strategy

# As in MetaSchedule's evolutionary search.
GENERATIONS, MEASURED_SHARE, RANDOM_SHARE = 4, 0.2, 0.05


class Random(Strategy):
    """Draws points uniformly, without repeats."""

    def begin_search(self, space: SearchSpace, trials: int, seed: int) -> None:
        super().begin_search(space, trials, seed)
        self._sampler = Sampler(list(map(len, space.knobs)), np.random.default_rng(seed), space.listed)
        self._told = 0

    def propose(self, count: int) -> Iterable[Point]:
        self._sampler.exclude(itertools.islice(self.measured, self._told, None))
        self._told = len(self.measured)
        points = self._sampler.sample(count)
        self._sampler.exclude(points)
        return points


class Evolutionary(Random):
    """Mutates the best and some random points, and ranks their offspring with XGBoost.

    On a kernel this is MetaSchedule's own search. That needs TensorIR, so `propose` runs the same design on knobs.
    """

    def __init__(self, population: int) -> None:
        self.population = population

    def for_meta_schedule(self) -> Any:
        from tvm.s_tir.meta_schedule.search_strategy import EvolutionarySearch

        return EvolutionarySearch(population_size=self.population, init_min_unmeasured=min(50, self.population // 2))

    def begin_search(self, space: SearchSpace, trials: int, seed: int) -> None:
        super().begin_search(space, trials, seed)
        self._features = space.features()

    def propose(self, count: int) -> Iterable[Point]:
        import xgboost  # it takes a second, which the other strategies need not wait for

        timed = {point: time for point, time in self.measured.items() if time is not None}
        if not timed or not (fresh := self._sampler.sample(self.population)):
            return super().propose(count)
        model = xgboost.XGBRegressor(max_depth=10, gamma=0.001, learning_rate=0.2, n_estimators=30, n_jobs=1)
        best = min(timed.values())
        model.fit(self._rows(self.measured), [best / time if time else 0 for time in self.measured.values()])
        population = [*sorted(timed, key=timed.__getitem__)[: int(MEASURED_SHARE * self.population)], *fresh]
        scores: dict[Point, float] = {}
        for _ in range(GENERATIONS + 1):
            predicted = model.predict(self._rows(population))
            scores |= zip(population, predicted.tolist(), strict=True)
            chances = np.maximum(predicted.astype(float), 1e-6)
            parents = self.random.choice(len(population), self.population, p=chances / chances.sum())
            population = [self._mutated(population[parent]) for parent in parents]
        ranked = sorted((each for each in scores if each not in self.measured), key=scores.__getitem__, reverse=True)
        points = [
            fresh[place % len(fresh)] if self.random.random() < RANDOM_SHARE else point
            for place, point in enumerate(ranked[:count])
        ]
        self._sampler.exclude(points)
        return points

    def _rows(self, points: Iterable[Point]) -> np.ndarray:
        columns = np.array(list(points)).T
        return np.hstack([knob[column] for knob, column in zip(self._features, columns, strict=True)])

    def _mutated(self, parent: Point) -> Point:
        knob = self.random.integers(len(parent))
        child = (*parent[:knob], int(self.random.integers(len(self.knobs[knob]))), *parent[knob + 1 :])
        return child if self._listed is None or child in self._sampler.rows else parent


def BayesianSearch(**options: Any) -> Any:
    """Make the strategy `bayesian` for TVM's own `tune_tir`, as in `BayesianSearch(acquisition="ei")`."""
    return Bayesian(validated(BayesianOptions, options)).for_meta_schedule()


def RandomSearch() -> Any:
    """Make the strategy `random` for TVM's own `tune_tir`."""
    return Random().for_meta_schedule()
