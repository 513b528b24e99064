"""`workbench.race`, on programs and functions."""

import copy
import itertools
import types
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import workbench

X = np.linspace(-1, 1, 24, dtype="float32").reshape(4, 6)


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    """A function's turn is one call, with hardly a pause after it. No test here depends on a real time."""
    monkeypatch.setattr("workbench.lab.races.race.TURN_SECONDS", 0)
    monkeypatch.setattr("workbench.lab.timing.clock.MAX_SPIN_SECONDS", 1e-3)
    monkeypatch.setattr("workbench.lab.timing.clock.IDLE_SECONDS", 1e-3)


def set_clock(monkeypatch, seconds):
    made_up = types.SimpleNamespace(perf_counter=seconds, process_time=seconds, sleep=lambda _: None)
    monkeypatch.setattr("workbench.lab.timing.clock.time", made_up)


@pytest.fixture(scope="module")
def program():
    return workbench.compile(nn.Tanh(), X, threads=1)


def test_programs_modules_and_functions_race_together(program):
    half = workbench.compile(nn.Tanh(), X, threads=2, dtype="float16")
    table = workbench.race({"ours": program, "half": half, "torch": nn.Tanh(), "numpy": np.tanh}, X * 2, rounds=3)
    assert list(table.columns[:6]) == ["variant", "median_ms", "ratio", "ratio_low", "ratio_high", "verdict"]
    assert (table.variant.tolist(), table.ratio[0], set(table.evidence)) == (
        ["ours", "half", "torch", "numpy"],
        1,
        {"measured"},
    )
    assert ((table.ratio_low <= table.ratio) & (table.ratio <= table.ratio_high) & (table.error < 1e-4)).all()
    assert [name[-2:] for name in table.target[:2]] == ["x1", "x2"]


def test_functions_take_turns_and_are_judged_by_the_clock(monkeypatch):
    calls = []

    def taking(milliseconds):
        return lambda x: (calls.append(milliseconds), x * 2)[1]

    set_clock(monkeypatch, lambda: sum(calls) / 1e3)
    table = workbench.race({str(time): taking(time) for time in (100, 200, 50, 101)}, torch.randn(3))
    assert table.ratio.tolist() == pytest.approx([1, 2, 0.5, 1.01])
    assert table.verdict.tolist() == ["baseline", "slower", "faster", "no difference"]
    assert (
        len({pair for pair in itertools.pairwise(calls[-60:]) if pair[0] != pair[1]}) > 7
    )  # of 12; a fixed order has 4


@pytest.mark.parametrize("wrong", [lambda x: np.tanh(x) * 1.001, lambda x: np.tanh(X), lambda x: np.tanh(x).T])
def test_a_wrong_variant_gets_no_time(wrong):
    with pytest.raises(workbench.CheckError, match=r"^mine: wrong output"):
        workbench.race({"numpy": np.tanh, "mine": wrong}, X, rounds=3)
    with pytest.warns(UserWarning, match="mine is not timed"):
        table = workbench.race({"numpy": np.tanh, "mine": wrong}, X, rounds=3, check="warn")
    assert table.median_ms.isna().tolist() == table.verdict.isna().tolist() == [False, True]


def test_a_program_must_also_match_its_own_source(program):
    wrong = copy.copy(program)
    wrong.example = replace(program.example, expected=(X,))
    with pytest.raises(workbench.CheckError, match=r"^alone: wrong output"):
        workbench.race({"alone": wrong}, rounds=3)


def test_a_function_that_changes_its_input_harms_no_other():
    x = X.copy()
    assert len(workbench.race({"in place": lambda x: np.tanh(x, out=x), "plain": np.tanh}, x, rounds=3)) == 2
    np.testing.assert_array_equal(x, X)


@pytest.fixture
def remembering(monkeypatch):
    """Makes functions that keep their answers by a key. On the clock, working one out takes 100 ms, and a call 1."""
    clock = [0.0]
    set_clock(monkeypatch, lambda: clock[0])

    def make(key):
        answers = {}

        def function(x):
            clock[0] += 1e-3
            if (known := key(x)) not in answers:
                clock[0] += 0.1
                answers[known] = np.asarray(x) * 2
            return answers[known]

        return function

    return lambda key: {"honest": make(lambda _: object()), "memo": make(key)}


def by_value(x):
    return np.asarray(x).tobytes()


@pytest.mark.parametrize(("key", "x"), [(id, X), (id, np.arange(9)), (by_value, X), (by_value, torch.tensor(X))])
def test_a_function_that_remembers_its_answers_gets_the_time_of_working_them_out(remembering, key, x):
    assert workbench.race(remembering(key), [x], rounds=3).ratio[1] == pytest.approx(1)


@pytest.mark.parametrize(("key", "x"), [(by_value, np.arange(9)), (by_value, 25), (lambda x: x.ctypes.data, X)])
def test_where_that_time_cannot_be_had_it_is_refused_by_name(remembering, key, x):
    with pytest.raises(workbench.CheckError, match=r"^memo: (it remembers|wrong output)"):
        workbench.race(remembering(key), [x], rounds=3)


def test_an_int8_program_is_held_to_its_own_source_and_the_others_to_theirs():
    torch.manual_seed(0)
    model = nn.Linear(6, 8)
    int8 = workbench.compile(model, X, threads=1, dtype="int8", calibration=[(X,)])
    variants = {"int8": int8, "float32": workbench.compile(model, X, threads=1), "torch": model}
    assert (workbench.race(variants, X[::-1].copy(), rounds=3).error < 1e-4).all()
    with pytest.raises(workbench.CheckError, match=r"^close: wrong output"):
        workbench.race({"int8": int8, "torch": model, "close": lambda x: 1.001 * model(x)}, rounds=3)
    with pytest.raises(workbench.CheckError, match=r"^int8: .*more than quantising explains"):
        workbench.race({"other": nn.Linear(6, 8), "int8": int8}, rounds=3)


@pytest.mark.parametrize(
    ("variants", "options", "error", "message"),
    [
        ([np.tanh], {}, workbench.InputError, "must be a dict"),
        ({"a": 1}, {}, workbench.InputError, "'a' is neither"),
        ({"a": np.tanh}, {"check": "off"}, workbench.InputError, "nothing is timed unchecked"),
        ({"a": np.tanh}, {"round": 5}, workbench.InputError, "round: unknown parameter"),
        ({"a": np.tanh}, {"rounds": 2}, workbench.InputError, "rounds: must be .* 3, got 2"),
        ({"a": lambda x: None}, {}, workbench.InputError, "a returns nothing"),
        ({"a": lambda: 1}, {}, workbench.InputError, "a cannot run on these inputs"),
        ({"a": np.zeros_like}, {}, workbench.CheckError, "all zero"),
        ({"a": np.ones_like}, {}, workbench.CheckError, "ignores its input"),
        ({"a": np.tanh, "b": lambda x: 1 / 0}, {}, workbench.RunError, "b: division by zero"),
    ],
)
def test_what_cannot_be_raced_is_named(variants, options, error, message):
    with pytest.raises(error, match=message):
        workbench.race(variants, X, **{"rounds": 3} | options)
