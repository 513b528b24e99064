"""Curves, trials to match and verdicts, on a planted landscape whose right answers are known."""

import json

import numpy as np
import pandas as pd
import pytest
import tvm_ffi
from helpers import ZEN_3, dense_tasks

import workbench
from workbench.lab.search.resolving import resolve_strategy
from workbench.lab.trials.timer import Outcome
from workbench.lab.tuning import comparison, task_search
from workbench.lab.tuning.journal import Journal
from workbench.lab.tuning.loop import SearchSettings, run_searches
from workbench.studies.strategies import Contest

TASKS = dense_tasks(40, 64, 8, ZEN_3) | dense_tasks(target=ZEN_3)
KERNELS = pd.DataFrame({"calls": [3, 1, 1], "total_ms": [np.nan, np.nan, 5]}, index=[*TASKS, "never searched"])


def climbing(step):
    """A strategy that moves to the next height of tile after this many proposals, and stops at the fifth."""

    class Climbing(workbench.Strategy):
        proposed = 0

        def propose(self, count):
            for _ in range(count):
                height, self.proposed = min(self.proposed // step, 4), self.proposed + 1
                yield (0, height, *self.random_point()[2:])

    return resolve_strategy(Climbing, name=f"every {step}")


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A kernel takes 10, 8, 6, 4 or 2 ms, by the height of its tile. Two tasks get 2 trials, then 4, then 4 each."""
    heights, real = {}, task_search.TaskSearch.take

    def take(self, count):
        for sch in (batch := real(self, count)):
            decisions = json.loads(json.dumps(sch.trace.as_json(), default=lambda each: each.value))[1]
            heights[tvm_ffi.structural_hash(sch.mod)] = decisions[0][1]
        return batch

    class Timings:
        width, warm_up = 1, staticmethod(lambda: None)

        def measure(self, workload, candidates, best_ms=None):
            return [Outcome(10.0 - 2 * heights[tvm_ffi.structural_hash(module)]) for module in candidates]

    journal = Journal(tmp_path_factory.mktemp("planted"), TASKS)
    settings = SearchSettings([climbing(2), climbing(4)], 20, repeats=3, start_from_default=False, shares="equal")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(task_search.TaskSearch, "take", take)
        run_searches(journal, settings, Timings())
    return journal.table()


def said(curves):
    return list(Contest("m", curves, {}).findings(lambda _, value: value))


def measured(curves, factors):
    """Time each search's last model, at a factor of its estimate."""
    ends = curves.groupby(comparison.SEARCH).tail(1)
    return curves.assign(measured_ms=ends.latency_ms * factors)


def test_the_curve_starts_once_every_task_has_a_schedule_and_weights_each_by_its_calls(planted):
    curves = comparison.curves(planted, KERNELS, {}, from_default=False)
    for _, curve in curves[curves.strategy == "every 2"].groupby("repeat"):
        assert curve.trial.tolist() == list(range(3, 21))
        assert curve.latency_ms.tolist() == [45, 45, 39, 39, 33, 33, 31, 31, 29, 29, 23, 23, 17, 17, 15, 15, 13, 13]
    assert comparison.finals(measured(curves, 1)).groupby("strategy").latency_ms.max().tolist() == [13, 29]
    assert comparison.checkpoints(curve, 4) == [20, 6]


def test_the_trials_to_match_and_the_verdict_are_those_that_were_planted(planted):
    curves = measured(comparison.curves(planted, KERNELS, {}, from_default=False), 1)
    better, worse = comparison.strategies(curves).itertuples()
    assert (better.time_ratio, better.low, better.high) == pytest.approx([13 / 29] * 3)
    assert (better.verdict, better.trials_to_match, better.trials_low, better.trials_high) == ("faster", 11, 11, 11)
    assert (worse.verdict, worse.trials_to_match) == ("slower", np.inf)
    contest = Contest("m", curves, {})
    assert said(curves)[:2] == [
        "The m program from every 2 search is 2.23 times as fast as the one from every 4 search.",
        "On m, every 2 search needs 11 trials to reach the time at which every 4 search ends.",
    ]
    assert contest.summary().shape == (2, 7)
    assert not any("_" in name for name in [*contest.summary(), *contest.checkpoints()])


def test_a_match_at_the_start_of_the_curve_is_put_down_to_that(planted):
    curves = measured(comparison.curves(planted, KERNELS, {}, from_default=False), [0.5, 1] * 3)
    assert "needs 3 trials" in said(curves)[1] and said(curves)[1].endswith("as soon as every kernel has a schedule.")


def test_a_lucky_estimate_does_not_match_what_its_measured_model_does_not(planted):
    curves = measured(comparison.curves(planted, KERNELS, {}, from_default=False), [3, 1] * 3)
    lucky, _ = comparison.strategies(curves).itertuples()
    assert (lucky.verdict, lucky.trials_to_match) == ("slower", np.inf)


def test_too_few_seeds_or_a_flat_curve_cannot_tell(planted):
    curves = measured(comparison.curves(planted, KERNELS, {}, from_default=False), 1)
    assert said(curves[curves["repeat"] == 0])[0].endswith("but it takes three seeds to be sure.")
    flat = measured(comparison.curves(planted.assign(latency_ms=1.0), KERNELS, {}, from_default=False), 1)
    assert comparison.strategies(flat).trials_to_match.isna().all()
    assert "gains too little to ask how soon" in said(flat)[1]


def test_from_the_defaults_a_trial_scales_its_tasks_time_in_the_model():
    columns = ["trial", "task", "latency_ms"]
    trials = pd.DataFrame([(1, "a", 2.0), (2, "a", np.nan), (3, "a", 1.0), (4, "a", 3.0)], columns=columns)
    kernels = pd.DataFrame({"calls": [2, 1], "total_ms": [6.0, 4.0]}, index=["a", "b"])
    curve = comparison.curves(trials.assign(strategy="s", repeat=0, elapsed_s=1.0), kernels, {}, from_default=True)
    assert (curve.trial.tolist(), curve.latency_ms.tolist()) == ([0, 1, 2, 3, 4], [10, 10, 10, 7, 7])


def test_equal_strategies_seldom_get_a_verdict_however_their_machines_differ():
    random, verdicts = np.random.default_rng(0), []
    for _ in range(40):
        machines = random.uniform(1, 5, 4)
        rows = [(name, seed, machines[seed] * random.lognormal(0, 0.05)) for name in "ab" for seed in range(4)]
        ends = pd.DataFrame(rows, columns=["strategy", "repeat", "measured_ms"])
        verdicts.append(comparison.strategies(ends.assign(trial=1, elapsed_s=1, latency_ms=1)).verdict[0])
    assert sum(each in ("faster", "slower") for each in verdicts) <= 3
