"""What the benchmarks of search share: tasks, a timer, and fresh timings of the schedules that were found."""

import contextlib
from collections.abc import Iterable

import numpy as np
import pandas as pd

from workbench.compiler.backends.stock import StockSpaceBackend
from workbench.compiler.plan import Plan
from workbench.compiler.records.database import Record
from workbench.compiler.spaces.tasks import Task, extract_tasks
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.compiling import Settings, plan_of
from workbench.frontend.models.catalog import load_model
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.trials.races import race_kernels
from workbench.lab.trials.timer import KernelTimer

STOCK = "stock/"


def plan_for(model: str) -> Plan:
    """Plan a model for one thread, in TVM's own space if its name begins with STOCK."""
    settings = Settings(resolve_target(threads=1), backend=StockSpaceBackend() if model.startswith(STOCK) else None)
    return plan_of(load_model(model.removeprefix(STOCK)), settings)


def main_task(operator: str) -> Task:
    return max(extract_tasks(plan_for(operator)).values(), key=lambda task: task.kernel.flops)


def timer_for(task: Task) -> contextlib.closing[KernelTimer]:
    return contextlib.closing(KernelTimer(DeviceSpec(str(task.target))))


def measure_afresh(task: Task, records: Iterable[Record], races: int, rounds: int) -> pd.DataFrame:
    """Return milliseconds, with a row for each trace and a column for each process, since memory layout matters."""
    modules = {record.trace: record.schedule(task).mod for record in records}
    candidates = {str(number): (task.workload, module) for number, module in enumerate(modules.values())}
    columns = []
    for _ in range(races):
        rows = race_kernels(DeviceSpec(str(task.target)), candidates, rounds)
        times = np.array([row.samples_ms for row in rows.values()])
        # Each round is divided by its own median, which cancels the drift between rounds.
        columns.append((np.median(times / np.median(times, axis=0), axis=1), np.median(times)))
    shares, scales = zip(*columns, strict=True)
    return pd.DataFrame(np.transpose(shares) * np.median(scales), index=list(modules))
