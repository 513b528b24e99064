"""Trials of other shapes inform a kernel's search. The clock is rigged, since no test may depend on speed."""

import json

import numpy as np
import pytest
from helpers import ZEN_3, FixedTimings, dense_tasks, search
from search_cases import stock_tasks

import workbench
from workbench.compiler.records.database import Record
from workbench.compiler.spaces.decisions import DecisionSpace
from workbench.lab.search import history
from workbench.lab.search.resolving import resolve_strategy
from workbench.lab.trials.timer import Outcome
from workbench.lab.tuning.journal import Journal
from workbench.lab.tuning.loop import SearchSettings, run_searches
from workbench.lab.tuning.shares import Claim
from workbench.lab.tuning.task_search import TaskSearch


def trace_of(sch):
    return json.dumps(sch.trace.as_json(), default=lambda each: each.value)


@pytest.mark.parametrize("make", [dense_tasks, stock_tasks])
def test_a_point_has_the_settings_that_its_record_will_have(make):
    (task,) = make(24, 32).values()
    space, context = DecisionSpace(task.design_spaces), task.context(None, 1)
    points = np.random.default_rng(0).integers([len(knob.options) for knob in space.knobs], size=(12, len(space.knobs)))
    settings, checked = history.settings_of(space), 0
    for point in points:
        if sch := space.schedule(tuple(point.tolist()), context):
            (table,) = history.related(space, [Record(0, "", 1.0, trace_of(sch))] * 6)
            for name, recorded in table.iloc[0].drop("latency_ms").items():
                assert settings[name].values[settings[name].index(point[None])[0]] == recorded
                checked += 1
    assert checked > 40


@pytest.fixture
def likes_five_rows(monkeypatch):
    """The time depends on the register tile's height alone."""
    heights, real = {}, TaskSearch.take

    def take(self, count):
        for sch in (batch := real(self, count)):
            heights[sch.mod] = json.loads(trace_of(sch))[1][0][1] + 1
        return batch

    class Timings:
        width, baseline_times = 1, {}

        def measure(self, workload, candidates, best_ms=None):
            return [Outcome(1.0 + abs(heights[module] - 5)) for module in candidates]

    monkeypatch.setattr(TaskSearch, "take", take)
    return Timings()


def first_times(journal, task):
    return [trial.latency_ms for trial, _ in journal.entries if trial.task == task][:4]


def test_another_shapes_run_guides_the_first_trials(likes_five_rows, tmp_path):
    search(tmp_path / "other", dense_tasks(40, 64, 8), "random", 24, likes_five_rows)
    tasks, earlier = dense_tasks(), history.read_history([tmp_path / "other"])
    warm, cold = (
        first_times(search(tmp_path / name, tasks, "bayesian", 4, likes_five_rows, **given), *tasks)
        for name, given in (
            ("warm", {"history": earlier, "start_from_default": False}),
            ("cold", {"start_from_default": False}),
        )
    )
    assert warm[0] == 1 and np.mean(warm) < np.mean(cold)


def test_a_networks_tasks_learn_from_each_other(likes_five_rows, tmp_path):
    first, second = tasks = dense_tasks(40, 64, 8, ZEN_3) | dense_tasks(target=ZEN_3)
    journal, bayesian = Journal(tmp_path, tasks), resolve_strategy("bayesian")
    for trials, name in ((16, first), (20, second)):
        run_searches(
            journal, SearchSettings([bayesian], trials, start_from_default=False), likes_five_rows, {name: Claim()}
        )
    assert np.mean(first_times(journal, second)) < min(np.mean(first_times(journal, first)), 2)


def test_unrelated_and_foreign_records_give_no_prior(tmp_path):
    others = [record for _, record in search(tmp_path, stock_tasks(8, 16), "random", 8, FixedTimings()).entries]
    (task,) = dense_tasks().values()
    assert (
        history.transfer_priors(DecisionSpace(task.design_spaces), [*others, *[Record(1, "", 1.0, "[[1], 2]")] * 8])
        == []
    )
    with pytest.raises(workbench.InputError, match=r"^history: there is no"):
        history.read_history([tmp_path / "absent"])
