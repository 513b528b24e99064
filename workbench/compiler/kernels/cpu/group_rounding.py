"""Rounds a product's data to 8 bits at run time, with a scale for each group."""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from workbench.common.precisions import GROUP
from workbench.compiler.kernels.access import Dims, extent, offset
from workbench.compiler.kernels.cpu.dots import GROUP_WORDS, STEP_WORDS
from workbench.compiler.kernels.cpu.kernel import PARALLEL_WORK, CpuKernel
from workbench.compiler.kernels.expressions import cast
from workbench.compiler.kernels.loop_writer import LoopWriter
from workbench.compiler.symbolic import most
from workbench.compiler.targets.cpu import Cpu

LARGEST_STEP = 127
MAGNITUDE = 0x7FFFFFFF  # as whole numbers, these bits of floats are in their order, with NaN last
SMALLEST = int(np.float32(1e-35).view("int32"))  # of a group's largest value, so that its reciprocal is finite


@dataclass(frozen=True)
class GroupRounding(CpuKernel):
    """Its result is what a `GroupDot` reads, as [row, group, word]. A NaN or infinity goes into its group's scale."""

    start: int
    rows: Dims
    groups: int  # in each row, whose values are adjacent
    sum_factor: int
    cpu: Cpu

    family = "rounding"

    @property
    def signature(self) -> str:
        return f"{extent(self.rows)}x{self.groups * GROUP}"

    def workload(self) -> tirx.PrimFunc:
        code, lanes, rows = LoopWriter(self.operands), self.cpu.lanes, extent(self.rows)
        (data, result), tile = code.buffers, {"vector": GROUP // lanes, "lane": lanes}
        is_parallel = self.cpu.threads > 1 and most(rows) * self.groups * GROUP > PARALLEL_WORK
        with code.jobs("row", rows, is_parallel) as row, code.loop("group", self.groups) as group:
            source, target = (
                self.start + offset(self.rows, row) + group * GROUP,
                (row * self.groups + group) * GROUP_WORDS,
            )
            largest, total = (code.allocate(name, (lanes,), "int32") for name in ("largest", "total"))
            steps, whole = code.allocate("steps", (GROUP,), "int8"), code.allocate("whole", (lanes,), "int32")
            code.fill(largest, {"lane": lanes}, SMALLEST)
            code.fill(total, {"lane": lanes})
            with code.register_tile(tile) as (vector, lane):
                bits = tirx.reinterpret("int32", cast(data[source + vector * lanes + lane], "float32"))
                code.accumulate(largest, [lane], bits & MAGNITUDE, tirx.max)
            code.combine_lanes(largest, lanes, tirx.max)
            size = tirx.reinterpret("float32", largest[0])
            with code.register_tile(tile) as (vector, lane):
                scaled = cast(data[source + vector * lanes + lane], "float32") * (LARGEST_STEP / size)
                code.assign(whole, [lane], tirx.call_llvm_pure_intrin("int32", "llvm.lrint", scaled))
                code.assign(steps, [vector * lanes + lane], cast(whole[lane], "int8"))
                code.accumulate(total, [lane], whole[lane])
            code.combine_lanes(total, lanes, tirx.Add)
            words, scale = (
                tirx.reinterpret(f"float32x{STEP_WORDS}", steps[tirx.Ramp(0, 1, GROUP)]),
                size * (1 / LARGEST_STEP),
            )
            code.assign(result, [tirx.Ramp(target, 1, STEP_WORDS)], words)
            code.assign(result, [target + STEP_WORDS], scale)
            code.assign(result, [target + STEP_WORDS + 1], cast(total[0] * self.sum_factor, "float32") * scale)
        return code.function()
