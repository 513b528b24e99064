"""Each option of the Bayesian search changes its proposals as documented, on a made-up landscape."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from workbench.lab.search.optimiser import Bayesian
from workbench.lab.search.options import BayesianOptions
from workbench.lab.search.search_space import SearchSpace
from workbench.lab.search.surrogate import KnobKernel

SIDE, PEAK = 24, (17, 5, 11)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """As in a real search: on matrices this small, BLAS threads only spin."""
    with threadpool_limits(1):
        yield


def score(point):
    return float(np.exp(-np.sum((np.array(point) - PEAK) ** 2) / 150))


def optimiser(seed=0, sizes=(SIDE,) * 3, **options):
    knobs, search = [tuple(range(size)) for size in sizes], Bayesian(BayesianOptions(**options))
    features = [np.array(knob, float)[:, None] for knob in knobs]
    search.begin_search(SearchSpace(knobs, lambda: features, list, is_kernel=True), 100, seed)
    return search


def taught(count=24, seed=0, **options):
    search = optimiser(seed, **options)
    for point in optimiser(seed + 100).sampler.sample(count):
        search.tell(point, score(point))
    return search


def run(search, trials, measure=score):
    seen = []
    while len(seen) < trials and (points := search.propose(4)):
        for point in points:
            search.tell(point, measure(point))
        seen += points
    return seen


def novelty(**options):
    """How far proposals lie from everything observed, over several seeds."""
    distances = []
    for seed in range(4):
        search = taught(seed=seed, **options)
        observed = np.array(list(search.observations))
        distances += [np.linalg.norm(observed - point, axis=1).min() for point in search.propose(4)]
    return np.mean(distances)


@pytest.mark.parametrize("acquisition", ["ucb", "poi", "ei"])
def test_it_learns_where_random_search_does_not(acquisition):
    found = [max(map(score, run(optimiser(seed, acquisition=acquisition), 52))) for seed in range(3)]
    blind = [max(map(score, optimiser(seed).sampler.sample(52))) for seed in range(3)]
    assert np.median(found) > 0.98 > np.median(blind)
    assert min(found) > 0.9  # `poi` can creep, in small and sure steps


def test_acquisitions_propose_different_points():
    assert len({tuple(run(taught(acquisition=name, kappa=2), 8)) for name in ("ucb", "poi", "ei")}) == 3


def test_kappa_explores():
    assert novelty(kappa=20) > 1.5 * novelty(kappa=0)


@pytest.mark.parametrize("acquisition", ["poi", "ei"])
def test_xi_explores(acquisition):
    assert novelty(acquisition=acquisition, xi=1) > 1.3 * novelty(acquisition=acquisition, xi=0)


def test_past_the_log_limit_it_starts_empty_and_proposes_blindly():
    limited, unlimited = taught(24, log_limit=22), taught(24)
    assert len(limited.observations) == 2
    assert np.mean([score(p) for p in limited.propose(8)]) < 0.7 * np.mean([score(p) for p in unlimited.propose(8)])


def test_lru_drops_the_least_recently_used_and_keeps_proposing_well():
    search = taught(20, log_limit=20, lru=True)
    first = list(search.observations)
    leader = max(first, key=score)
    later = run(search, 12)
    assert len(search.observations) == 20
    assert leader in search.observations
    assert next(point for point in first if point != leader) not in search.observations
    assert np.mean([score(p) for p in later]) > np.mean([score(p) for p in run(taught(20, log_limit=20), 12)])


def test_heap_takes_the_best_of_everything_scored():
    gains = []
    for seed in range(4):
        plain, heap = (taught(16, seed, heap=choice) for choice in (False, True))
        ours, theirs = heap.propose(8), plain.propose(8)
        gains.append(sum(heap._score(ours).values()) - sum(heap._score(theirs).values()))
    assert min(gains) >= 0
    assert max(gains) > 0


def test_domain_reduction_confines_proposals():
    def late_spread(sdr):
        search = taught(sdr=sdr, kappa=20)
        return search, np.ptp(run(search, 100)[-20:], axis=0).max()

    (narrow, narrow_spread), (_, wide_spread) = late_spread(True), late_spread(False)
    assert np.ptp(narrow.bounds, axis=1).max() < 0.5
    assert narrow_spread < SIDE / 2 < wide_spread


def test_failures_teach_it_to_stay_away():
    def failures(learn):
        runs = [
            run(optimiser(seed, learn_from_failures=learn), 60, lambda p: None if p[0] > 12 else score(p))
            for seed in range(3)
        ]
        return sum(point[0] > 12 for points in runs for point in points)

    assert failures(True) < failures(False) / 2


def test_it_leaves_a_broad_hill_for_a_taller_one_that_no_slope_leads_to():
    def two_hills(point):
        return 1.3 * (0.8 + 0.2 * score(point)) if 3 <= point[0] < 8 and 14 <= point[1] < 19 else score(point)

    def escapes(seed):
        search = optimiser(seed)
        for point in [each for each in optimiser(seed + 100).sampler.sample(40) if two_hills(each) <= 1][:16]:
            search.tell(point, two_hills(point))
        return max(map(two_hills, run(search, 64, two_hills))) > 1

    assert sum(map(escapes, range(8))) >= 6


@pytest.mark.parametrize("seed", range(3))
def test_the_kernel_is_positive_definite_and_its_gradient_is_right(seed):
    random = np.random.default_rng(seed)
    points, kernel = random.integers(4, size=(30, 3)) / 3, KnobKernel(random.uniform(0.2, 4, 6))
    similarity, gradient = kernel(points, eval_gradient=True)
    assert np.linalg.eigvalsh(similarity).min() > -1e-9
    for number, step in enumerate(1e-6 * np.eye(6)):
        slope = (kernel.clone_with_theta(kernel.theta + step)(points) - similarity) / 1e-6
        np.testing.assert_allclose(gradient[..., number], slope, atol=1e-5)


def test_a_seed_reproduces_the_proposals():
    assert run(optimiser(3), 24) == run(optimiser(3), 24) != run(optimiser(4), 24)


def test_a_small_space_is_covered_once():
    points = run(optimiser(sizes=(4, 1, 5)), 100)
    assert len(points) == len(set(points)) == 20
