"""What a kernel family returns, and the help that it gets in laying out its operands."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from workbench.common.precisions import Precision
from workbench.compiler.graph.nodes import Node, Reduce, Sliding
from workbench.compiler.kernels.blocks import Operand
from workbench.compiler.kernels.expressions import Apply, Formula, Store
from workbench.compiler.kernels.image import Image
from workbench.compiler.kernels.kernel import Kernel
from workbench.compiler.layout.steps import Arguments
from workbench.compiler.layout.views import View

CHANNELS_LAST = (0, 2, 3, 1)


class Context(Protocol):
    """The planner, as a kernel family sees it."""

    precision: Precision
    packed: dict[Any, tuple[Any, View]]

    def view(self, node: Node) -> View: ...

    def copy(self, parts: Sequence[tuple[View, View]], node: Node) -> None: ...

    def rearranged(self, view: View, order: Sequence[int] | None, node: Node, dtype: str | None = None) -> View: ...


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


def channels_last(node: Node, context: Context) -> View:
    data = context.view(node.inputs[0])
    return data if data.strides[1] == 1 or data.shape[1] == 1 else context.rearranged(data, CHANNELS_LAST, node)


def once(weights: View, form: Hashable, context: Context, pack: Callable[[], View]) -> View:
    """Weights that several layers share, as the steps of a recurrent one do, are packed once for each form."""

    def key(data: Any) -> tuple[Any, ...]:
        return data.ctypes.data, data.shape, data.strides, weights.shape, weights.strides, weights.start, form

    if (data := weights.storage.data) is None:
        return pack()
    if key(data) not in context.packed:
        packed = pack()
        for each in (data, weights.storage.data):  # packing flattens it. Holding each keeps its address its own
            context.packed[key(each)] = each, packed
    return context.packed[key(data)][1]


def image_of(data: View, node: Sliding) -> Image:
    pixels = data.permute((0, 2, 3))
    return Image(pixels.shape, pixels.strides, data.start, node.window.before)


def pixels_of(node: Node) -> tuple[int, ...]:
    return (node.shape[0], *node.shape[2:])


def reduction_of(
    node: Reduce, context: Context, arguments: Arguments
) -> tuple[list[int], Formula, tuple[int, int, int]]:
    """The order of its axes, the terms that it reduces, and their rows, depth and columns."""
    data, axes = context.view(node.inputs[0]), node.axes
    last = max((place for place, axis in enumerate(data.order) if axis in axes), default=-1)
    outer = [axis for axis in data.order[: last + 1] if axis not in axes]
    reduced, inner = [axis for axis in data.order if axis in axes], data.order[last + 1 :]
    order = [*outer, *reduced, *inner]
    source, *centre = (
        arguments.load(context.view(each).broadcast(data.shape), order, node.dtype) for each in node.inputs
    )
    if centre:
        distance = Apply("subtract", (source, *centre), node.dtype)
        source = Apply("multiply", (distance, distance), node.dtype)
    rows, depth, columns = (math.prod(data.shape[axis] for axis in group) for group in (outer, reduced, inner))
    return order, source, (rows, depth, columns)
