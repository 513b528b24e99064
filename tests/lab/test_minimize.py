"""`workbench.minimize`, on made-up landscapes."""

import functools
import itertools
import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import workbench
from workbench.compiler.spaces.knobs import measurements

SPACE = {"x": range(8, 129, 8), "y": range(1, 13), "layout": ["rows", "columns", "tiles"], "cached": [False, True]}
STRATEGIES = ["bayesian", "evolutionary", "random"]


def latency(knobs):
    if knobs["x"] * knobs["y"] > 1200:
        return None
    hills = math.log2(knobs["x"] / 40) ** 2 + math.log2(knobs["y"] / 7) ** 2
    return 1 + hills + (knobs["layout"] != "tiles") + 0.5 * knobs["cached"]


EVERYTHING = pd.DataFrame(itertools.product(*SPACE.values()), columns=list(SPACE))
MEASURED = EVERYTHING.assign(latency_ms=list(map(latency, EVERYTHING.to_dict("records"))))


def best(trials, seeds=3, space=SPACE, **options):
    found = [workbench.minimize(latency, space, trials, seed=seed, **options) for seed in range(seeds)]
    return np.mean([each.latency_ms.min() for each in found])


class Guessing(workbench.Strategy):
    def propose(self, count):
        return [self.random_point()]


def test_the_table_has_what_the_objective_got_and_gave():
    calls = []
    table = workbench.minimize(lambda knobs: calls.append(knobs) or latency(knobs), EVERYTHING, 22, "random")
    assert table[list(SPACE)].to_dict("records") == calls
    assert {type(value) for knobs in calls for value in knobs.values()} == {int, str, bool}
    assert table.best_ms.iloc[-1] == table.latency_ms.min() == min(filter(None, map(latency, calls)))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("objective", [lambda knobs: None, lambda knobs: 1, lambda knobs: np.float32(len(str(knobs)))])
@pytest.mark.parametrize("space", [{"a": [1]}, {"a": [[1, 2], [2, 1]], "b": [None, 0, -1.5], "c": ["x", "y"]}])
def test_a_small_space_of_any_values_is_covered(strategy, objective, space):
    assert len(workbench.minimize(objective, space, 50, strategy)) == math.prod(map(len, space.values()))


@pytest.mark.parametrize(
    "choices",
    [
        [False, True, 0, 1, 1.0, "1"],
        [None, 16, 2**60 + 1],
        [(1, 2), (True, 2), [1, 2], {"a": 1}, {"a": True}],
        [np.eye(2), np.eye(2, dtype=int), np.array(2.0), np.eye(40), np.diag(np.arange(40) != 20).astype(float)],
        [torch.ones(2), torch.ones(2, dtype=torch.bfloat16), torch.zeros(2, requires_grad=True), None],
    ],
)
def test_each_choice_reaches_the_objective_and_the_table_as_it_was_given(choices):
    def places(values):
        labels = [id(each) if hasattr(each, "shape") else repr(each) for each in (*choices, *values)]
        return list(map(labels.index, labels[len(choices) :]))

    space = {"knob": choices}
    for strategy in STRATEGIES:  # each searches the table of the one before
        seen = []
        space = workbench.minimize(lambda knobs, seen=seen: seen.append(knobs["knob"]) or len(seen), space, 9, strategy)
        assert places(space.knob) == places(seen) and sorted(places(seen)) == list(range(len(choices)))


def test_a_tables_gaps_are_none_and_its_failed_rows_have_no_time():
    table = pd.DataFrame({"block": [None, 16], "x": 1, "latency_ms": [2, 0.1], "status": ["OK", "timeout"]})
    assert sorted(map(repr, workbench.minimize(len, table).block)) == ["16", "None"]
    assert measurements(table).latency_ms.isna().tolist() == [False, True]


def test_the_models_beat_random_search():
    assert best(30) < 1.05 < best(30, strategy="random")
    assert best(60, strategy="evolutionary") < best(60, strategy="random")


def test_a_space_too_large_to_list_is_climbed():
    def distance(knobs):
        return 1 + sum((value - 13) ** 2 for value in knobs.values())

    space = dict.fromkeys("abcde", range(1, 25))
    found, blind = (workbench.minimize(distance, space, 50, name).latency_ms.min() for name in ("bayesian", "random"))
    assert found < blind / 2


def test_history_helps_at_once_and_a_misleading_one_is_outweighed():
    other = MEASURED.sample(120, random_state=0)
    wider = other.assign(x=other.x + 4, latency_ms=other.latency_ms * 30).drop(columns="cached")  # another shape
    assert best(5, history=[wider]) < 1.3 < best(5)
    assert best(40, history=[other.assign(latency_ms=1 / other.latency_ms)]) < 1.1


def test_a_table_of_measurements_is_a_space_without_its_times():
    earlier = workbench.minimize(latency, SPACE, 12, "random")
    table = workbench.minimize(lambda knobs: len(knobs), earlier, 20, history=earlier)
    assert (len(table), set(table.latency_ms)) == (12, {len(SPACE)})
    assert workbench.plot(table).png()


@functools.cache
def proposals(**options):
    return workbench.minimize(latency, SPACE, 24, **options)[list(SPACE)].values.tolist()


@pytest.mark.parametrize(
    "option", [{"acquisition": "poi"}, {"kappa": 9}, {"heap": True}, {"sdr": True, "kappa": 9}, {"log_limit": 8}]
)
def test_an_option_changes_the_search(option):
    assert proposals(**option) != proposals(**dict(list(option.items())[1:]))


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_exception_keeps_the_trials_before_it(error):
    times = [3.0, 2.0]

    def objective(knobs):
        if not times:
            raise error
        return times.pop()

    with pytest.raises(error) as raised:
        workbench.minimize(objective, SPACE)
    assert raised.value.trials.latency_ms.tolist() == [2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"space": {}}, "space: must be"),
        ({"space": {"x": []}}, "x has no values"),
        ({"space": EVERYTHING[:0]}, "x has no values"),
        ({"space": {"x": "abc"}}, "x must have a list"),
        ({"space": {"x": itertools.count()}}, "at most 100,000"),
        ({"space": {"trial": [1, 2]}}, "rename"),
        ({"trials": 0}, "trials"),
        ({"strategy": "baysian"}, "nearest is 'bayesian'"),
        ({"strategy": int}, "must be a name, a workbench.Strategy"),
        ({"strategy": Guessing, "kappa": 1}, "only the built-in"),
        ({"strategy": "random", "history": [MEASURED]}, "only the strategy bayesian"),
        ({"history": [EVERYTHING]}, "item 1 must be.*latency_ms"),
        ({"history": [MEASURED[["latency_ms"]].assign(z=1)]}, "none of the knobs x, y"),
        ({"history": [MEASURED.assign(latency_ms="slow")]}, "must hold numbers"),
        ({"kapa": 1}, "kappa"),
        ({"objective": lambda knobs: "3 ms"}, "gave '3 ms'"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(workbench.InputError, match=message):
        workbench.minimize(**{"objective": latency, "space": SPACE} | arguments)


def test_it_needs_no_tvm():
    script = "import sys, workbench; workbench.minimize(len, {'a': [1, 2]}); assert 'tvm' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
