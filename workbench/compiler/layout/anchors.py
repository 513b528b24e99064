"""What a kernel family returns, and the help that it gets in laying out its operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from workbench.common.precisions import Precision
from workbench.compiler.graph.nodes import Node
from workbench.compiler.layout.views import View
from workbench.schedules.blocks import Operand
from workbench.schedules.expressions import Store
from workbench.schedules.kernel import Kernel

CHANNELS_LAST = (0, 2, 3, 1)


class Context(Protocol):
    """The planner, as a kernel family sees it."""

    precision: Precision
    packed: dict[Any, tuple[Any, View]]

    def view(self, node: Node) -> View: ...

    def copy(self, parts: Sequence[tuple[View, View]], node: Node) -> None: ...

    def rearranged(self, view: View, order: Sequence[int] | None, node: Node, dtype: str | None = None) -> View: ...


@dataclass(frozen=True)
class Anchor:
    """The kernel at the head of a group. It is made last, from its operands and the store that holds its epilogue."""

    order: Sequence[int]  # of the result's axes in memory
    kernel: Callable[[tuple[Operand, ...], Store], Kernel]


def channels_last(node: Node, context: Context) -> View:
    data = context.view(node.inputs[0])
    return data if data.strides[1] == 1 or data.shape[1] == 1 else context.rearranged(data, CHANNELS_LAST, node)
