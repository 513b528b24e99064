"""Bayesian optimisation over discrete knobs. It knows nothing of TVM."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from bayes_opt import SequentialDomainReductionTransformer, TargetSpace, acquisition
from scipy.spatial.distance import cdist

from workbench.compiler.spaces.knobs import Point, scaled
from workbench.lab.search.advice import Adviser
from workbench.lab.search.options import BayesianOptions
from workbench.lab.search.surrogate import Surrogate, normal_scores

FIRST_DESIGN = 5  # points that are spread over the space, where there is no history
RANDOM_POOL = 384
MAX_SCORED = 12_000  # of a listed space's points, at once
# Each round scores a draw of them, and again the best of the round before, since utility changes slowly.
DRAWN, CARRIED, SHORTLIST = 1500, 600, 32
MIN_CLIMBS, CLIMB_STEPS, NEIGHBOURS = 4, 4, 24
# Schedules have cliffs, such as running out of registers, that hide a better point right beside the best one.
# So this share of a batch is the best point's neighbours, scored as if the model were this many times less sure.
LOCAL_SHARE, LOCAL_UNCERTAINTY = 0.4, 2.5
# A model that has seen only one hill rules out all others. This share tries untried pairs of options regardless.
EXPLORING_SHARE = 0.25
# Length scales are refitted whenever the observations have grown by this factor, on at most so many of them.
REFIT_GROWTH, MAX_TO_FIT = 1.3, 100
OUTSIDE = -1e6  # a utility below that of any point inside the reduced domain


class Optimiser:
    """Maximises a score, of which only the order counts.

    Each knob is an array with a row of features for each option. `listed` has the valid points, unless all are.
    """

    def __init__(
        self,
        knobs: Sequence[np.ndarray],
        options: BayesianOptions,
        seed: int,
        advisers: Sequence[Adviser] = (),
        listed: np.ndarray | None = None,
    ) -> None:
        self._options, self._random = options, np.random.default_rng(seed)
        self._acquisition, self._advisers = _acquisition(options), advisers
        self._sizes = np.array([len(knob) for knob in knobs])
        self._knobs = [scaled(knob) for knob in knobs]
        self.observations: OrderedDict[Point, float | None] = OrderedDict()  # least recently used first
        self._taken: set[Point] = set()
        self._listed = None if listed is None else _Listed(listed, self._features_of)
        self._width = width = sum(knob.shape[1] for knob in self._knobs)
        self._surrogate = Surrogate(width, [adviser.trust for adviser in advisers])
        self._has_history = any(adviser.is_history for adviser in advisers)
        self._told, self._next_refit = 0, float(FIRST_DESIGN)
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
        if self._listed:
            self._listed.take(point)

    def sample(self, count: int) -> list[Point]:
        """Uniformly random points not yet taken; fewer only when the space runs out."""
        if self._listed:
            return self._fresh(self._listed.points[self._random.permutation(self._listed.free())[:count]])
        if np.prod(self._sizes, dtype=float) <= 4 * (len(self._taken) + count):
            everything = np.indices(self._sizes.tolist()).reshape(len(self._sizes), -1).T
            return self._fresh(self._random.permutation(everything))[:count]
        found: dict[Point, None] = {}
        while len(found) < count:
            found |= dict.fromkeys(self._fresh(self._random.integers(self._sizes, size=(count, len(self._sizes)))))
        return list(found)[:count]

    def propose(self, count: int) -> list[Point]:
        """The most promising points not yet taken."""
        if not (pool := self.sample(RANDOM_POOL)) or not self._width:
            return pool[:count]
        scores = {point: score for point, score in self.observations.items() if score is not None}
        design = 1 if self._has_history else min(FIRST_DESIGN, self._options.log_limit)
        if not scores or len(self.observations) < design:
            return self._first_design(pool, count)
        self._fit()
        leaders = _best(scores, (count + 1) // 2)
        for leader in leaders:
            self.observations.move_to_end(leader)
        if self._listed:
            best, nearby = self._shortlist(self._listed, leaders[0])
            starts, climbs = _best(utility := self._score([*best, *pool]), count), []
        else:
            starts = _best(utility := self._score(pool), max(count, MIN_CLIMBS))
            climbs = self._climb([*leaders, *starts][: len(starts)], utility, self._score)
            nearby = list(dict.fromkeys(point for _ in range(CLIMB_STEPS) for point in self._neighbours(leaders[0])))
        if self._options.heap:
            return _best(utility, count)
        exploring = self._least_tried(
            [point for point in pool if utility[point] > OUTSIDE], int(count * EXPLORING_SHARE)
        )
        local = _best(self._score(nearby, LOCAL_UNCERTAINTY), round(count * LOCAL_SHARE)) if count > 1 else []
        chosen, local_maxima = [*local, *exploring], dict[Point, float]()
        for climb in climbs:
            free = {point: utility[point] for point in climb if point not in chosen and point not in local_maxima}
            local_maxima |= {point: free[point] for point in _best(free, 1)}
        return list(dict.fromkeys([*chosen, *_best(local_maxima, count), *starts]))[:count]

    def features(self, points: Iterable[Point]) -> np.ndarray:
        """Those of the knobs, then each adviser's prediction."""
        if self._listed:
            return self._listed.features[[self._listed.rows[point] for point in points]]
        return self._features_of(np.array(list(points)))

    def _features_of(self, indices: np.ndarray) -> np.ndarray:
        advice = [adviser.predict(indices)[:, None] for adviser in self._advisers]
        return np.hstack([*(knob[column] for knob, column in zip(self._knobs, indices.T, strict=True)), *advice])

    def _first_design(self, pool: list[Point], count: int) -> list[Point]:
        """What the advisers expect most of, and far from each other."""

        def expected(points: Sequence[Point]) -> dict[Point, float]:
            return dict(zip(points, self._surrogate.expected(self.features(points)), strict=True)) if points else {}

        utility = expected(pool)
        if self._has_history and self._listed:
            rows = self._random.permutation(self._listed.free())[:MAX_SCORED]
            rows = rows[np.argsort(-self._surrogate.expected(self._listed.features[rows]))[:RANDOM_POOL]]
            utility = expected(self._fresh(self._listed.points[rows]))
        elif self._has_history:
            self._climb(_best(utility, 2 * MIN_CLIMBS), utility, expected)
        pool, places = list(utility), self.features(utility)[:, : self._width]
        apart, chosen = np.zeros(len(pool)), list[Point]()
        while len(chosen) < min(count, len(pool)):
            if others := [*self.observations, *chosen]:
                apart = cdist(places, self.features(others)[:, : self._width]).min(axis=1)
            chosen.append(pool[int((np.array(list(utility.values())) + apart).argmax())])
            utility[chosen[-1]] = -np.inf
        return chosen

    def _shortlist(self, listed: "_Listed", leader: Point) -> tuple[list[Point], list[Point]]:
        """The points of most utility, and those nearest to the leader."""
        free = self._random.permutation(listed.free())
        near = free[np.argsort((listed.points[free] != leader).sum(axis=1), kind="stable")[:RANDOM_POOL]]
        drawn = free[: DRAWN if len(listed.promising) else MAX_SCORED]
        rows = np.unique(np.concatenate([drawn, near, listed.promising]))
        listed.promising = rows[np.argsort(-self._utility(listed.features[rows]))[:CARRIED]]
        return self._fresh(listed.points[listed.promising[:SHORTLIST]]), self._fresh(listed.points[near[:NEIGHBOURS]])

    def _fit(self) -> None:
        features = self.features(self.observations)
        scores = normal_scores(np.array([np.nan if score is None else score for score in self.observations.values()]))
        self._best_score, self._span = scores.max(), np.ptp(scores) or 1.0
        if self._told >= self._next_refit:
            self._next_refit = min(self._told * REFIT_GROWTH, self._told + self._options.log_limit)
            subset = self._random.permutation(len(scores))[:MAX_TO_FIT]
            self._surrogate.learn_scales(features[subset], scores[subset])
        self._surrogate.fit(features, scores)
        if self._options.sdr:
            space = TargetSpace(None, self._whole)
            space.register(features[scores.argmax(), : self._width], 1.0)
            self.bounds = np.array(list(self._reduction.transform(space).values()))

    def _score(self, points: Sequence[Point], uncertainty: float = 1.0) -> dict[Point, float]:
        if not points:
            return {}
        return dict(zip(points, self._utility(self.features(points), uncertainty).tolist(), strict=True))

    def _utility(self, features: np.ndarray, uncertainty: float = 1.0) -> np.ndarray:
        mean, deviation = self._surrogate.predict(features)
        # From 0 for the worst so far to 1 for the best, so that xi means the same for any workload.
        mean, deviation = 1 + (mean - self._best_score) / self._span, deviation / self._span
        utility, features = self._acquisition.base_acq(mean, uncertainty * deviation), features[:, : self._width]
        # Points outside the reduced domain rank below all those inside, the nearest first.
        outside = np.maximum(np.maximum(self.bounds[:, 0] - features, features - self.bounds[:, 1]), 0).sum(axis=1)
        return np.where(outside > 0, OUTSIDE - outside, utility)

    def _climb(
        self, starts: list[Point], utility: dict[Point, float], score: Callable[[list[Point]], dict[Point, float]]
    ) -> list[list[Point]]:
        """Hill-climb `score` on real points, adding them to `utility`. Returns what each climb saw."""
        climbs = [[start] if start in utility else [] for start in starts]
        for _ in range(CLIMB_STEPS):
            for climb, start in zip(climbs, starts, strict=True):
                climb += self._neighbours(start)
            utility |= score(list(dict.fromkeys(p for climb in climbs for p in climb if p not in utility)))
            starts = [
                max(climb, key=utility.__getitem__, default=start) for climb, start in zip(climbs, starts, strict=True)
            ]
        return climbs

    def _least_tried(self, pool: list[Point], count: int) -> list[Point]:
        """The points whose pairs of options were observed least often."""

        def overlap(points: Iterable[Point]) -> np.ndarray:
            same = np.array(pool)[:, None] == np.array(list(points))
            return (same[..., self._sizes > 1].sum(axis=2) ** 2).sum(axis=1)

        if not pool or not count:
            return []
        chosen, known = list[Point](), overlap(self.observations).astype(float)
        for _ in range(min(count, len(pool))):
            chosen.append(pool[index := int(known.argmin())])
            known += overlap(chosen[-1:])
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


