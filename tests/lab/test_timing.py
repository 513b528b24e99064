"""The path that builds, checks and times, with kernels and contenders that misbehave."""

import contextlib
import itertools
import os
import sys
import time
import types

import numpy as np
import pytest
import torch
from helpers import calling, dense_tasks, here, onnx_text, with_statement, wrong
from tvm import tirx

import workbench
from workbench.common.workers.worker import WorkerError, call_in_worker
from workbench.lab.races import race as race_module
from workbench.lab.races.peers import _open_openvino
from workbench.lab.races.race import Contender, exported, race
from workbench.lab.timing import clock
from workbench.lab.timing.clock import Runner, in_turns
from workbench.lab.timing.limits import measure_limits
from workbench.lab.timing.results import Measurement, results_table
from workbench.lab.trials.races import race_heats, race_kernels
from workbench.lab.trials.timer import KernelTimer


def test_a_bad_kernel_costs_one_trial():
    (task,) = dense_tasks().values()
    good = task.default().mod
    idle = with_statement(good, lambda function: tirx.BufferStore(function.params[-1], tirx.const(1, "float32"), [0]))
    candidates = [good, wrong(good), idle, calling(good, "abort"), calling(good, "pause"), good]
    with contextlib.closing(KernelTimer(here(), timeout=3)) as timer:
        outcomes = list(timer.measure(task.workload, candidates))
    assert [outcome.cause for outcome in outcomes] == [None, "wrong", "wrong", "crash", "timeout", None]
    assert [outcome.latency_ms is not None for outcome in outcomes] == [True, False, False, False, False, True]
    assert "SIGABRT" in outcomes[3].comment


def test_a_race_of_kernels_goes_on_past_a_wrong_one_and_a_crash():
    (task,) = dense_tasks().values()
    good = task.default().mod
    modules = {"first": good, "wrong": wrong(good), "crash": calling(good, "abort"), "last": good}
    rows = race_kernels(here(), {name: (task.workload, module) for name, module in modules.items()}, rounds=3)
    found = [(name, row.cause, len(row.samples_ms)) for name, row in rows.items()]
    assert found == [("first", None, 3), ("wrong", "wrong", 0), ("crash", "crash", 0), ("last", None, 3)]


def test_a_crash_in_one_heat_leaves_the_others_their_own_times():
    (task,) = dense_tasks().values()
    good = task.workload, task.default().mod
    heats = [{"a": good}, {"a": (task.workload, calling(good[1], "abort")), "b": good}, {"b": good, "c": good}]
    found = [{name: len(row.samples_ms) for name, row in rows.items()} for rows in race_heats(here(), heats, 3)]
    assert found == [{"a": 3}, {"a": 0, "b": 3}, {"b": 3, "c": 3}]


def test_a_call_in_a_worker_returns_its_result_or_names_its_failure():
    assert call_in_worker(os.getpid) != os.getpid()
    with pytest.raises(WorkerError, match="division by zero"):
        call_in_worker(lambda: 1 / 0)
    with pytest.raises(WorkerError, match="died with SIGABRT"):
        call_in_worker(os.abort)


def test_a_hopeless_candidate_is_cut_short():
    (task,) = dense_tasks(128, 128, 256).values()
    with contextlib.closing(KernelTimer(here())) as timer:
        (outcome,) = timer.measure(task.workload, [task.module], best_ms=1e-6)
    assert outcome.comment == "cut short"


def test_a_program_is_raced_against_the_reference_that_it_passed_only_on_the_same_inputs(tmp_path):
    """A quantised program's reference continues from its own roundings, and so differs from the model's outputs."""
    program = workbench.compile(torch.nn.Linear(4, 4), torch.ones(1, 4), threads=1)
    contender, (x,), (y,) = exported("ours", program.export(tmp_path)), program.example.inputs, program.example.expected
    statuses = [race([contender], [each], [y + 1], here(), rounds=1)["ours"].status for each in (x, 2 * x)]
    assert statuses == ["ok", "failed"]


def test_race_takes_turns_and_goes_on_past_failures(tmp_path, monkeypatch):
    for name, value in race_module.USUAL.items():
        monkeypatch.setattr(race_module, name, value)
    log = tmp_path / "calls"

    def contender(name, compute):
        def run(x):
            with log.open("a") as file:
                file.write(f"{name} {os.getpid()}\n")
            time.sleep(0.01)
            return [compute(x)]

        return Contender(name, lambda device: Runner(run))

    x = np.arange(1.0, 9.0, dtype="float32")
    contenders = [
        contender("a", lambda x: x * 2),
        contender("b", lambda x: x + x),
        contender("wrong", lambda x: x * 2.001),
        contender("crash", lambda x: os.abort()),
        Measurement("absent", "skipped", comment="not installed"),
    ]
    rows = race(contenders, [x], [x * 2], here(), rounds=4)
    assert [row.status for row in rows.values()] == ["ok", "ok", "failed", "failed", "skipped"]
    assert len(rows["a"].samples_ms) == len(rows["b"].samples_ms) == 4
    calls = [line for line in log.read_text().splitlines() if line[:2] in ("a ", "b ")]
    assert len(set(calls)) == len({line.split()[1] for line in calls}) == 2 * rows["a"].processes == 8
    assert sum(before != after for before, after in itertools.pairwise(calls)) >= 5
    table = results_table(rows.values(), "double", "host", "float32", flops=8)
    assert table.median_ms.notna().tolist() == table.evidence.notna().tolist() == [True, True, False, False, False]


def test_flushing_the_cache_happens_before_each_call_and_outside_its_time(monkeypatch):
    flushes = lambda: int(clock._flush_buffer()[0])  # noqa: E731
    monkeypatch.setattr(clock, "time", types.SimpleNamespace(perf_counter=flushes))  # only a flush moves this clock
    counts = []
    assert in_turns([clock.clocked(lambda: counts.append(flushes()), flush_cache=True)], 3) == [[0, 0, 0]]
    assert np.diff(counts).tolist() == [1, 1]


def test_limits_are_measured_once_for_a_device():
    limits = measure_limits(here())
    assert measure_limits(here()) == limits
    assert 0 < limits.peak_gflops < np.inf
    assert 0 < limits.bandwidth_gb_s < np.inf


def test_noisy_timings_carry_a_warning():
    rows = [Measurement("calm", samples_ms=[1, 1.01, 1.02, 1]), Measurement("wild", samples_ms=[1, 2, 1.5, 1])]
    assert results_table(rows, "w", "t", "float32", 1).comment.str.contains("noisy").tolist() == [False, True]


def test_openvino_reports_no_usage(tmp_path):
    def telemetry_modules(path):
        _open_openvino(path, 1, None)
        return [name for name, module in sys.modules.items() if module and name.startswith("openvino_telemetry")]

    path = onnx_text(tmp_path, "g (float[2] x) => (float[2] y) { y = Relu(x) }")
    assert call_in_worker(telemetry_modules, path) == []
