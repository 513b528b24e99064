"""Checks scheduled kernels, and times them in turns on one device."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import tvm

from workbench.common.errors import Cause
from workbench.common.precisions import PRECISIONS
from workbench.common.workers.worker import WorkerError
from workbench.lab.devices.device_worker import DeviceLost, DeviceWorker, on_device
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.timing.results import Measurement
from workbench.lab.trials.runner import KernelRunner, Workload
from workbench.lab.trials.timer import Loader

Heat = Mapping[str, tuple[Workload, tvm.IRModule]]  # kernels that take turns with each other, by name


def race_kernels(spec: DeviceSpec, candidates: Heat, rounds: int, seconds: float = 0) -> dict[str, Measurement]:
    """A kernel that fails gets a row with the cause. Fast kernels get more than `rounds`, for up to `seconds`."""
    return race_heats(spec, [candidates], rounds, seconds)[0]


def race_heats(
    spec: DeviceSpec, heats: Sequence[Heat], rounds: int, seconds: float = 0, dtype: str = "float32"
) -> list[dict[str, Measurement]]:
    """As `race_kernels`, for one heat after another in the same worker."""
    results: list[dict[str, Measurement]] = []
    rows: dict[str, Measurement] = {}  # of the heat that is under way
    loader = Loader(PRECISIONS[dtype].tolerance)

    def job(worker: DeviceWorker[KernelRunner]) -> None:
        """Return early after a wrong kernel or a crash, since a race needs a worker that saw neither."""
        for heat in heats[len(results) :]:
            entered = []
            # Those not yet checked come first. Schedules of one workload follow each other, and share its operands.
            for name in sorted(heat, key=lambda name: (name in rows, heat[name][0].identity)):
                if name in rows and rows[name].status != "ok":
                    continue
                workload, module = heat[name]
                try:
                    loader.load(worker, replace(workload, baseline=None))
                    timeout = spec.timeout_for(4 * workload.operand_bytes)
                    rows[name] = Measurement(name, error=worker.call(KernelRunner.enter, module, timeout=timeout))
                    entered.append(rows[name])
                except DeviceLost:
                    raise
                except WorkerError as failure:
                    rows[name] = Measurement.of_failure(name, failure.cause, str(failure))
                    if not worker.pid or failure.cause == Cause.WRONG:
                        return
            if entered:
                timeout = spec.timeout_for() * len(entered) * rounds
                times = worker.call(KernelRunner.race, rounds, seconds, timeout=timeout)
                for row, samples in zip(entered, times, strict=True):
                    row.samples_ms = samples
            results.append({name: rows.pop(name) for name in heat})

    while len(results) < len(heats):
        on_device(spec, KernelRunner, job)
    return results
