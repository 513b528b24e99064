"""What every kernel provides, and the schedule that records each decision as a point in a search space."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import tvm
from tvm import s_tir, tirx

from workbench.compiler.kernels.blocks import Operand
from workbench.compiler.symbolic import is_fixed
from workbench.runtime.example import Example

Sketch = Callable[[s_tir.Schedule, Any], None]  # applies one loop structure, for a `Cpu` or a `Gpu`


@dataclass(frozen=True)
class Kernel(ABC):
    """A hashable description of one computation. Equal kernels are built and tuned once."""

    operands: tuple[Operand, ...]  # the last one is the output

    has_rule: ClassVar[bool] = True  # whether its default schedule was written for it
    is_fallback: ClassVar[bool] = False
    stock_space: ClassVar[bool] = False  # whether TVM's own rules make its search space
    pipeline: ClassVar[str] = "default"  # the name under which TVM knows the passes that lower it
    unrolls_itself: ClassVar[bool] = False  # whether its schedules do their own unrolling and vectorising

    @property
    @abstractmethod
    def family(self) -> str:
        """The kind of kernel, as profiles name it."""

    @property
    @abstractmethod
    def signature(self) -> str:
        """The sizes that tell this kernel from others of its family."""

    @property
    def flops(self) -> int:
        """Two for each multiply-add of the direct algorithm. As in PyTorch's counter, nothing else counts."""
        return 0

    @property
    def is_own(self) -> bool:
        """Whether a user supplied it."""
        return False

    @property
    def varies(self) -> bool:
        """Whether a size of its operands follows from the call."""
        return not is_fixed(*(each.size for each in self.operands))

    @property
    def needs_little_optimising(self) -> bool:
        """Whether LLVM's higher levels would only take longer. They do move tests of varying sizes out of loops."""
        return self.unrolls_itself and not self.varies

    @property
    def executed_flops(self) -> int:
        return self.flops

    @property
    def operand_bytes(self) -> list[int]:
        """How much of each operand a call reads or writes."""
        return [each.bytes for each in self.operands]

    @abstractmethod
    def workload(self) -> tirx.PrimFunc:
        """Returns the unscheduled TensorIR. Tuning records are keyed on its structural hash."""

    @abstractmethod
    def default(self, target: tvm.target.Target) -> s_tir.Schedule:
        """Returns the schedule that the kernel gets without tuning."""

    def design_spaces(self, target: tvm.target.Target) -> list[s_tir.Schedule]:
        """Schedules whose `sample_*` decisions a search may change, the default first."""
        return [self.default(target)]

    def postprocs(self, target: tvm.target.Target) -> list[Any]:
        """MetaSchedule post-processors, which turn down candidates that could not run."""
        return []

    def example(self) -> Example | None:
        """Returns inputs and reference outputs, if stock TVM cannot run this kernel on the CPU to make them."""
        return None

    def unscheduled(self) -> s_tir.Schedule:
        return s_tir.Schedule(tvm.IRModule({"main": self.workload()}), seed=1)


@dataclass(frozen=True)
class SketchedKernel(Kernel):
    """A kernel whose rules give both its default schedule and its search space.

    A subclass overrides `schedule`, or `sketches` if it has several loop structures. One whose workload is written as
    finished loops overrides neither.
    """

    @abstractmethod
    def hardware(self, target: tvm.target.Target) -> Any:
        """Returns the `Cpu` or `Gpu` that the rules are given."""

    def schedule(self, sch: s_tir.Schedule, hardware: Any, /) -> None:
        """Applies the default schedule, and takes each tunable decision through `choose`."""

    def sketches(self, hardware: Any, /) -> Sequence[Sketch]:
        """Returns every loop structure that is worth searching, the default first."""
        return [self.schedule]

    def default(self, target: tvm.target.Target) -> s_tir.Schedule:
        return next(self._sketched(target))

    def design_spaces(self, target: tvm.target.Target) -> list[s_tir.Schedule]:
        return list(self._sketched(target))

    def _sketched(self, target: tvm.target.Target) -> Iterator[s_tir.Schedule]:
        hardware = self.hardware(target)
        for sketch in self.sketches(hardware):
            sch = self.unscheduled()
            sketch(sch, hardware)
            yield sch


def choose(sch: s_tir.Schedule, candidates: Iterable[int], default: int) -> Any:
    """Returns a tunable integer, which is `default` until a search decides otherwise."""
    values = sorted({*candidates, default})
    if len(values) == 1:
        return default
    return sch.sample_categorical(values, [1 / len(values)] * len(values), decision=values.index(default))


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def divisors(size: int, most: int) -> list[int]:
    """Returns the factors up to `most`. Of a size that varies, they are those that always divide it."""
    return [factor for factor in range(1, (min(size, most) if is_fixed(size) else most) + 1) if size % factor == 0]


def as_register_tile(sch: s_tir.Schedule, loops: Sequence[Any]) -> None:
    """Unrolls these loops and vectorises the last."""
    for loop in loops[:-1]:
        sch.unroll(loop)
    sch.vectorize(loops[-1])


def compute_in(sch: s_tir.Schedule, block: Any, loop: Any, scope: str = "") -> list[Any]:
    """Moves a stage under `loop` and its result into `scope`, and returns its own loops."""
    if scope:  # first, since on a GPU it decides whether the stage serves one thread or all
        sch.set_scope(block, 0, scope)
    sch.compute_at(block, loop, preserve_unit_loops=True)
    return list(sch.get_loops(block))[-len(sch.get(block).iter_vars) :]
