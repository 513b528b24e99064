"""Builds, checks and times candidate schedules for one kernel, in warm workers on this machine."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tvm

from workbench.checking import TOLERANCES
from workbench.devices.bench import Bench, Workload
from workbench.devices.places import DeviceLost, DeviceWorker, Place, on_device
from workbench.devices.worker import START_SECONDS, WorkerError
from workbench.host import usable_cpus
from workbench.results import Measurement

MOST_WORKERS = 4
BUILDS_PER_WORKER = 400  # LLVM's JIT keeps some memory from each build


@dataclass
class Outcome:
    latency_ms: float | None = None
    cause: str = ""  # of a failure: build, wrong, limit, crash, timeout or error
    comment: str = ""
    build_s: float = 0.0
    check_s: float = 0.0
    run_s: float = 0.0

    def fail(self, error: WorkerError, building: bool = False) -> None:
        self.cause, self.comment = "build" if building and error.cause == "error" else error.cause, str(error)


class KernelTimer:
    """Builds run side by side. Every other worker is stopped while one candidate is checked and timed."""

    width = 1  # how many candidates it can time at once

    def __init__(self, place: Place, dtype: str = "float32", flush_cache: bool = False, timeout: float = 30) -> None:
        self._place, self._tolerance, self._flush_cache, self._timeout = place, TOLERANCES[dtype], flush_cache, timeout
        self._workers = [DeviceWorker(place, Bench, flush_cache) for _ in range(self._worker_count())]
        self._builds = 0
        self._yardsticks: dict[int, float] = {}
        self._references: dict[int, list[np.ndarray]] = {}

    def warm_up(self) -> None:
        """Wait for the workers' imports, which the first of several searches would otherwise pay for."""
        for worker in self._workers:
            worker.start()
        for worker in self._workers:
            worker.call("ready", timeout=START_SECONDS)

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
        return min(len(usable_cpus()), MOST_WORKERS)

    def _build(self, workload: Workload, pairs: list[tuple[DeviceWorker, tvm.IRModule]]) -> list[Outcome]:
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
                        worker.attach()
                        self._load(worker, workload)
                        worker.submit("build", module)
                    elif not outcome.cause:
                        worker.result(self._timeout)
                except WorkerError as error:
                    outcome.fail(error, building=True)
        for worker in self._workers:
            worker.pause()
        for outcome in outcomes:
            outcome.build_s = (time.perf_counter() - started) / len(pairs)
        return outcomes

    def _time(self, worker: DeviceWorker, workload: Workload, outcome: Outcome, best_ms: float | None) -> None:
        started, timeout = time.perf_counter(), self._timeout + 20 * (best_ms or 0) / 1e3
        try:
            if workload.identity not in self._yardsticks:
                self._yardsticks[workload.identity] = worker.call("yardstick_ms", timeout=self._place.patience())
            if not self._place.tracker:
                worker.call("upload", timeout=timeout)
            measured = worker.call("measure", best_ms, self._yardsticks[workload.identity], timeout=timeout)
            outcome.latency_ms, outcome.run_s, outcome.comment = measured
        except DeviceLost:
            raise
        except WorkerError as error:
            outcome.fail(error)
        outcome.check_s = time.perf_counter() - started - outcome.run_s

    def _load(self, worker: DeviceWorker, workload: Workload) -> None:
        if worker.loaded != workload.identity:
            if workload.identity not in self._references:
                self._references[workload.identity] = worker.call("reference", workload, timeout=START_SECONDS)
            arguments = workload, self._references[workload.identity], self._tolerance
            worker.loaded = None
            worker.call("load", *arguments, timeout=self._place.patience(2 * workload.operand_bytes))
            worker.loaded = workload.identity


def race_kernels(
    place: Place, entrants: Mapping[str, tuple[Workload, tvm.IRModule]], rounds: int, dtype: str = "float32"
) -> dict[str, Measurement]:
    """Checks scheduled kernels, then times them in turns on one device. One that fails is a row with its cause."""
    failed: dict[str, Measurement] = {}

    def job(worker: DeviceWorker) -> dict[str, Measurement] | None:
        rows = {}
        for name, (workload, module) in entrants.items():
            if name in failed:
                continue
            patience = place.patience(4 * workload.operand_bytes)
            try:
                if worker.loaded != workload.identity:
                    worker.loaded, expected = None, worker.call("reference", workload, timeout=START_SECONDS)
                    worker.call(
                        "load", replace(workload, yardstick=None), expected, TOLERANCES[dtype], timeout=patience
                    )
                    worker.loaded = workload.identity
                rows[name] = Measurement(name, error=worker.call("enter", module, timeout=patience))
            except DeviceLost:
                raise
            except WorkerError as error:
                failed[name] = Measurement(name, "skipped" if error.cause == "limit" else "failed", comment=str(error))
                if not worker.pid:  # the others died with it
                    return None
        times = worker.call("race", rounds, timeout=place.patience() * len(rows) * rounds) if rows else []
        for row, samples in zip(rows.values(), times, strict=True):
            row.samples_ms = list(samples)
        return rows

    while (rows := on_device(place, Bench, job)) is None:
        continue
    return {name: (rows | failed)[name] for name in entrants}
