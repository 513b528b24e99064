"""A parallel, vectorised schedule for any TensorIR function that has no rule of its own."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from workbench.compiler.ir import constant_size
from workbench.compiler.kernels.cpu.kernel import PARALLEL_WORK, CpuKernel
from workbench.compiler.kernels.function import FunctionKernel, has_blocks
from workbench.compiler.kernels.kernel import choose, divisors
from workbench.compiler.targets.cpu import Cpu


@dataclass(frozen=True)
class Fallback(CpuKernel, FunctionKernel):
    is_fallback = True
    stock_space = False
    unrolls_itself = False

    def schedule(self, sch: s_tir.Schedule, cpu: Cpu) -> None:
        if self.is_own or not has_blocks(self.function):
            return
        for block in sch.get_child_blocks(sch.get_sblock("root")):
            # TVM refuses a step that it cannot prove safe, and the block is then correct as it stands.
            with contextlib.suppress(s_tir.ScheduleError):
                schedule_block(sch, block, cpu)


def schedule_block(sch: s_tir.Schedule, block: Any, cpu: Cpu) -> None:
    loops, axes = list(sch.get_loops(block)), sch.get(block).iter_vars
    sizes = [constant_size(sch.get(loop).extent) for loop in loops]
    if len(loops) != len(axes) or any(sch.get(loop).kind != tirx.ForKind.SERIAL for loop in loops):
        return
    if any(size is None and axis.iter_type == tirx.IterVar.CommReduce for size, axis in zip(sizes, axes, strict=True)):
        sch.decompose_reduction(block, loops[0])  # a sum starts in its first step, and this one may have none
        return
    spatial = [i for i, axis in enumerate(axes) if axis.iter_type == tirx.IterVar.DataPar and sizes[i] != 1]
    reductions = [loop for loop, axis in zip(loops, axes, strict=True) if axis.iter_type == tirx.IterVar.CommReduce]
    if not spatial or any(axis.iter_type == tirx.IterVar.Opaque for axis in axes):
        return
    outer = [loops[i] for i in spatial]
    widths = divisors(sizes[spatial[-1]] or 1, 2 * cpu.lanes)
    width = max(widths, key=lambda size: (size % cpu.lanes == 0, size))
    outer[-1], lane = sch.split(outer[-1], [None, choose(sch, widths, width)])
    units = [loop for i, loop in enumerate(loops) if sizes[i] == 1 and axes[i].iter_type == tirx.IterVar.DataPar]
    sch.reorder(*units, *outer, *reductions, lane)
    if cpu.threads > 1 and math.prod(size or PARALLEL_WORK for size in sizes) >= PARALLEL_WORK:
        sch.parallel(sch.fuse(*outer[: max(len(outer) - 1, 1)]))
    sch.vectorize(lane)
