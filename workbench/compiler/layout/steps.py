"""One kernel call while it is being put together, and after."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.compiler.kernels.access import Access
from workbench.compiler.kernels.blocks import Operand
from workbench.compiler.kernels.expressions import Formula, Load, Scalar, Store
from workbench.compiler.kernels.kernel import Kernel
from workbench.compiler.layout.views import Storage, View


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    inputs: list[View]  # each a whole storage, in the shape that the kernel declares
    outputs: list[View]
    layers: tuple[str, ...]
    shapes: str


@dataclass(frozen=True)
class Steps:
    """A graph as kernel calls."""

    inputs: list[View]
    calls: list[Step]
    outputs: list[View]

    def __str__(self) -> str:
        lines = (f"{each.kernel.family}({each.shapes})  # {', '.join(each.layers)}\n" for each in self.calls)
        return "".join(lines)


@dataclass(frozen=True)
class Guard:
    """A second kernel, which corrects parts of the first one's result. It has the same operands but for its weights."""

    weights: View
    kernel: Callable[[tuple[Operand, ...], Any], Kernel]  # from its operands and the first kernel


@dataclass(frozen=True)
class Anchor:
    """The kernel at the head of a group. It is made last, from its operands and the store that holds its epilogue."""

    order: Sequence[int]  # of the result's axes in memory
    kernel: Callable[[tuple[Operand, ...], Store], Kernel]
    guard: Guard | None = None


class Arguments:
    """Numbers the storages that a kernel reads. The output is always last."""

    def __init__(self) -> None:
        self.inputs: list[Storage] = []

    def add(self, *views: View) -> None:
        """Gives these views the next numbers, for kernels that expect their data and weights first."""
        self.inputs += [view.storage for view in views]

    def access(self, view: View, order: Iterable[int]) -> Access:
        if view.storage not in self.inputs:
            self.add(view)
        return Access(self.inputs.index(view.storage), view.dims(order), view.start)

    def load(self, view: View, order: Iterable[int], dtype: str) -> Formula:
        if view.storage.data is not None and view.storage.size == 1 and _is_plain(view.storage.data.item()):
            return Scalar(view.storage.data.item(), dtype)
        return Load(self.access(view, order), dtype)

    def operands(self, output: View) -> tuple[Operand, ...]:
        return tuple(Operand(storage.size, storage.dtype) for storage in (*self.inputs, output.storage))

    def step(self, kernel: Kernel, output: View, layers: Iterable[str], shapes: str) -> Step:
        *inputs, flat = (View(storage, (storage.size,), (1,)) for storage in (*self.inputs, output.storage))
        return Step(kernel, inputs, [flat], tuple(dict.fromkeys(layers)), shapes)


def _is_plain(number: float) -> bool:
    """Kernels are told apart by equality, for which -0.0 is 0.0. TVM's literals also stop at 63 bits."""
    return str(number) != "-0.0" and not (isinstance(number, int) and abs(number) >= 2**63)


def store_to(target: View, order: Iterable[int], formula: Formula) -> Store:
    return Store(formula, Access(-1, target.dims(order), target.start))
