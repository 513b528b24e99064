"""Bayesian optimisation over discrete knobs. It knows nothing of TVM."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np
from bayes_opt import SequentialDomainReductionTransformer, TargetSpace, acquisition

from workbench.parameters import BayesianOptions
from workbench.search.surrogate import Surrogate

Point = tuple[int, ...]  # an option's index for each knob

FIRST_RANDOM_POINTS = 16
RANDOM_POOL = 384
# Scores are raised to this power, so that the model spends its detail on the good ones.
EMPHASIS = 3
CLIMB_STEPS, NEIGHBOURS = 3, 24
# Schedules have cliffs, such as running out of registers, that hide a better point right beside the best one.
# Scouts are the best point's neighbours, scored as if the model were this many times less sure.
SCOUT_SHARE, SCOUT_DOUBT = 0.4, 2.5
# A model that has seen only one hill rules out all others. Strangers try what was not combined yet, whatever it says.
STRANGER_SHARE = 0.25
# Length scales are refitted whenever the observations have grown by this factor, on at most so many of them.
REFIT_GROWTH, MOST_TO_FIT = 1.2, 64
OUTSIDE = -1e6  # a promise below that of any point inside the reduced domain


class Optimiser:
    """Maximises a score such as throughput. Each knob is an array with a row of features for each option."""

    def __init__(self, knobs: Sequence[np.ndarray], options: BayesianOptions, seed: int) -> None:
        self._options, self._random = options, np.random.default_rng(seed)
        self._acquisition = _acquisition(options)
        self._sizes = np.array([len(knob) for knob in knobs])
        self._knobs = [_scaled(knob) for knob in knobs]
        self.observations: OrderedDict[Point, float | None] = OrderedDict()  # least recently used first
        self._taken: set[Point] = set()
        width = sum(knob.shape[1] for knob in self._knobs)
        self._surrogate = Surrogate(width)
        self._told, self._next_refit = 0, float(FIRST_RANDOM_POINTS)
        self._whole = {f"x{number}": (0.0, 1.0) for number in range(width)}
        self.bounds = np.array(list(self._whole.values())).reshape(-1, 2)
        self._reduction = SequentialDomainReductionTransformer(minimum_window=0.3)
        self._reduction.initialize(TargetSpace(None, self._whole))

    def tell(self, point: Point, score: float | None) -> None:
        """Record a measurement. None is a failure."""
        self.exclude(point)
        if score is None and not self._options.learn_from_failures:
            return
        if len(self.observations) >= self._options.log_limit:
            self.observations.popitem(last=False) if self._options.lru else self.observations.clear()
        self.observations[point] = score
        self._told += 1

    def exclude(self, point: Point) -> None:
        self._taken.add(point)

    def sample(self, count: int) -> list[Point]:
        """Uniformly random points not yet taken; fewer only when the space runs out."""
        if np.prod(self._sizes, dtype=float) <= 4 * (len(self._taken) + count):
            everything = np.indices(self._sizes.tolist()).reshape(len(self._sizes), -1).T
            return self._fresh(self._random.permutation(everything))[:count]
        found: dict[Point, None] = {}
        while len(found) < count:
            found |= dict.fromkeys(self._fresh(self._random.integers(self._sizes, size=(count, len(self._sizes)))))
        return list(found)[:count]

    def propose(self, count: int, among: Sequence[Point] | None = None) -> list[Point]:
        """The most promising points not yet taken, from the whole space or only `among` these."""
        pool = self.sample(RANDOM_POOL) if among is None else self._fresh(self._random.permutation(among))
        scores = {point: score for point, score in self.observations.items() if score is not None}
        enough = len(self.observations) >= min(FIRST_RANDOM_POINTS, self._options.log_limit)
        if not pool or not scores or not enough:
            return pool[:count]
        self._fit()
        promise = self._score(pool)
        starts, leaders = _best(promise, count), _best(scores, (count + 1) // 2)
        for leader in leaders:
            self.observations.move_to_end(leader)
        if among is None:
            trails = self._climb([*leaders, *starts][:count], promise)
            nearby = list(dict.fromkeys(point for _ in range(CLIMB_STEPS) for point in self._neighbours(leaders[0])))
        else:
            trails, changes = [], (np.array(pool) != leaders[0]).sum(axis=1)
            nearby = [pool[index] for index in np.argsort(changes, kind="stable")[:NEIGHBOURS]]
        if self._options.heap:
            return _best(promise, count)
        strangers = self._strangers([point for point in pool if promise[point] > OUTSIDE], int(count * STRANGER_SHARE))
        scouts = _best(self._score(nearby, SCOUT_DOUBT), round(count * SCOUT_SHARE))
        chosen, summits = [*scouts, *strangers], dict[Point, float]()
        for trail in trails:
            free = {point: promise[point] for point in trail if point not in chosen and point not in summits}
            summits |= {point: free[point] for point in _best(free, 1)}
        return list(dict.fromkeys([*chosen, *_best(summits, count), *starts]))[:count]

    def features(self, points: Iterable[Point]) -> np.ndarray:
        indices = np.array(list(points))
        return np.hstack([knob[indices[:, number]] for number, knob in enumerate(self._knobs)])

    def _fit(self) -> None:
        known = np.array([np.nan if score is None else score for score in self.observations.values()])
        # Scores are shares of the best, so that xi means the same for any workload. A failure scores nothing.
        features, shares = (self.features(self.observations), np.nan_to_num(known / np.nanmax(known)) ** EMPHASIS)
        if self._told >= self._next_refit:
            self._next_refit = min(self._told * REFIT_GROWTH, self._told + self._options.log_limit)
            subset = self._random.permutation(len(shares))[:MOST_TO_FIT]
            self._surrogate.learn_scales(features[subset], shares[subset])
        self._surrogate.fit(features, shares)
        if self._options.sdr:
            space = TargetSpace(None, self._whole)
            space.register(features[shares.argmax()], 1.0)
            self.bounds = np.array(list(self._reduction.transform(space).values()))

    def _score(self, points: Sequence[Point], doubt: float = 1.0) -> dict[Point, float]:
        if not points:
            return {}
        mean, deviation = self._surrogate.predict(features := self.features(points))
        promise = self._acquisition.base_acq(mean, doubt * deviation)
        # Points outside the reduced domain rank below all those inside, the nearest first.
        outside = np.maximum(np.maximum(self.bounds[:, 0] - features, features - self.bounds[:, 1]), 0).sum(axis=1)
        return dict(zip(points, np.where(outside > 0, OUTSIDE - outside, promise).tolist(), strict=True))

    def _climb(self, starts: list[Point], promise: dict[Point, float]) -> list[list[Point]]:
        """Hill-climb the acquisition on real points, adding them to `promise`. Returns what each climb saw."""
        trails = [[start] if start in promise else [] for start in starts]
        for _ in range(CLIMB_STEPS):
            for trail, start in zip(trails, starts, strict=True):
                trail += self._neighbours(start)
            promise |= self._score(list(dict.fromkeys(p for trail in trails for p in trail if p not in promise)))
            starts = [
                max(trail, key=promise.__getitem__, default=start) for trail, start in zip(trails, starts, strict=True)
            ]
        return trails

    def _strangers(self, pool: list[Point], count: int) -> list[Point]:
        """The points whose pairs of options were observed least often."""

        def familiarity(points: Iterable[Point]) -> np.ndarray:
            same = np.array(pool)[:, None] == np.array(list(points))
            return (same[..., self._sizes > 1].sum(axis=2) ** 2).sum(axis=1)

        if not pool:
            return []
        chosen, known = list[Point](), familiarity(self.observations).astype(float)
        for _ in range(min(count, len(pool))):
            chosen.append(pool[index := int(known.argmin())])
            known += familiarity(chosen[-1:])
            known[index] = np.inf
        return chosen

    def _neighbours(self, point: Point) -> list[Point]:
        moved = np.tile(point, (NEIGHBOURS, 1))
        chances = (self._sizes > 1) / (self._sizes > 1).sum()
        for rows in (np.arange(NEIGHBOURS), np.arange(NEIGHBOURS // 4)):  # a quarter change two knobs
            knobs = self._random.choice(len(point), len(rows), p=chances)
            moved[rows, knobs] = self._random.integers(self._sizes[knobs])
        return self._fresh(moved)

    def _fresh(self, rows: np.ndarray) -> list[Point]:
        return [point for point in dict.fromkeys(map(tuple, rows.tolist())) if point not in self._taken]


def _best(scores: dict[Point, float], count: int) -> list[Point]:
    return sorted(scores, key=scores.__getitem__, reverse=True)[:count]


def _scaled(knob: np.ndarray) -> np.ndarray:
    """Each feature from 0 to 1, without those that never change."""
    span = np.ptp(knob, axis=0)
    return (knob - knob.min(axis=0))[:, span > 0] / span[span > 0]


def _acquisition(options: BayesianOptions) -> acquisition.AcquisitionFunction:
    if options.acquisition == "ucb":
        return acquisition.UpperConfidenceBound(kappa=options.kappa)
    function = (
        acquisition.ExpectedImprovement if options.acquisition == "ei" else acquisition.ProbabilityOfImprovement
    )(xi=options.xi)
    function.y_max = 1.0  # scores are shares of the best
    return function
