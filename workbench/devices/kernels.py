"""Builds, checks and times candidate schedules for one kernel, in warm workers."""

import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from workbench.checking import TOLERANCES, check, require_informative
from workbench.compiler.program import ALIGNMENT, aligned_bytes, use_threads
from workbench.devices.clock import time_calls, time_in_turns
from workbench.devices.worker import START_SECONDS, Worker, WorkerError
from workbench.host import usable_cpus
from workbench.schedules import lowering  # noqa: F401  # registers the workbench's pipeline

MOST_WORKERS = 4
BUILDS_PER_WORKER = 400  # LLVM's JIT keeps some memory from each build
# A first call this many times slower than the best ends the trial, and one this close earns a longer look.
HOPELESS, PROMISING = 1.5, 1.1
QUICK_SECONDS, CAREFUL_SECONDS = 0.015, 0.06
MOST_RING_BYTES = 128 * 1024 * 1024


@dataclass(frozen=True)
class Workload:
    identity: int
    module: tvm.IRModule  # unscheduled. Built by stock TVM, it is the reference
    target: str
    pipeline: str
    weight_operands: tuple[int, ...] = ()
    model_weight_bytes: int = 0
    # A good schedule that is timed in turns with every candidate. A shared machine's speed drifts by more than
    # candidates differ, so a latency is the ratio to this one, times its latency when the search began.
    yardstick: tvm.IRModule | None = None


@dataclass
class Outcome:
    latency_ms: float | None = None
    cause: str = ""  # of a failure: build, wrong, crash, timeout or error
    comment: str = ""
    build_s: float = 0.0
    check_s: float = 0.0
    run_s: float = 0.0


class KernelTimer:
    """Builds run side by side. Every other worker is stopped while one candidate is checked and timed."""

    def __init__(self, threads: int, dtype: str = "float32", flush_cache: bool = False, timeout: float = 30) -> None:
        count = min(len(usable_cpus()), MOST_WORKERS)
        self._workers = [Worker(_Bench, threads, TOLERANCES[dtype], flush_cache, threads=threads) for _ in range(count)]
        self._loaded: dict[Worker, tuple[int | None, int]] = {}
        self._builds, self._timeout = 0, timeout
        self._yardsticks: dict[int, float] = {}
        self._references: dict[int, list[np.ndarray]] = {}

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def measure(
        self, workload: Workload, candidates: Sequence[tvm.IRModule], best_ms: float | None = None
    ) -> Iterator[Outcome]:
        for start in range(0, len(candidates), len(self._workers)):
            pairs = list(zip(self._workers, candidates[start : start + len(self._workers)], strict=False))
            for (worker, _), outcome in zip(pairs, self._build(workload, pairs), strict=True):
                if not outcome.cause:
                    self._time(worker, workload, outcome, best_ms)
                if outcome.latency_ms:
                    best_ms = min(outcome.latency_ms, best_ms or np.inf)
                yield outcome

    def compare(self, workload: Workload, candidates: Sequence[tvm.IRModule], rounds: int) -> np.ndarray:
        """Milliseconds by candidate and round, checked and interleaved."""
        with self._workers[0].awake() as worker:
            self._load(worker, workload)
            return worker.call("compare", candidates, rounds, timeout=self._timeout * (len(candidates) + rounds))

    def _build(self, workload: Workload, pairs: list[tuple[Worker, tvm.IRModule]]) -> list[Outcome]:
        started, outcomes = time.perf_counter(), [Outcome() for _ in pairs]
        self._builds += 1
        if self._builds % BUILDS_PER_WORKER == 0:
            self.close()
        for worker in self._workers:
            worker.start()
        for stage in ("submit", "result"):
            for (worker, module), outcome in zip(pairs, outcomes, strict=True):
                try:
                    if stage == "submit":
                        worker.resume()
                        self._load(worker, workload)
                        worker.submit("build", module)
                    elif not outcome.cause:
                        worker.result(self._timeout)
                except WorkerError as error:
                    outcome.cause, outcome.comment = ("build" if error.cause == "error" else error.cause, str(error))
        for worker in self._workers:
            worker.pause()
        for outcome in outcomes:
            outcome.build_s = (time.perf_counter() - started) / len(pairs)
        return outcomes

    def _time(self, worker: Worker, workload: Workload, outcome: Outcome, best_ms: float | None) -> None:
        started = time.perf_counter()
        try:
            with worker.awake():
                timeout = self._timeout + 20 * (best_ms or 0) / 1e3
                if workload.identity not in self._yardsticks:
                    self._yardsticks[workload.identity] = worker.call("yardstick_ms", timeout=START_SECONDS)
                measured = worker.call("measure", best_ms, self._yardsticks[workload.identity], timeout=timeout)
                outcome.latency_ms, outcome.run_s, outcome.comment = measured
        except WorkerError as error:
            outcome.cause, outcome.comment = error.cause, str(error)
        outcome.check_s = time.perf_counter() - started - outcome.run_s

    def _load(self, worker: Worker, workload: Workload) -> None:
        if worker.pid is None or self._loaded.get(worker) != (worker.pid, workload.identity):
            if workload.identity not in self._references:
                self._references[workload.identity] = worker.call("reference", workload, timeout=START_SECONDS)
            worker.call("load", workload, self._references[workload.identity], timeout=START_SECONDS)
            self._loaded[worker] = (worker.pid, workload.identity)


