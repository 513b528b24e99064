"""Kernel calls: how one is put together, and how several are joined into one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.compiler.kernels.access import Access
from workbench.compiler.kernels.blocks import Operand
from workbench.compiler.kernels.expressions import Formula, Load, Scalar, Store
from workbench.compiler.kernels.kernel import Kernel
from workbench.compiler.layout.views import Storage, View

MAX_PARTS = 14  # of a joined call


@dataclass(frozen=True, eq=False)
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

    def replace(self, parts: Sequence[Step], step: Step) -> None:
        """Puts one call in the place of the last of these parts, and drops the others."""
        self.calls[:] = [step if each is parts[-1] else each for each in self.calls if each not in parts[:-1]]

    def __str__(self) -> str:
        return "".join(f"{each.kernel.family}({each.shapes})  # {', '.join(each.layers)}\n" for each in self.calls)


@dataclass(frozen=True)
class Follower:
    """A further kernel, which writes parts of the first one's result. It has the same operands but for its weights."""

    weights: View
    kernel: Callable[[tuple[Operand, ...], Any], Kernel]  # from its operands and the first kernel


@dataclass(frozen=True)
class Anchor:
    """The kernel at the head of a group. It is made last, from its operands and the store that holds its epilogue."""

    order: Sequence[int]  # of the result's axes in memory
    kernel: Callable[[tuple[Operand, ...], Store], Kernel]
    followers: Sequence[Follower] = ()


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


class Joiner:
    """Finds groups among the calls as they were planned, before any were joined."""

    def __init__(self, steps: Steps) -> None:
        self._position = {step: number for number, step in enumerate(steps.calls)}
        self.readers: dict[Storage, list[Step | None]] = defaultdict(list)  # None stands for the graph's caller
        self.writers: dict[Storage, list[Step]] = defaultdict(list)
        for step in steps.calls:
            for view in step.inputs:
                self.readers[view.storage].append(step)
            for view in step.outputs:
                self.writers[view.storage].append(step)
        for view in steps.outputs:
            self.readers[view.storage].append(None)

    def ending_at(
        self, last: Step, joins: Callable[[Step, Sequence[Step]], bool], first: type[Kernel] | None = None
    ) -> list[Step]:
        """Returns a group of calls. A call is added if it `joins`, and only the group reads its result.

        The group does not grow past a kernel of the class `first`.
        """
        group, waiting, writers = [last], {view.storage for view in last.inputs}, self.writers
        while len(group) < MAX_PARTS and (found := [writers[each][0] for each in waiting if len(writers[each]) == 1]):
            step = max(found, key=self._position.__getitem__)
            waiting -= {view.storage for view in step.outputs}
            if all(each in group for each in self.readers[step.outputs[0].storage]) and joins(step, group):
                group.insert(0, step)
                waiting |= set() if first and isinstance(step.kernel, first) else {view.storage for view in step.inputs}
        return group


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
