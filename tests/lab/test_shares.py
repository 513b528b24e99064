"""How a budget is divided among a model's tasks."""

from collections import Counter

import numpy as np
import pytest

from workbench.lab.tuning.shares import MAX_FIRST_TRIALS, Claim, Shares


def spend(claims, trials, time_of, batch=4, is_equal=False, from_default=False):
    """Return the task of each trial. `time_of` takes a task and the number of its trials so far."""
    shares, order = Shares(claims, trials, is_equal, from_default), []
    while not shares.is_over:
        name, count = shares.next_turn(batch)
        for _ in range(count):
            shares.add(name, time_of(name, order.count(name)))
            order.append(name)
    return order


def test_trials_follow_time_and_room_below_the_peak():
    claims = {"slow": Claim(1, 10, 6), "near peak": Claim(1, 10, 9), "tiny": Claim(1, 0.01, 0.001)}
    spent = Counter(spend(claims, 200, lambda name, _: claims[name].default_ms, from_default=True))
    assert spent["slow"] > spent["near peak"] > spent["tiny"] == 0


def test_every_task_first_gets_a_schedule_and_then_trials_follow_what_is_left_of_its_time():
    times = {"was heavy": 0.1, "stays heavy": 5.0, "called often": 0.5}
    claims = dict.fromkeys(times, Claim()) | {"called often": Claim(calls=10)}
    order = spend(claims, 100, lambda name, _: times[name])
    assert order[:6] == [name for name in times for _ in range(2)]
    assert order.count("was heavy") == 2 and abs(order.count("stays heavy") - order.count("called often")) <= 4


def test_of_two_tasks_that_take_the_same_time_the_one_that_has_just_improved_goes_on():
    shares = Shares(dict.fromkeys("ab", Claim()), 100, is_equal=False, from_default=False)
    for name, time in [("a", 1.0)] * 8 + [("b", 2.0)] * 7 + [("b", 1.0)]:
        shares.add(name, time)
    assert shares.next_turn(4) == ("b", 4)


def test_a_task_that_always_fails_does_not_eat_the_budget():
    order = spend(dict.fromkeys("ab", Claim()), 100, lambda name, _: None if name == "a" else 1.0)
    assert order.count("a") == MAX_FIRST_TRIALS


@pytest.mark.parametrize("seed", range(20))
def test_the_budget_is_exact_and_equal_shares_differ_by_at_most_one(seed):
    random = np.random.default_rng(seed)
    tasks, trials, batch = (int(random.integers(1, most)) for most in (9, 200, 20))
    claims = {str(number): Claim(random.integers(1, 5)) for number in range(tasks)}
    assert len(spend(claims, trials, lambda *_: random.uniform(1, 9), batch)) == trials
    order = spend(claims, trials, lambda *_: random.uniform(1, 9), batch, is_equal=True)
    assert len(order) == trials and np.ptp([order.count(name) for name in claims]) <= 1
