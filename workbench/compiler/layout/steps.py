"""One kernel call while it is being put together, and after."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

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


def joined(parts: Sequence[Step], kernel: Callable[[tuple[Operand, ...], tuple[tuple[int, ...], ...]], Kernel]) -> Step:
    """One call in place of several, of which only the last has a result that others read.

    `kernel` takes its operands, and the numbers of each part's inputs among those and then the parts' results.
    """
    between = [part.outputs[0] for part in parts[:-1]]
    inputs = list(dict.fromkeys(view for part in parts for view in part.inputs if view not in between))
    views = [*inputs, *parts[-1].outputs]
    operands = tuple(Operand(view.storage.size, view.storage.dtype) for view in views)
    numbers = tuple(tuple([*views, *between].index(view) for view in part.inputs) for part in parts)
    layers = tuple(dict.fromkeys(layer for part in parts for layer in part.layers))
    return Step(kernel(operands, numbers), inputs, parts[-1].outputs, layers, outer_shapes(parts))


def outer_shapes(parts: Sequence[Step]) -> str:
    return f"{parts[0].shapes.partition(' -> ')[0]} -> {parts[-1].shapes.partition(' -> ')[2]}"


class Arguments:
    """Numbers the storages that a kernel reads. The output is always last."""

    def __init__(self) -> None:
        self.inputs: list[Storage] = []

    def add(self, view: View) -> None:
        """Give `view` the next number, for kernels that expect their data and weights first."""
        self.inputs.append(view.storage)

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
