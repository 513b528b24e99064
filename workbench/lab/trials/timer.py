"""Builds, checks and times candidate schedules for one kernel, in warm workers on this machine."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tvm

from workbench.common.errors import Cause
from workbench.common.host import core_count
from workbench.common.precisions import FLOAT32, PRECISIONS
from workbench.common.workers.worker import START_SECONDS, WorkerError
from workbench.lab.devices.device_worker import DeviceLost, DeviceWorker, on_device
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.timing.results import Measurement
from workbench.lab.trials.runner import KernelRunner, Workload

MAX_WORKERS = 4
BUILDS_PER_WORKER = 400  # LLVM's JIT keeps some memory from each build


@dataclass
class Outcome:
    latency_ms: float | None = None
    cause: Cause | None = None
    comment: str = ""
    build_s: float = 0.0
    check_s: float = 0.0
    run_s: float = 0.0

    def fail(self, error: WorkerError, building: bool = False) -> None:
        self.cause, self.comment = Cause.BUILD if building and error.cause == Cause.ERROR else error.cause, str(error)


class KernelTimer:
    """Builds run side by side. Every other worker is stopped while one candidate is checked and timed."""

    width = 1  # how many candidates it can time at once

    def __init__(
        self, spec: DeviceSpec, dtype: str = "float32", flush_cache: bool = False, timeout: float = 30
    ) -> None:
        self._spec, self._tolerance, self._flush_cache, self._timeout = (
            spec,
            PRECISIONS[dtype].tolerance,
            flush_cache,
            timeout,
        )
        self._workers = [DeviceWorker(spec, KernelRunner, flush_cache) for _ in range(self._worker_count())]
        self._builds = 0
        self.baseline_times: dict[int, float] = {}  # by workload: what each latency is scaled to
        self._references: dict[int, list[np.ndarray]] = {}

    def warm_up(self) -> None:
        """Wait for the workers' imports, which the first of several searches would otherwise pay for."""
        for worker in self._workers:
            worker.start()
        for worker in self._workers:
            worker.call(KernelRunner.ready, timeout=START_SECONDS)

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
                    with worker.awake():
                        self._time(worker, workload, outcome, best_ms)
                if outcome.latency_ms:
                    best_ms = min(outcome.latency_ms, best_ms or np.inf)
                yield outcome

    def _worker_count(self) -> int:
        return min(core_count(), MAX_WORKERS)

    def _build(self, workload: Workload, pairs: list[tuple[DeviceWorker[KernelRunner], tvm.IRModule]]) -> list[Outcome]:
        started, outcomes = time.perf_counter(), [Outcome() for _ in pairs]
        self._builds += 1
        if self._builds % BUILDS_PER_WORKER == 0:
            self.close()
        for worker in self._workers:
            worker.start()
        for submitting in (True, False):
            for (worker, module), outcome in zip(pairs, outcomes, strict=True):
                try:
                    if submitting:
                        worker.resume()
                        worker.attach()
                        self._load(worker, workload)
                        worker.submit(KernelRunner.build, module)
                    elif not outcome.cause:
                        worker.result(self._timeout)
                except WorkerError as error:
                    outcome.fail(error, building=True)
        for worker in self._workers:
            worker.pause()
        for outcome in outcomes:
            outcome.build_s = (time.perf_counter() - started) / len(pairs)
        return outcomes

    def _time(
        self, worker: DeviceWorker[KernelRunner], workload: Workload, outcome: Outcome, best_ms: float | None
    ) -> None:
        started, timeout = time.perf_counter(), self._timeout + 20 * (best_ms or 0) / 1e3
        try:
            if workload.identity not in self.baseline_times:
                self.baseline_times[workload.identity] = worker.call(
                    KernelRunner.baseline_ms, timeout=self._spec.timeout_for()
                )
            if not self._spec.tracker:
                worker.call(KernelRunner.upload, timeout=timeout)
            measured = worker.call(
                KernelRunner.measure, best_ms, self.baseline_times[workload.identity], timeout=timeout
            )
            outcome.latency_ms, outcome.run_s, outcome.comment = measured
        except DeviceLost:
            raise
        except WorkerError as error:
            outcome.fail(error)
            if error.cause == Cause.WRONG:  # it may have spoilt more than its output
                worker.close()
        outcome.check_s = time.perf_counter() - started - outcome.run_s

    def _load(self, worker: DeviceWorker[KernelRunner], workload: Workload) -> None:
        if worker.loaded != workload.identity:
            if workload.identity not in self._references:
                self._references[workload.identity] = worker.call(
                    KernelRunner.reference, workload, timeout=START_SECONDS
                )
            arguments = workload, self._references[workload.identity], self._tolerance
            worker.loaded = None
            worker.call(KernelRunner.load, *arguments, timeout=self._spec.timeout_for(2 * workload.operand_bytes))
            worker.loaded = workload.identity


def race_kernels(
    spec: DeviceSpec, candidates: Mapping[str, tuple[Workload, tvm.IRModule]], rounds: int, seconds: float = 0
) -> dict[str, Measurement]:
    """Checks scheduled kernels, then times them in turns on one device. One that fails is a row with its cause.

    Quick kernels get more than `rounds`, for up to `seconds`.
    """
    rows: dict[str, Measurement] = {}

    def enter(worker: DeviceWorker[KernelRunner], name: str) -> bool:
        """Whether the worker is still sound."""
        workload, module = candidates[name]
        timeout, tolerance = spec.timeout_for(4 * workload.operand_bytes), FLOAT32.tolerance
        try:
            if worker.loaded != workload.identity:
                worker.loaded, expected = None, worker.call(KernelRunner.reference, workload, timeout=START_SECONDS)
                worker.call(KernelRunner.load, replace(workload, baseline=None), expected, tolerance, timeout=timeout)
                worker.loaded = workload.identity
            rows[name] = Measurement(name, error=worker.call(KernelRunner.enter, module, timeout=timeout))
        except DeviceLost:
            raise
        except WorkerError as error:
            rows[name] = Measurement.of_failure(name, error.cause, str(error))
            return bool(worker.pid) and error.cause != Cause.WRONG
        return True

    def job(worker: DeviceWorker[KernelRunner]) -> bool:
        """After a wrong kernel or a crash, a new worker checks the rest. They race in one that saw neither."""
        untried = [name for name in candidates if name not in rows]
        is_whole_field = not untried or not any(row.status == "ok" for row in rows.values())
        names = untried or [name for name, row in rows.items() if row.status == "ok"]
        if not all(enter(worker, name) for name in names) or not is_whole_field:
            return False
        racing = [rows[name] for name in names if rows[name].status == "ok"]
        times = (
            worker.call(KernelRunner.race, rounds, seconds, timeout=spec.timeout_for() * len(racing) * rounds)
            if racing
            else []
        )
        for row, samples in zip(racing, times, strict=True):
            row.samples_ms = samples
        return True

    while not on_device(spec, KernelRunner, job):
        continue
    return {name: rows[name] for name in candidates}
