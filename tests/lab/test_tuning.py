"""Tuning a user's kernel, with a user's strategy."""

import numpy as np
import pytest
from helpers import ZEN_3, FixedTimings, dense_tasks, example_in, search
from kernel_cases import matmul, sampled
from tvm.s_tir import meta_schedule as ms

import workbench
from workbench import InputError


class Climbing(workbench.Strategy):
    def propose(self, count):
        timed = {point: time for point, time in self.measured.items() if time}
        for _ in range(count):
            best, other = min(timed, key=timed.get, default=self.random_point()), self.random_point()
            yield np.where(self.random.random(len(best)) < 0.5, best, other)


@pytest.fixture(scope="module")
def kernel():
    return workbench.kernel(matmul(), sampled, np.matmul, threads=1)


def test_a_search_resumes_and_an_edited_schedule_starts_afresh(kernel, tmp_path):
    first = kernel.tune(3, out=tmp_path).trials
    more = kernel.tune(5, out=tmp_path).trials
    assert list(more.trial) == [1, 2, 3, 4, 5]
    np.testing.assert_allclose(more.latency_ms[:3], first.latency_ms, 1e-5)
    assert len(workbench.read_log(tmp_path / "database")) == 5
    edited = workbench.kernel(matmul(), lambda sch: (sampled(sch), sch.unroll(sch.get_loops("c")[-1])), threads=1)
    assert len(edited.tune(2, out=tmp_path).trials) == 2 and len(list(tmp_path.glob("earlier_*/trials.csv"))) == 1


def test_a_strategy_sees_the_knobs_the_budget_and_the_times(kernel):
    trials = kernel.tune(9, strategy := Climbing()).trials
    assert (strategy.trials, len(trials), set(trials.strategy)) == (9, 9, {"Climbing"})
    assert strategy.knobs[1] == ((2, 16), (4, 8), (8, 4), (16, 2), (32, 1))
    assert {round(time, 9) for time in strategy.measured.values()} <= set(trials.latency_ms.round(9))
    assert len(strategy.measured) >= 5


def test_the_manuals_kernel_and_strategy_run_as_written():
    exec(example_in("kernels.md", "te.compute") + example_in("search.md", "propose"), names := {})
    assert len(names["best"].trials) == 4
    assert set(names["kernel"].tune(3, names["Mutating"]).trials.strategy) == {"Mutating"}


def test_one_of_tvms_own_strategies_can_be_used_twice(kernel):
    strategy = ms.search_strategy.ReplayTrace()
    assert [len(kernel.tune(3, strategy, seed=seed).trials) for seed in (0, 1)] == [3, 3]


def test_a_share_grows_when_another_tasks_space_runs_out(tmp_path):
    tasks = dense_tasks(1, 4, 2, ZEN_3) | dense_tasks(target=ZEN_3)
    trials = search(tmp_path, tasks, "random", 48, FixedTimings()).table().task.value_counts()
    assert trials.sum() == 48 and trials.min() < 16


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        ("baysian", "nearest is 'bayesian'"),
        (3, "strategy: must be a name"),
        (type("Wide", (Climbing,), {"propose": lambda self, count: [(0, 99, 0)]}), "an index below each of"),
        (type("Broken", (Climbing,), {"propose": lambda self, count: 1 / 0}), "Broken.propose failed: ZeroDivision"),
    ],
)
def test_a_bad_strategy_is_named(kernel, strategy, message):
    with pytest.raises(InputError, match=message):
        kernel.tune(4, strategy)
