"""The strategy `bayesian`: Bayesian optimisation over discrete knobs. It knows nothing of TVM."""

import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from bayes_opt import SequentialDomainReductionTransformer, TargetSpace, acquisition
from scipy.spatial.distance import cdist

from workbench.compiler.spaces.knobs import Point, scaled
from workbench.lab.search.options import BayesianOptions
from workbench.lab.search.search_space import Sampler, SearchSpace
from workbench.lab.search.strategy import Strategy
from workbench.lab.search.surrogate import Surrogate, normal_scores

FIRST_DESIGN = 5  # without a history, the search starts with this many points that lie far apart
RANDOM_POOL = 384
MAX_SCORED = 12_000  # the most points of a listed space that are scored at once
# Each later round scores a random sample of them, and the best of the round before, since utility changes slowly.
DRAWN, CARRIED, SHORTLIST = 1500, 600, 32
MIN_CLIMBS, CLIMB_STEPS, NEIGHBOURS, LEADERS = 4, 4, 24, 3
# Schedules have cliffs, such as running out of registers, that hide a better point right beside the best one.
# So this share of a batch is the best point's neighbours, scored as if the model were this many times less sure.
LOCAL_SHARE, LOCAL_UNCERTAINTY = 0.4, 2.5
# A model that has seen only one hill rules out all others. This share tries untried pairs of options regardless.
EXPLORING_SHARE = 0.25
# Length scales are refitted whenever the observations have grown by this factor, on at most MAX_TO_FIT of them.
REFIT_GROWTH, MAX_TO_FIT = 1.3, 100
# A guide can be wrong about a whole kind of loop. So after some trials, this share of the points that are not local
# tries an inner loop that is new, even if it is expected to be slower.
TRUSTED_TRIALS, DOUBTING_SHARE = 16, 0.55
DOUBT, SAME_LOOP, SAME_TILE = 0.5, 3.0, 0.5  # in the guide's units: the noise in a guess, and what repeats cost
OUTSIDE = -1e6  # a utility below that of any point inside the reduced domain


