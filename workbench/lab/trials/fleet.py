"""Times candidates on all of a tracker's free devices at once."""

import contextlib
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import tvm

from workbench.common.workers.worker import START_SECONDS, WorkerError
from workbench.lab.devices.device_worker import DeviceLost, DeviceWorker
from workbench.lab.devices.rpc.tracker import POLL_SECONDS
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.trials.runner import KernelRunner, Workload
from workbench.lab.trials.timer import KernelTimer, Outcome

MAX_DEVICES = 16  # as many as a task's share of trials
# A device goes back to the queue this often, so that others get their turn and a hung kernel cannot keep it.
LEASE_SECONDS = 60


@dataclass
class _Job:
    module: tvm.IRModule
    outcome: Future[Outcome] = field(default_factory=Future)
    losses: int = 0  # servers that were lost while it ran


def kernel_timer(spec: DeviceSpec, dtype: str = "float32", flush_cache: bool = False) -> KernelTimer:
    if spec.tracker:
        return FleetTimer(spec, dtype, flush_cache, spec.timeout_for())
    return KernelTimer(spec, dtype, flush_cache)


class FleetTimer(KernelTimer):
    """Each device has a worker and a thread. A candidate whose server is lost goes to another."""

    def __init__(self, spec: DeviceSpec, dtype: str, flush_cache: bool, timeout: float) -> None:
        super().__init__(spec, dtype, flush_cache, timeout)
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
        self._workers += [DeviceWorker(self._spec, KernelRunner, self._flush_cache) for _ in joined]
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
                worker.release()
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
                impatient = lambda: done.is_set() or (has_one and time.monotonic() - started > POLL_SECONDS)  # noqa: E731
                return worker.attach(LEASE_SECONDS + 20 * self._timeout, impatient)
        done.wait(POLL_SECONDS)
        return False

    def _try(
        self, worker: DeviceWorker[KernelRunner], workload: Workload, job: _Job, best_ms: float | None
    ) -> Outcome | None:
        outcome, started, running = Outcome(), time.perf_counter(), False
        try:
            self._loader.load(worker, workload)
            worker.call(KernelRunner.build, job.module, timeout=START_SECONDS)
            worker.call(KernelRunner.upload, timeout=self._timeout)
            outcome.build_s, running = time.perf_counter() - started, True
            self._time(worker, workload, outcome, best_ms)
        except DeviceLost as error:
            self._spec.notify(f"A device was lost: {error}")
            job.losses += running
            if job.losses < 2:  # after a second loss, the candidate is the likelier cause
                return None
            outcome.fail(error)
        except WorkerError as error:
            outcome.fail(error, building=True)
        return outcome
