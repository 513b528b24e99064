"""What every kernel provides, and the schedule that records each decision as a point in a search space."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import tvm
from tvm import s_tir, tirx

from workbench.checking import Example
from workbench.schedules.blocks import Operand
from workbench.schedules.lowering import PIPELINE
from workbench.targets import Cpu

# Below this many operations, waking other threads costs more than it saves.
PARALLEL_WORK = 16_384

Sketch = Callable[[s_tir.Schedule, Cpu], None]


@dataclass(frozen=True)
class Kernel(ABC):
    """A hashable description of one computation. Equal kernels are built and tuned once."""

    operands: tuple[Operand, ...]  # the last one is the output

    has_rule: ClassVar[bool] = True
    stock_space: ClassVar[bool] = False  # whether TVM's own rules make its search space
    pipeline: ClassVar[str] = PIPELINE

    @property
    @abstractmethod
    def family(self) -> str: ...

    @property
    @abstractmethod
    def signature(self) -> str:
        """The sizes that tell this kernel from others of its family."""

    @property
    def flops(self) -> int:
        """Two for each multiply-add of the direct algorithm. As in PyTorch's counter, nothing else counts."""
        return 0

    @property
    def executed_flops(self) -> int:
        return self.flops

    @abstractmethod
    def workload(self) -> tirx.PrimFunc: ...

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

    def postprocs(self, target: tvm.target.Target) -> list[Any]:
        """MetaSchedule post-processors, which turn down candidates that could not run."""
        return []

    def example(self) -> Example | None:
        """For a kernel that stock TVM cannot run on the CPU, as a reference."""
        return None

    def unscheduled(self) -> s_tir.Schedule:
        return s_tir.Schedule(tvm.IRModule({"main": self.workload()}), seed=1)

    def _sketched(self, sketch: Sketch, cpu: Cpu) -> s_tir.Schedule:
        sketch(sch := self.unscheduled(), cpu)
        return sch


def choose(sch: s_tir.Schedule, candidates: Iterable[int], default: int) -> Any:
    """A tunable integer that is `default` until a search decides otherwise."""
    values = sorted({*candidates, default})
    if len(values) == 1:
        return default
    return sch.sample_categorical(values, [1 / len(values)] * len(values), decision=values.index(default))


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def divisors(size: int, most: int) -> list[int]:
    return [factor for factor in range(1, min(size, most) + 1) if size % factor == 0]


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