class Bayesian(Strategy):
    """Fits a Gaussian process to the order of the measured times, and proposes the points with the best acquisition."""

    def __init__(self, options: BayesianOptions) -> None:
        self._options, self._acquisition = options, _acquisition(options)

    def begin_search(self, space: SearchSpace, trials: int, seed: int) -> None:
        super().begin_search(space, trials, seed)
        listed, sizes = space.listed, list(map(len, space.knobs))
        if listed is None and not space.is_kernel and math.prod(sizes) <= MAX_SCORED:
            listed = np.array(list(itertools.product(*map(range, sizes))))
        self._listed, self.sampler = listed, Sampler(sizes, self.random, listed)
        self._knobs, self._priors = list(map(scaled, space.features())), space.priors()
        self._guide = space.guide(self.random)
        # Where nothing is gained by a batch, each point is chosen with all earlier results known.
        self._is_batched, self._read = space.is_kernel or self._options.heap, 0
        self.observations: OrderedDict[Point, float | None] = OrderedDict()  # least recently used first
        if listed is not None:
            parts = np.array_split(listed, 1 + len(listed) // MAX_SCORED)
            self._listed_features = np.vstack([self._features_of(part) for part in parts])
            self._promising = np.zeros(0, int)  # rows of `listed`, the best first
        self._width = width = self._guide.width if self._guide else sum(knob.shape[1] for knob in self._knobs)
        self._surrogate = Surrogate(width, [1.0] * bool(self._guide) + [prior.weight for prior in self._priors])
        self._has_history = any(prior.is_transfer for prior in self._priors)
        self._told, self._next_refit = 0, float(FIRST_DESIGN)
        self._whole = {f"x{number}": (0.0, 1.0) for number in range(width)}
        self.bounds = np.array(list(self._whole.values())).reshape(-1, 2)
        self._reduction = SequentialDomainReductionTransformer(minimum_window=0.3)
        self._reduction.initialize(TargetSpace(None, self._whole))

    def tell(self, point: Point, score: float | None) -> None:
        """Record a point's score, which is higher for a faster point. None is a failure."""
        self.sampler.exclude([point])
        if score is None and not self._options.learn_from_failures:
            return
        if len(self.observations) >= self._options.log_limit:
            if self._options.lru:
                self.observations.popitem(last=False)
            else:
                self.observations.clear()
        self.observations[point] = score
        self._told += 1

    def propose(self, count: int) -> list[Point]:
        for point, time in itertools.islice(self.measured.items(), self._read, None):
            if point not in self._invalid:
                self.tell(point, None if time is None else -time)
        self._read, points = len(self.measured), self._choose(count if self._is_batched else 1)
        self.sampler.exclude(points)
        return points

    def _choose(self, count: int) -> list[Point]:
        """Return the most promising points that were neither told nor excluded."""
        pool = self.sampler.sample(RANDOM_POOL)
        if not pool or not self._width:
            return pool[:count]
        scores = {point: score for point, score in self.observations.items() if score is not None}
        if self._guide:
            return self._choose_guided(scores, count) or pool[:count]
        design = 1 if self._has_history else min(FIRST_DESIGN, self._options.log_limit)
        if not scores or len(self.observations) < design:
            return self._first_design(pool, count)
        self._fit()
        leaders = _best(scores, (count + 1) // 2)
        for leader in leaders:
            self.observations.move_to_end(leader)
        if self._listed is not None:
            best, nearby = self._shortlist(self._listed, leaders[0])
            utility = self._score([*best, *pool])
            starts, climbs = _best(utility, count), []
        else:
            utility = self._score(pool)
            starts = _best(utility, max(count, MIN_CLIMBS))
            climbs = self._climb([*leaders, *starts][: len(starts)], utility, self._score)
            nearby = list(dict.fromkeys(point for _ in range(CLIMB_STEPS) for point in self._neighbours(leaders[0])))
        if self._options.heap:
            return _best(utility, count)
        inside = [point for point in pool if utility[point] > OUTSIDE]
        exploring = self._least_tried(inside, int(count * EXPLORING_SHARE))
        local = _best(self._score(nearby, LOCAL_UNCERTAINTY), round(count * LOCAL_SHARE)) if count > 1 else []
        chosen, local_maxima = [*local, *exploring], dict[Point, float]()
        for climb in climbs:
            free = {point: utility[point] for point in climb if point not in chosen and point not in local_maxima}
            local_maxima |= {point: free[point] for point in _best(free, 1)}
        return list(dict.fromkeys([*chosen, *_best(local_maxima, count), *starts]))[:count]

    def _choose_guided(self, scores: dict[Point, float], count: int) -> list[Point]:
        """Choose among the points that the guide expects to be fast, and the neighbours of the best so far."""
        leaders = _best(scores, LEADERS)
        pool = self._guide.promising(self.sampler, leaders)
        if not scores or not pool:
            return self._first_design(pool, count) if pool else []
        self._fit()
        for leader in leaders:
            self.observations.move_to_end(leader)
        moved = self._guide.mutated(np.repeat(leaders, 4 * NEIGHBOURS, axis=0))
        nearby, utility = self._score(self.sampler.unseen(moved)), self._score(pool)
        if self._options.heap:
            return _best(utility | nearby, count)
        chosen = _best(nearby, self.random.binomial(count, LOCAL_SHARE))
        doubts = (
            self.random.binomial(count - len(chosen), DOUBTING_SHARE) if len(self.measured) >= TRUSTED_TRIALS else 0
        )
        if doubts and (further := self.sampler.unseen(np.vstack([moved, self._guide.mutated(moved)]))):
            guesses = self.random.normal(self._surrogate.mean(self.features(further)), DOUBT) / self._span
            chosen += self._varied(
                dict(zip(further, guesses, strict=True)), chosen, doubts, self._guide.loops, SAME_LOOP
            )
        return chosen + self._varied(utility, chosen, count - len(chosen), self._guide.tiles, SAME_TILE)

    def _varied(
        self,
        utility: dict[Point, float],
        chosen: list[Point],
        count: int,
        kinds: Callable[[list[Point]], list[bytes]],
        cost: float,
    ) -> list[Point]:
        """Choose further points by their utility. A point loses some of it for each earlier trial of its kind."""
        free = [point for point in utility if point not in chosen]
        if not free:
            return []
        kind_of, tried = dict(zip(free, kinds(free), strict=True)), Counter(kinds([*self.measured, *chosen]))
        picks = []
        for _ in range(min(count, len(free))):
            pick = max(
                kind_of, key=lambda point: utility[point] - cost * math.log1p(tried[kind_of[point]]) / self._span
            )
            tried[kind_of.pop(pick)] += 1
            picks.append(pick)
        return picks

    def features(self, points: Iterable[Point]) -> np.ndarray:
        """Return a row for each point: the features of its knobs, then each prior's prediction."""
        if self._listed is not None:
            return self._listed_features[[self.sampler.rows[point] for point in points]]
        return self._features_of(np.array(list(points)))

    def _features_of(self, indices: np.ndarray) -> np.ndarray:
        priors = [prior.predict(indices)[:, None] for prior in self._priors]
        if self._guide:
            return np.hstack([self._guide.features(indices), *priors])
        return np.hstack([*(knob[column] for knob, column in zip(self._knobs, indices.T, strict=True)), *priors])

    def _first_design(self, pool: list[Point], count: int) -> list[Point]:
        """Choose first points that the priors score highly, and that lie far from each other."""

        def expected(points: Sequence[Point]) -> dict[Point, float]:
            return dict(zip(points, self._surrogate.expected(self.features(points)), strict=True)) if points else {}

        utility = expected(pool)
        if self._has_history and self._listed is not None:
            rows = self.sampler.shuffled_rows()[:MAX_SCORED]
            rows = rows[np.argsort(-self._surrogate.expected(self._listed_features[rows]))[:RANDOM_POOL]]
            utility = expected(self.sampler.unseen(self._listed[rows]))
        elif self._has_history and not self._guide:
            self._climb(_best(utility, 2 * MIN_CLIMBS), utility, expected)
        pool, places = list(utility), self.features(utility)[:, : self._width]
        apart, chosen = np.zeros(len(pool)), list[Point]()
        while len(chosen) < min(count, len(pool)):
            if others := [*self.observations, *chosen]:
                apart = cdist(places, self.features(others)[:, : self._width]).min(axis=1)
            chosen.append(pool[int((np.array(list(utility.values())) + apart).argmax())])
            utility[chosen[-1]] = -np.inf
        return chosen

    def _shortlist(self, listed: np.ndarray, leader: Point) -> tuple[list[Point], list[Point]]:
        """Return the listed points of highest utility, and those nearest to the best measured point."""
        free, carried = self.sampler.shuffled_rows(), self._promising[self.sampler.is_free[self._promising]]
        near = free[np.argsort((listed[free] != leader).sum(axis=1), kind="stable")[:RANDOM_POOL]]
        rows = np.unique(np.concatenate([free[: DRAWN if len(carried) else MAX_SCORED], near, carried]))
        self._promising = rows[np.argsort(-self._utility(self._listed_features[rows]))[:CARRIED]]
        return self.sampler.unseen(listed[self._promising[:SHORTLIST]]), self.sampler.unseen(listed[near[:NEIGHBOURS]])

    def _fit(self) -> None:
        features = self.features(self.observations)
        scores = np.array([np.nan if score is None else score for score in self.observations.values()])
        scores = self._guide.scores(-scores, features[:, self._width]) if self._guide else normal_scores(scores)
        self._best_score, self._span = scores.max(), np.ptp(scores) or 1.0
        if self._told >= self._next_refit:
            self._next_refit = min(self._told * REFIT_GROWTH, self._told + self._options.log_limit)
            subset = self.random.permutation(len(scores))[:MAX_TO_FIT]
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
        """Hill-climb `score` from each start, add the points to `utility`, and return those that each climb saw."""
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
        """Choose the points whose pairs of options were observed least often."""

        def overlap(points: Iterable[Point]) -> np.ndarray:
            same = np.array(pool)[:, None] == np.array(list(points))
            return (same[..., self.sampler.sizes > 1].sum(axis=2) ** 2).sum(axis=1)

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
        chances = (self.sampler.sizes > 1) / (self.sampler.sizes > 1).sum()
        for rows in (np.arange(NEIGHBOURS), np.arange(NEIGHBOURS // 4)):  # a quarter change two knobs
            knobs = self.random.choice(len(point), len(rows), p=chances)
            moved[rows, knobs] = self.random.integers(self.sampler.sizes[knobs])
        return self.sampler.unseen(moved)


def _best(scores: dict[Point, float], count: int) -> list[Point]:
    return sorted(scores, key=scores.__getitem__, reverse=True)[:count]


def _acquisition(options: BayesianOptions) -> acquisition.AcquisitionFunction:
    if options.acquisition == "ucb":
        return acquisition.UpperConfidenceBound(kappa=options.kappa)
    kind = acquisition.ExpectedImprovement if options.acquisition == "ei" else acquisition.ProbabilityOfImprovement
    function = kind(xi=options.xi)
    function.y_max = 1.0  # the best score so far
    return function
