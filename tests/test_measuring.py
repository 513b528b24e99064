"""The path that builds, checks and times, with kernels and contenders that misbehave."""

import contextlib
import itertools
import os
import time

import numpy as np
import pytest
import tvm
import tvm_ffi
from helpers import dense_tasks, here
from tvm import tirx

from workbench.checking import other_inputs, relative_error, require_informative
from workbench.devices import clock
from workbench.devices.contenders import Contender
from workbench.devices.device import Runner
from workbench.devices.kernels import KernelTimer
from workbench.devices.limits import measure_limits
from workbench.devices.race import race
from workbench.errors import CheckError
from workbench.results import Measurement, results_table
from workbench.statistics import Interval, time_ratio, verdict


def with_statement(module, statement):
    function = module["main"]
    return tvm.IRModule({"main": function.with_body(statement(function))})


def wrong(module):
    body = tvm_ffi.structural_map(module["main"].body, (tirx.FloatImm, lambda zero: tirx.const(0.5, "float32")))
    return with_statement(module, lambda _: body)


def calling(module, name):
    return with_statement(module, lambda _: tirx.Evaluate(tirx.call_extern("int32", name)))


def test_a_bad_kernel_costs_one_trial():
    (task,) = dense_tasks().values()
    good = task.default().mod
    idle = with_statement(good, lambda function: tirx.BufferStore(function.params[-1], tirx.const(1, "float32"), [0]))
    candidates = [good, wrong(good), idle, calling(good, "abort"), calling(good, "pause"), good]
    with contextlib.closing(KernelTimer(here(), timeout=3)) as timer:
        outcomes = list(timer.measure(task.workload, candidates))
    assert [outcome.cause for outcome in outcomes] == ["", "wrong", "wrong", "crash", "timeout", ""]
    assert [outcome.latency_ms is not None for outcome in outcomes] == [True, False, False, False, False, True]
    assert "SIGABRT" in outcomes[3].comment


def test_a_hopeless_candidate_is_cut_short():
    (task,) = dense_tasks(128, 128, 256).values()
    with contextlib.closing(KernelTimer(here())) as timer:
        (outcome,) = timer.measure(task.workload, [task.module], best_ms=1e-6)
    assert outcome.comment == "cut short"


def test_race_takes_turns_and_goes_on_past_failures(tmp_path):
    log = tmp_path / "calls"

    def contender(name, compute):
        def run(x):
            with log.open("a") as file:
                file.write(f"{name} {os.getpid()}\n")
            time.sleep(0.03)
            return [compute(x)]

        return Contender(name, lambda device: Runner(run))

    x = np.arange(1.0, 9.0, dtype="float32")
    entrants = [
        contender("a", lambda x: x * 2),
        contender("b", lambda x: x + x),
        contender("wrong", lambda x: x * 2.001),
        contender("crash", lambda x: os.abort()),
        Measurement("absent", "skipped", comment="not installed"),
    ]
    rows = race(entrants, [x], [x * 2], here(), rounds=4)
    assert [row.status for row in rows.values()] == ["ok", "ok", "failed", "failed", "skipped"]
    assert len(rows["a"].samples_ms) == len(rows["b"].samples_ms) == 4
    calls = [line for line in log.read_text().splitlines() if line[:2] in ("a ", "b ")]
    assert len({line.split()[1] for line in calls}) == 2
    assert sum(before != after for before, after in itertools.pairwise(calls)) >= 5
    table = results_table(rows.values(), "double", "host", "float32", flops=8)
    assert table.median_ms.notna().tolist() == table.evidence.notna().tolist() == [True, True, False, False, False]


def test_flushing_the_cache_happens_before_each_call_and_outside_its_time():
    counts = []
    clock.time_calls(clock.clocked(lambda: counts.append(int(clock._flush_buffer()[0])), flush_cache=True), 0, 3)
    assert np.diff(counts).tolist() == [1, 1]


def test_limits_are_measured():
    limits = measure_limits(here())
    assert 0 < limits.peak_gflops < np.inf
    assert 0 < limits.bandwidth_gb_s < np.inf


def test_errors_are_relative_and_see_nan():
    reference = np.array([1e-9, -2e-9])
    assert relative_error([np.zeros(2)], [reference]) == 1
    assert relative_error([np.array([np.nan, -2e-9])], [reference]) == np.inf
    assert relative_error([np.array([1.0, 2.0])], [np.array([1.0, np.nan])]) == np.inf
    with pytest.raises(CheckError, match="shapes"):
        relative_error([np.zeros(1)], [reference])


def test_references_that_prove_nothing_are_refused():
    with pytest.raises(CheckError, match="all zero"):
        require_informative([np.zeros(3)])
    with pytest.raises(CheckError, match="ignores its input"):
        require_informative([np.ones(3)], [np.ones(3) + 1e-6])


def test_other_inputs_keep_token_ids_valid():
    (tokens,) = other_inputs([original := np.arange(12).reshape(3, 4)])
    assert sorted(tokens.flat) == sorted(original.flat)
    assert not np.array_equal(tokens, original)


def test_verdicts_need_a_difference_that_is_significant_and_large():
    drift = np.random.default_rng(0).uniform(1, 1.4, 21)
    noise = np.random.default_rng(1).normal(1, 0.01, 21)
    assert [verdict(time_ratio(drift * noise * factor, drift)) for factor in (0.95, 0.99, 1.05)] == [
        "faster",
        "no difference",
        "slower",
    ]
    assert verdict(Interval(0.8, 0.6, 1.1)) == "no difference"


def test_noisy_timings_carry_a_warning():
    rows = [Measurement("calm", samples_ms=[1, 1.01, 1.02, 1]), Measurement("wild", samples_ms=[1, 2, 1.5, 1])]
    assert results_table(rows, "w", "t", "float32", 1).comment.str.contains("noisy").tolist() == [False, True]
