"""Searching TVM's own space: its lowering, the guide for `bayesian`, and the rivals that TVM ships."""

import contextlib
import functools
import inspect
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import ZEN_3, FixedTimings, error_of, here, plan_of, search
from search_cases import stock_tasks
from torch import nn
from tvm import tirx
from tvm.s_tir import meta_schedule as ms

from workbench.compiler.backends.stock import StockSpaceBackend
from workbench.compiler.ir import before_packing, nodes_of
from workbench.compiler.spaces.decisions import DecisionSpace
from workbench.compiler.spaces.tasks import extract_tasks
from workbench.compiler.spaces.tilings import LOOP_FEATURES, TILE_FEATURES, UNROLLED, tilings_of
from workbench.lab.search import resolving
from workbench.lab.search.guide import Guide, SpeedModel
from workbench.lab.search.optimiser import Bayesian
from workbench.lab.search.options import BayesianOptions
from workbench.lab.search.search_space import Sampler, SearchSpace
from workbench.lab.trials import timer as timer_module
from workbench.lab.trials.timer import Baseline, KernelTimer
from workbench.lab.tuning import task_search

STOCK = {"backend": StockSpaceBackend()}


@functools.cache
def convolution(channels, size, window=3, stride=1):
    layer = nn.Conv2d(channels, 32, window, stride, window // 2)
    plan = plan_of(layer, torch.ones(1, channels, size, size), target=ZEN_3, threads=1, **STOCK)
    return max(extract_tasks(plan).values(), key=lambda task: task.kernel.flops)


def guide_of(task, model):
    space = DecisionSpace(task.design_spaces)
    tilings = tilings_of(space, task.design_spaces, task.context(None, 1))
    sampler = Sampler([len(knob.options) for knob in space.knobs], random := np.random.default_rng(0))
    return Guide(tilings, space.features(), model, random), sampler, space, tilings


@pytest.mark.parametrize(("seed", "threads"), [(0, 1), (1, 2), (2, 1)])
def test_any_schedules_of_odd_strided_and_padded_layers_compute_the_model(seed, threads):
    torch.manual_seed(seed)
    activation = [nn.ReLU(), nn.SiLU(), nn.GELU()][seed]
    layers = nn.Conv2d(2, 6, 3, 2, 1), activation, nn.Conv2d(6, 6, 3, 1, 1, groups=6), nn.Linear(21, 7), nn.Softmax(-1)
    plan = plan_of(model := nn.Sequential(*layers), x := torch.randn(1, 2, 9, 41), threads=threads, **STOCK)
    schedules = {}
    for name, task in extract_tasks(plan).items():
        space, context = DecisionSpace(task.design_spaces), task.context(None, 1)
        schedules[name] = next(filter(None, (space.drawn(10 * seed + each, context) for each in range(1, 10))))
        if task.kernel.flops and seed != 2:  # a random draw seldom has long vectors
            guide, sampler, *_ = guide_of(task, SpeedModel())
            schedules[name] = space.schedule(guide.promising(sampler, [])[seed], context)
    assert error_of(plan, model, x, schedules=schedules) < 1e-5
    assert len(plan.weights) == 6 and plan.sites[0].weight_operands == (1, 2)


def test_the_guide_starts_from_whole_registers_and_the_lowering_leaves_no_odd_vector():
    guide, sampler, space, tilings = guide_of(task := convolution(16, 14), SpeedModel())
    point = guide.promising(sampler, [])[0]
    vector, sums = 2 ** tilings[point[0]].describe(np.array([point]))[0][0, :2]
    assert round(vector) in (7, 14) and 8 <= round(sums) <= 16
    lowered = before_packing(space.schedule(point, task.context(None, 1)).mod, task.target, task.kernel.pipeline)
    assert {int(each.lanes) for each in nodes_of(tirx.Ramp, lowered["main"].body)} == {8}


def test_the_guide_unrolls_a_strided_sum_so_that_its_vectors_are_gathered_once():
    guide, sampler, _, tilings = guide_of(convolution(64, 48, window=1, stride=2), SpeedModel())
    point = guide.promising(sampler, [])[0]
    features = 2 ** tilings[point[0]].describe(np.array([point]))[0][0]
    assert features[UNROLLED] >= 0.99 * features[1] * features[LOOP_FEATURES] and features[-3] >= 4


def test_bayesian_finds_a_kind_of_loop_that_its_count_of_cycles_rules_out():
    """In truth, a tile that is stored after every eight steps takes 40% less time than its count of cycles says."""
    guide, _, space, tilings = guide_of(convolution(64, 24, window=1), SpeedModel())
    strategy = Bayesian(BayesianOptions())
    knobs = [knob.shown for knob in space.knobs]
    strategy.begin_search(SearchSpace(knobs, space.features, list, is_kernel=True, guide=lambda _: guide), 80, 1)
    steps = {}
    for _ in range(16):
        for point in strategy.propose(4):
            (features,), (cycles,) = tilings[point[0]].describe(np.array([point]))
            steps[point] = round(2 ** features[TILE_FEATURES])
            strategy.measured[point] = cycles * (0.6 if steps[point] == 8 else 1)
    assert steps[min(steps, key=strategy.measured.get)] == 8 and 8 not in list(steps.values())[:16]


def test_what_one_kernel_shows_guides_the_first_trials_of_another():
    """In truth, the first sketch is faster than its count of cycles says."""

    def first_sketches(model):
        guide, sampler, *_ = guide_of(convolution(8, 28), model)
        return {point[0] for point in guide.promising(sampler, [])[:8]}

    guide, sampler, _, tilings = guide_of(convolution(16, 14), taught := SpeedModel())
    for point in sampler.sample(60):
        guide.tell(point, tilings[point[0]].describe(np.array([point]))[1][0] * (1 if point[0] else 0.6))
    assert first_sketches(taught) == {0} != first_sketches(SpeedModel())


def test_bayesian_shares_one_model_among_the_tasks_of_a_search(tmp_path, monkeypatch):
    told, tell = [], SpeedModel.tell
    monkeypatch.setattr(
        SpeedModel, "tell", lambda self, kernel, *rest: (told.append((self, kernel)), tell(self, kernel, *rest))
    )
    tasks = {"a": replace(convolution(16, 14), name="a"), "b": replace(convolution(8, 28), name="b")}
    search(tmp_path, tasks, "bayesian", 8, FixedTimings(), start_from_default=False)
    assert [len(set(each)) for each in zip(*told, strict=True)] == [1, 2]


def test_droplet_descends_from_the_best_of_the_first_half_and_its_trials_count(tmp_path, monkeypatch):
    starts, rounds, descend = [], [], task_search.descend

    def watched(task, start, seconds_of):
        starts.append(seconds_of(start))
        for neighbours in descend(task, start, seconds_of):
            rounds.append({each.mod.script() for each in neighbours})
            yield neighbours

    monkeypatch.setattr(task_search, "descend", watched)
    (task,) = (tasks := stock_tasks(8, 32)).values()
    journal = search(tmp_path, tasks, "droplet", 30, FixedTimings(), start_from_default=False)
    programs = [record.schedule(task).mod.script() for _, record in journal.entries]
    assert len(set(programs)) == len(programs) == 30
    assert starts == [pytest.approx(journal.table().latency_ms[:16].min() / 1e3)]
    assert programs[16] in rounds[0]


def test_evolutionary_tvm_has_tvms_own_defaults():
    def default(function, name):
        return inspect.signature(function).parameters[name].default

    ours, theirs = resolving.resolve_strategy("evolutionary_tvm"), ms.search_strategy.EvolutionarySearch()
    settings = inspect.signature(ms.search_strategy.EvolutionarySearch).parameters
    known = [name for name in settings if hasattr(theirs, name)]
    assert len(known) >= 6 and all(getattr(ours.for_kernel(), name) == getattr(theirs, name) for name in known)
    assert ours.batch == default(ms.tune_tasks, "num_trials_per_iter")
    assert ours.warm_up_trials == default(ms.cost_model.XGBModel.__init__, "num_warmup_samples")


def test_a_task_without_a_default_is_timed_on_the_scale_of_an_earlier_trial():
    (task,) = stock_tasks(8, 32).values()
    with contextlib.closing(KernelTimer(here())) as timer:
        (first,) = timer.measure(task.workload, [task.module])
        (key,) = timer.baselines
        assert timer.baselines[key].latency_ms == first.latency_ms
        timer.baselines[key] = timer.baselines[key]._replace(latency_ms=1e-9)
        assert all(each.latency_ms < 1e-6 for each in timer.measure(task.workload, [task.module] * 3))


def test_a_trial_that_was_built_before_the_first_was_timed_is_on_its_scale_too(monkeypatch):
    monkeypatch.setattr(timer_module, "Baseline", lambda module, _: Baseline(module, 1e-9))
    (task,) = stock_tasks(8, 32).values()
    with contextlib.closing(KernelTimer(here())) as timer:
        times = sorted(each.latency_ms for each in timer.measure(task.workload, [task.module] * 2))
    assert times[0] < 1e-6 < times[1]