def _operands(workload: Workload) -> tuple[list[np.ndarray], list[int]]:
    """Random inputs and junk-filled outputs, the same in every worker, and which of them are the outputs."""
    function, random = workload.module["main"], np.random.default_rng(0)
    written: set[Any] = set()
    tvm_ffi.structural_walk(function.body, (tvm.tirx.BufferStore, lambda store: written.add(store.buffer)))
    arrays = []
    for buffer in function.params:
        shape, dtype = tuple(int(size) for size in buffer.shape), np.dtype(str(buffer.dtype))
        if buffer in written:
            arrays.append(np.full(shape, np.nan if dtype.kind == "f" else 77).astype(dtype))
        elif dtype.kind == "f":  # small, so that a clipped activation does not hide the sums
            arrays.append(np.asarray(0.1 * random.standard_normal(shape, "float32"), dtype))
        else:  # valid as an index or a mask
            arrays.append(np.asarray(random.integers(0, 2, shape), dtype))
    return arrays, [number for number, buffer in enumerate(function.params) if buffer in written]


class _Bench:
    """The worker's side of a `KernelTimer`."""

    def __init__(self, threads: int, tolerance: float, flush_cache: bool) -> None:
        use_threads(threads)
        self._tolerance, self._flush_cache = tolerance, flush_cache

    def reference(self, workload: Workload) -> list[np.ndarray]:
        arrays, outputs = _operands(workload)
        tensors = [tvm.runtime.tensor(array) for array in arrays]
        tvm.tirx.build(workload.module, tvm.target.Target(json.loads(workload.target)))["main"](*tensors)
        expected = [tensors[number].numpy() for number in outputs]
        require_informative(expected)
        return expected

    def load(self, workload: Workload, expected: list[np.ndarray]) -> None:
        self._workload, self._expected = workload, expected
        self._arrays, self._outputs = _operands(workload)
        self._tensors = [tvm.runtime.tensor(array) for array in self._arrays]
        self._ring = itertools.cycle(self._argument_ring())
        self._yardstick: Callable[[], None] | None = None
        if workload.yardstick is not None:
            self.build(workload.yardstick)
            self._check()
            self._yardstick = self._caller()

    def build(self, module: tvm.IRModule) -> None:
        target = tvm.target.Target(json.loads(self._workload.target))
        self._kernel = tvm.tirx.build(module, target, pipeline=self._workload.pipeline)["main"]

    def yardstick_ms(self) -> float:
        return (
            float(np.median(time_calls(self._yardstick, 5 * CAREFUL_SECONDS, 3, self._flush_cache)))
            if self._yardstick
            else 0.0
        )

    def measure(self, best_ms: float | None, yardstick_ms: float) -> tuple[float, float, str]:
        latency, started = self._check(), time.perf_counter()
        call, best_ms = self._caller(), best_ms or np.inf

        def timed(seconds: float, least: int) -> float:
            if not self._yardstick:
                return float(np.median(time_calls(call, seconds, least, self._flush_cache)))
            ours, theirs = time_in_turns([call, self._yardstick], seconds, least, self._flush_cache)
            return float(np.median(ours / theirs)) * yardstick_ms

        # The first call is cold, so one that looks hopeless gets a second unless it is slow by any measure.
        if latency > 10 * best_ms + 5 or (latency := timed(0, 1)) > HOPELESS * best_ms + 0.2:
            return latency, time.perf_counter() - started, "cut short"
        if (latency := timed(QUICK_SECONDS, 3)) < PROMISING * best_ms:
            latency = timed(CAREFUL_SECONDS, 5)
        return latency, time.perf_counter() - started, ""

    def compare(self, candidates: Sequence[tvm.IRModule], rounds: int) -> np.ndarray:
        calls = []
        for module in candidates:
            self.build(module)
            self._check()
            calls.append(self._caller())
        return time_in_turns(calls, 0, rounds, self._flush_cache)

    def _check(self) -> float:
        for number in self._outputs:
            self._tensors[number].copyfrom(self._arrays[number])
        (first_ms,) = time_calls(lambda: self._kernel(*self._tensors), 0, 1)
        check([self._tensors[number].numpy() for number in self._outputs], self._expected, self._tolerance)
        return first_ms

    def _caller(self) -> Callable[[], None]:
        kernel = self._kernel
        return lambda: kernel(*next(self._ring))

    def _argument_ring(self) -> list[list[Any]]:
        """Copies of the weights, used in turn, so that they are as far from the cache as they are in the model."""
        numbers = self._workload.weight_operands
        sizes = [-(-self._arrays[number].nbytes // ALIGNMENT) * ALIGNMENT for number in numbers]
        copies = min(self._workload.model_weight_bytes, MOST_RING_BYTES) // max(sum(sizes), 1)
        if not numbers or copies < 2:
            return [self._tensors]
        ring, memory, start = [], aligned_bytes(min(copies, 2000) * sum(sizes)), 0
        while start < memory.size:
            ring.append(list(self._tensors))
            for number, size in zip(numbers, sizes, strict=True):
                array = self._arrays[number]
                copy = np.frombuffer(memory, array.dtype, array.size, start).reshape(array.shape)
                copy[...] = array
                ring[-1][number], start = tvm.runtime.from_dlpack(copy), start + size
        return ring
