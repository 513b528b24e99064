"""Builds, checks and times candidate schedules for one kernel, in warm workers on this machine."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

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
    """The result of one trial: a latency, or the cause of its failure."""

    latency_ms: float | None = None
    cause: Cause | None = None
    comment: str = ""
    build_s: float = 0.0
    check_s: float = 0.0
    run_s: float = 0.0

    def fail(self, error: WorkerError, building: bool = False) -> None:
        self.cause, self.comment = Cause.BUILD if building and error.cause == Cause.ERROR else error.cause, str(error)


@dataclass
class _Loader:
    """Loads workloads into workers. Each workload's reference outputs are computed once."""

    tolerance: float
    references: dict[int, list[np.ndarray]] = field(default_factory=dict)

    def load(self, worker: DeviceWorker[KernelRunner], workload: Workload) -> None:
        if worker.loaded != (key := workload.identity):
            if key not in self.references:
                self.references[key] = worker.call(KernelRunner.reference, workload, timeout=START_SECONDS)
            worker.loaded, timeout = None, worker.spec.timeout_for(4 * workload.operand_bytes)
            worker.call(KernelRunner.load, workload, self.references[key], self.tolerance, timeout=timeout)
            worker.loaded = key


class KernelTimer:
    """Builds run side by side. Every other worker is stopped while one candidate is checked and timed."""

    width = 1  # how many candidates it can time at once

    def __init__(
        self, spec: DeviceSpec, dtype: str = "float32", flush_cache: bool = False, timeout: float = 30
    ) -> None:
        self._spec, self._flush_cache, self._timeout = spec, flush_cache, timeout
        self._loader = _Loader(PRECISIONS[dtype].tolerance)
        self._workers = [DeviceWorker(spec, KernelRunner, flush_cache) for _ in range(self._worker_count())]
        self._builds = 0
        self.baseline_times: dict[int, float] = {}  # each workload's default latency, which scales its trials

    def warm_up(self) -> None:
        """Wait for the workers' imports, which the first of several searches would otherwise pay for."""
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
        for (worker, module), outcome in zip(pairs, outcomes, strict=True):
            try:
                worker.resume()
                worker.attach()
                self._loader.load(worker, workload)
                worker.submit(KernelRunner.build, module)
            except WorkerError as error:
                outcome.fail(error, building=True)
        for (worker, _), outcome in zip(pairs, outcomes, strict=True):
            try:
                if not outcome.cause:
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
            if (key := workload.identity) not in self.baseline_times:
                self.baseline_times[key] = worker.call(KernelRunner.baseline_ms, timeout=self._spec.timeout_for())
            if not self._spec.tracker:
                worker.call(KernelRunner.upload, timeout=timeout)
            measured = worker.call(KernelRunner.measure, best_ms, self.baseline_times[key], timeout=timeout)
            outcome.latency_ms, outcome.run_s, outcome.comment = measured
        except DeviceLost:
            raise
        except WorkerError as error:
            outcome.fail(error)
            if error.cause == Cause.WRONG:  # it may have spoilt more than its output
                worker.close()
        outcome.check_s = time.perf_counter() - started - outcome.run_s


def race_kernels(
    spec: DeviceSpec, candidates: Mapping[str, tuple[Workload, tvm.IRModule]], rounds: int, seconds: float = 0
) -> dict[str, Measurement]:
    """Check scheduled kernels, then time them in turns on one device. One that fails gets a row with the cause.

    Fast kernels get more than `rounds`, for up to `seconds`.
    """
    rows: dict[str, Measurement] = {}
    loader = _Loader(FLOAT32.tolerance)

    def job(worker: DeviceWorker[KernelRunner]) -> bool:
        """Return False after a wrong kernel or a crash, since the race needs a worker that saw neither."""
        entered = []
        # Those not yet checked come first. Schedules of one workload follow each other, and share its operands.
        for name in sorted(candidates, key=lambda name: (name in rows, candidates[name][0].identity)):
            if name in rows and rows[name].status != "ok":
                continue
            workload, module = candidates[name]
            try:
                loader.load(worker, replace(workload, baseline=None))
                error = worker.call(KernelRunner.enter, module, timeout=spec.timeout_for(4 * workload.operand_bytes))
                rows[name] = Measurement(name, error=error)
                entered.append(rows[name])
            except DeviceLost:
                raise
            except WorkerError as failure:
                rows[name] = Measurement.of_failure(name, failure.cause, str(failure))
                if not worker.pid or failure.cause == Cause.WRONG:
                    return False
        if entered:
            times = worker.call(KernelRunner.race, rounds, seconds, timeout=spec.timeout_for() * len(entered) * rounds)
            for row, samples in zip(entered, times, strict=True):
                row.samples_ms = samples
        return True

    while not on_device(spec, KernelRunner, job):
        continue
    return {name: rows[name] for name in candidates}
