"""What the CPU kernels share."""

import math
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import s_tir

from workbench.compiler.kernels.kernel import SketchedKernel, ceil_div, choose
from workbench.compiler.targets.cpu import Cpu

PIPELINE = "workbench"  # exports store this name. `compiler/pipelines.py` registers its passes
# Below this many operations, waking other threads costs more than it saves.
PARALLEL_WORK = 16_384


@dataclass(frozen=True)
class CpuKernel(SketchedKernel):
    pipeline = PIPELINE
    unrolls_itself = True

    def hardware(self, target: tvm.target.Target) -> Cpu:
        cpu = Cpu.of(target)
        return replace(cpu, registers=cpu.registers - self.spare_registers(cpu))

    def spare_registers(self, cpu: Cpu) -> int:
        """Returns how many registers its inner loop needs beside a tile's sums, weights and data."""
        return 0


def choose_block(sch: s_tir.Schedule, count: int, default: int, most: float = math.inf) -> Any:
    """Returns a tunable size that cuts `count` items into near-equal blocks. The candidates follow a log scale."""
    steps = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]
    sizes = {min(step, count) for step in steps} | {ceil_div(count, step) for step in steps}
    return choose(sch, [size for size in sizes if size <= most], default)


def even_block(count: int, most: int, multiple: int = 1) -> int:
    """Returns a size of at most `most` that cuts the items into near-equal blocks, a multiple of `multiple` of them."""
    return ceil_div(count, ceil_div(ceil_div(count, max(most, 1)), multiple) * multiple)


def compute_locally(sch: s_tir.Schedule, name: str, loop: Any, axes: int) -> list[Any]:
    """Moves a stage under `loop`, into registers or the stack, and returns its innermost `axes` loops."""
    block = sch.get_sblock(name)
    sch.compute_at(block, loop, preserve_unit_loops=True)
    sch.set_scope(block, 0, "local")
    return list(sch.get_loops(block))[-axes:]
