"""What the CPU kernels share."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir

from workbench.compiler.kernels.kernel import Kernel, ceil_div
from workbench.compiler.targets.cpu import Cpu

PIPELINE = "workbench"  # exports store this name. `compiler/pipelines.py` registers its passes
# Below this many operations, waking other threads costs more than it saves.
PARALLEL_WORK = 16_384
Sketch = Callable[[s_tir.Schedule, Cpu], None]


@dataclass(frozen=True)
class CpuKernel(Kernel):
    """A kernel whose one rule gives both its default schedule and its search space."""

    pipeline = PIPELINE

    @abstractmethod
    def schedule(self, sch: s_tir.Schedule, cpu: Cpu) -> None:
        """Apply the default schedule, taking each tunable decision through `choose`."""

    def sketches(self, cpu: Cpu) -> Sequence[Sketch]:
        """Every loop structure worth searching, the default first."""
        return [self.schedule]

    def default(self, target: tvm.target.Target) -> s_tir.Schedule:
        return self._sketched(self.schedule, Cpu.of(target))

    def design_spaces(self, target: tvm.target.Target) -> list[s_tir.Schedule]:
        cpu = Cpu.of(target)
        return [self._sketched(sketch, cpu) for sketch in self.sketches(cpu)]

    def _sketched(self, sketch: Sketch, cpu: Cpu) -> s_tir.Schedule:
        sketch(sch := self.unscheduled(), cpu)
        return sch


def block_sizes(count: int) -> list[int]:
    """Sizes that cut `count` items into near-equal blocks, roughly evenly spaced on a log scale."""
    steps = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]
    return sorted({min(step, count) for step in steps} | {ceil_div(count, step) for step in steps})


def even_block(count: int, most: int, multiple: int = 1) -> int:
    """The size of near-equal blocks of at most `most` items, whose number is a multiple of `multiple`."""
    return ceil_div(count, ceil_div(ceil_div(count, max(most, 1)), multiple) * multiple)


def as_register_tile(sch: s_tir.Schedule, loops: Sequence[Any]) -> None:
    """Unroll these loops and vectorise the last."""
    for loop in loops[:-1]:
        sch.unroll(loop)
    sch.vectorize(loops[-1])


def compute_locally(sch: s_tir.Schedule, name: str, loop: Any, axes: int) -> list[Any]:
    """Move a stage under `loop`, into registers or the stack. Returns its own `axes` loops."""
    block = sch.get_sblock(name)
    sch.compute_at(block, loop, preserve_unit_loops=True)
    sch.set_scope(block, 0, "local")
    return list(sch.get_loops(block))[-axes:]
