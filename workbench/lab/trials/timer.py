"""Builds, checks and times candidate schedules for one kernel, on this machine or on a tracker's free devices."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from multiprocessing import connection
from typing import Any, NamedTuple

import numpy as np
import tvm

from workbench.common.errors import Cause
from workbench.common.host import core_count
from workbench.common.precisions import PRECISIONS
from workbench.common.workers.worker import START_SECONDS, WorkerError
from workbench.lab.devices.device_worker import DeviceLost, DeviceWorker
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.devices.tracker import POLL_SECONDS
from workbench.lab.trials.runner import CUT_SHORT_RATIO, KernelRunner, Workload

MAX_WORKERS = 4
BUILDS_PER_WORKER = 1000  # LLVM's JIT keeps some memory from each build
HOPELESS_SECONDS = 5  # on this CPU, a call is killed once it takes this much longer than twenty of the best
MAX_DEVICES = 16  # as many as a task's share of trials
# A device goes back to the queue this often, so that others get their turn and a hung kernel cannot keep it.
LEASE_SECONDS = 60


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
class Loader:
    """Loads workloads into workers. Each workload's reference outputs are computed once."""

    tolerance: float
    references: dict[int, list[np.ndarray]] = field(default_factory=dict)

    def load(self, worker: DeviceWorker[KernelRunner], workload: Workload) -> None:
        if (key := workload.identity) in worker.loaded:
            return worker.call(KernelRunner.select, key, timeout=START_SECONDS)
        if key not in self.references:
            self.references[key] = worker.call(KernelRunner.reference, workload, timeout=START_SECONDS)
        earlier, worker.loaded, timeout = worker.loaded, {}, worker.spec.timeout_for(4 * workload.operand_bytes)
        held = worker.call(KernelRunner.load, workload, self.references[key], self.tolerance, timeout=timeout)
        worker.loaded = {each: earlier.get(each) for each in held if each != key} | {key: None}


class Baseline(NamedTuple):
    """An earlier candidate that later ones are timed beside, for a workload that has no good schedule of its own."""

    module: tvm.IRModule
    latency_ms: float