class _Listed:
    """A space's valid points, whose features are worked out once."""

    def __init__(self, points: np.ndarray, features: Callable[[np.ndarray], np.ndarray]) -> None:
        self.points, self._is_free = points, np.ones(len(points), bool)
        self.rows = {tuple(point): row for row, point in enumerate(points.tolist())}
        self.promising = np.zeros(0, int)  # rows, the best first
        self.features = np.vstack([features(part) for part in np.array_split(points, 1 + len(points) // MAX_SCORED)])

    def take(self, point: Point) -> None:
        self._is_free[self.rows[point]] = False
        self.promising = self.promising[self._is_free[self.promising]]

    def free(self) -> np.ndarray:
        return np.flatnonzero(self._is_free)


def _best(scores: dict[Point, float], count: int) -> list[Point]:
    return sorted(scores, key=scores.__getitem__, reverse=True)[:count]


def _acquisition(options: BayesianOptions) -> acquisition.AcquisitionFunction:
    if options.acquisition == "ucb":
        return acquisition.UpperConfidenceBound(kappa=options.kappa)
    function = (
        acquisition.ExpectedImprovement if options.acquisition == "ei" else acquisition.ProbabilityOfImprovement
    )(xi=options.xi)
    function.y_max = 1.0  # the best score so far
    return function
