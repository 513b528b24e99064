"""A task with one of its schedules: what can be asked of it without running it."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import tvm
from tvm import s_tir

from workbench.compiler.spaces.tasks import Task
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.own_kernels import inner_loop
from workbench.lab.own_kernels.source import generated, marked
from workbench.lab.timing.results import Measurement
from workbench.lab.trials.timer import race_kernels
from workbench.runtime.targets import is_gpu, is_hexagon


@dataclass(eq=False, repr=False)
class Scheduled:
    task: Task
    sch: s_tir.Schedule

    @property
    def target(self) -> tvm.target.Target:
        return self.task.target

    @property
    def flops(self) -> int:
        return self.task.kernel.flops

    @property
    def bytes(self) -> int:
        """Of its inputs and outputs, each counted once."""
        return sum(math.prod(map(int, each.shape)) * each.dtype.itemsize for each in self.task.module["main"].params)

    def script(self) -> str:
        """Its scheduled TensorIR."""
        return self.sch.mod["main"].script()

    def source(self) -> str:
        """Its assembly, or its code for a GPU. It needs no device."""
        return self._source

    @functools.cached_property
    def inner_loop(self) -> inner_loop.InnerLoop | None:
        """The innermost loop that does most work. None for a GPU, and for code without a loop."""
        if is_gpu(self.target):
            return None
        with_work = marked(self.sch.mod, str(self.target), self.task.kernel.pipeline)
        return inner_loop.inner_loop(self.source(), is_hexagon(self.target), with_work)

    @functools.cached_property
    def _source(self) -> str:
        return generated(self.sch.mod, str(self.target), self.task.kernel.pipeline)


def race_scheduled(spec: DeviceSpec, kernels: Mapping[str, Scheduled], rounds: int) -> dict[str, Measurement]:
    """Checks them, and times them in turns in one process. Schedules of one task share their operands."""
    ordered = sorted(kernels.items(), key=lambda item: item[1].task.identity)
    rows = race_kernels(spec, {name: (each.task.workload, each.sch.mod) for name, each in ordered}, rounds)
    return {name: rows[name] for name in kernels}