class KernelTimer:
    """Builds run side by side. Every other worker is stopped while one candidate is checked and timed."""

    width = 1  # how many candidates it can time at once

    def __init__(self, spec: DeviceSpec, dtype: str = "float32", timeout: float = 30) -> None:
        self._spec, self._timeout = spec, timeout
        self._loader = Loader(PRECISIONS[dtype].tolerance)
        self._workers = [DeviceWorker(spec, KernelRunner) for _ in range(self._worker_count())]
        self._builds = 0
        self.baseline_times: dict[int, float] = {}  # each workload's default latency, which scales its trials
        self.baselines: dict[int, Baseline] = {}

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
        """Yield each candidate's outcome, in order. A worker starts its next build as soon as it has timed its last."""
        self._builds += len(candidates)
        if self._builds > BUILDS_PER_WORKER * len(self._workers):
            self._builds = 0
            self.close()
        outcomes, since = [Outcome() for _ in candidates], time.perf_counter()
        waiting, building = deque(zip(candidates, outcomes, strict=True)), dict[Any, tuple[tvm.IRModule, Outcome]]()

        def keep_busy() -> None:
            for worker in self._workers:
                while waiting and worker not in building:
                    if self._start(worker, workload, *(job := waiting.popleft())):
                        building[worker] = job
                if worker in building:
                    worker.resume()

        try:
            keep_busy()
            for next_outcome in outcomes:
                while next_outcome.latency_ms is None and not next_outcome.cause:
                    ready = connection.wait(list(building), self._timeout)
                    module, outcome = building.pop(worker := next(iter(ready or building)))
                    outcome.build_s = time.perf_counter() - since
                    if ready:
                        self._finish(worker, workload, module, outcome, best_ms)
                    else:
                        worker.close()
                        outcome.fail(WorkerError(Cause.TIMEOUT, f"it was not built within {self._timeout:g} s"))
                    best_ms, since = min(outcome.latency_ms or np.inf, best_ms or np.inf), time.perf_counter()
                    keep_busy()
                yield next_outcome
        finally:
            for worker in building:  # its answer would be taken for the next call's
                worker.close()

    def _worker_count(self) -> int:
        return min(core_count(), MAX_WORKERS)

    def _start(
        self, worker: DeviceWorker[KernelRunner], workload: Workload, module: tvm.IRModule, outcome: Outcome
    ) -> bool:
        try:
            worker.resume()
            worker.attach()
            self._loader.load(worker, workload)
            worker.submit(KernelRunner.build, module)
        except WorkerError as error:
            outcome.fail(error, building=True)
        return not outcome.cause

    def _finish(
        self,
        worker: DeviceWorker[KernelRunner],
        workload: Workload,
        module: tvm.IRModule,
        outcome: Outcome,
        best_ms: float | None,
    ) -> None:
        for each in self._workers:
            each.pause()
        with worker.awake():
            try:
                worker.result(self._timeout)
            except WorkerError as error:
                return outcome.fail(error, building=True)
            self._time(worker, workload, module, outcome, best_ms)

    def _time(
        self,
        worker: DeviceWorker[KernelRunner],
        workload: Workload,
        module: tvm.IRModule,
        outcome: Outcome,
        best_ms: float | None,
    ) -> None:
        started, key, timeout = time.perf_counter(), workload.identity, self._timeout
        if best_ms and np.isfinite(best_ms):
            is_here = self._spec.is_own_cpu and not self._spec.flush_cache
            timeout = min(timeout, HOPELESS_SECONDS + workload.operand_bytes / 1e7 if is_here else np.inf)
            timeout += 20 * best_ms / 1e3
        try:
            if workload.baseline is not None and key not in self.baseline_times:
                self.baseline_times[key] = worker.call(KernelRunner.baseline_ms, timeout=self._spec.timeout_for())
            if (current := self.baselines.get(key)) and current is not worker.loaded[key]:  # another worker found it
                worker.call(KernelRunner.build_baseline, current.module, timeout=START_SECONDS)
                worker.loaded[key] = current
            scale = current.latency_ms if current else self.baseline_times.get(key, 0)
            latency_ms, outcome.run_s, outcome.comment = worker.call(
                KernelRunner.measure, best_ms, scale, timeout=timeout + 20 * scale / 1e3
            )
            # Each change of baseline adds its error to the scale, so only a far better one replaces it.
            current = self.baselines.get(key)
            if workload.baseline is None and (not current or CUT_SHORT_RATIO * latency_ms < current.latency_ms):
                worker.call(KernelRunner.keep_as_baseline, timeout=timeout)
                self.baselines[key] = worker.loaded[key] = Baseline(module, latency_ms)
            outcome.latency_ms = latency_ms
        except DeviceLost:
            raise
        except WorkerError as error:
            outcome.fail(error)
            if error.cause == Cause.WRONG:  # it may have spoilt more than its output
                worker.close()
        outcome.check_s = time.perf_counter() - started - outcome.run_s


@dataclass
class _Job:
    module: tvm.IRModule
    outcome: Future[Outcome] = field(default_factory=Future)
    losses: int = 0  # servers that were lost while it ran


class FleetTimer(KernelTimer):
    """Each device has a worker and a thread. A candidate whose server is lost goes to another."""

    def __init__(self, spec: DeviceSpec, dtype: str, timeout: float) -> None:
        super().__init__(spec, dtype, timeout)
        self._threads, self._asking = ThreadPoolExecutor(MAX_DEVICES), threading.Lock()
        self._done = threading.Event()

    @property
    def width(self) -> int:  # type: ignore[override]
        return len(self._workers)

    def close(self) -> None:
        self._done.set()
        self._threads.shutdown()
        super().close()

    def measure(
        self, workload: Workload, candidates: Sequence[tvm.IRModule], best_ms: float | None = None
    ) -> Iterator[Outcome]:
        jobs, waiting = [_Job(module) for module in candidates], queue.Queue[_Job]()
        for job in jobs:
            waiting.put(job)
        joined = range(self._worker_count() - len(self._workers))
        self._workers += [DeviceWorker(self._spec, KernelRunner) for _ in joined]
        self._done = done = threading.Event()
        lanes = [self._threads.submit(self._serve, each, workload, waiting, best_ms, done) for each in self._workers]
        try:
            for job in jobs:
                while not wait([job.outcome], POLL_SECONDS).done:
                    if all(lane.done() for lane in lanes) and not job.outcome.done():
                        raise next(error for lane in lanes if (error := lane.exception()))
                yield job.outcome.result()
        finally:
            done.set()
            wait(lanes)

    def _worker_count(self) -> int:
        assert self._spec.tracker
        found = self._spec.tracker.queues().get(self._spec.key)
        return min(max(found.total if found else 0, 1), MAX_DEVICES)

    def _serve(
        self,
        worker: DeviceWorker[KernelRunner],
        workload: Workload,
        waiting: "queue.Queue[_Job]",
        best_ms: float | None,
        done: threading.Event,
    ) -> None:
        """Measure waiting candidates on one device until all are done. This runs in the worker's own thread."""
        while not done.is_set():
            if worker.attached_at and time.monotonic() - worker.attached_at > LEASE_SECONDS:
                worker.close()
            if worker.attached_at is None and not self._attach(worker, done):
                continue
            with contextlib.suppress(queue.Empty):
                job = waiting.get(timeout=0.02)
                try:
                    if outcome := self._try(worker, workload, job, best_ms):
                        job.outcome.set_result(outcome)
                finally:
                    if not job.outcome.done():
                        waiting.put(job)

    def _attach(self, worker: DeviceWorker[KernelRunner], done: threading.Event) -> bool:
        """Try to get a device. A run waits in the queue for its first one, and takes more only if they are free."""
        tracker = self._spec.tracker
        assert tracker
        worker.call(KernelRunner.ready, timeout=START_SECONDS)
        with self._asking:
            found, started = tracker.queues().get(self._spec.key), time.monotonic()
            has_one = any(each.attached_at for each in self._workers)
            if not done.is_set() and (not has_one or (found and found.free)):
                seconds, deadline = LEASE_SECONDS + 20 * self._timeout, started + (POLL_SECONDS if has_one else np.inf)
                return worker.attach(seconds, give_up=lambda: done.is_set() or time.monotonic() > deadline)
        done.wait(POLL_SECONDS)
        return False

    def _try(
        self, worker: DeviceWorker[KernelRunner], workload: Workload, job: _Job, best_ms: float | None
    ) -> Outcome | None:
        outcome, started, running = Outcome(), time.perf_counter(), False
        try:
            self._loader.load(worker, workload)
            worker.call(KernelRunner.build, job.module, False, timeout=START_SECONDS)
            worker.call(KernelRunner.upload, timeout=self._timeout)  # apart, since it has its own timeout
            outcome.build_s, running = time.perf_counter() - started, True
            self._time(worker, workload, job.module, outcome, best_ms)
        except DeviceLost as error:
            self._spec.notify(f"A device was lost: {error}")
            job.losses += running
            if job.losses < 2:  # after a second loss, the candidate is the likelier cause
                return None
            outcome.fail(error)
        except WorkerError as error:
            outcome.fail(error, building=True)
        return outcome


def kernel_timer(spec: DeviceSpec, dtype: str = "float32", flush_cache: bool = False) -> KernelTimer:
    spec = replace(spec, flush_cache=flush_cache)
    return FleetTimer(spec, dtype, spec.timeout_for()) if spec.tracker else KernelTimer(spec, dtype)
