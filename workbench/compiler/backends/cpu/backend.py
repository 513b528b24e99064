"""The back end for any CPU that LLVM compiles for, and the register of its kernel families."""

from collections.abc import Callable, Sequence
from typing import Any

from workbench.compiler import pipelines
from workbench.compiler.backends.base import LaidOutBackend, register
from workbench.compiler.graph.nodes import Conv, Node, Sliding
from workbench.compiler.kernels.blocks import Operand
from workbench.compiler.kernels.cpu.elementwise import Map
from workbench.compiler.kernels.cpu.fallback import Fallback
from workbench.compiler.kernels.cpu.transposition import Transposition
from workbench.compiler.kernels.expressions import Store
from workbench.compiler.layout.planner import Planner
from workbench.compiler.layout.steps import Anchor, Arguments
from workbench.compiler.targets.cpu import Cpu


class CpuPlanner(Planner):
    @property
    def fuses_widely(self) -> bool:
        return not self.options.choices.takes_route("separate", "copies")

    @property
    def cpu(self) -> Cpu:
        return Cpu.of(self.target)

    def anchor(self, node: Node, arguments: Arguments) -> Anchor | None:
        offers = (function(node, self, arguments) for kind, function in _FAMILIES if isinstance(node, kind))
        return next(filter(None, offers), None)

    def map(self, operands: tuple[Operand, ...], parts: Sequence[tuple[Store, int]]) -> Map | Transposition:
        if Transposition.suits(operands, parts, self.cpu) and self.fuses_widely:
            return Transposition(operands, tuple(parts), self.cpu)
        return Map(operands, tuple(parts), self.cpu.lanes)

    def reads_channels_last(self, node: Node) -> bool:
        """A few channels, as in a first layer, are read where they lie."""
        if isinstance(node, Conv):
            return node.inputs[0].shape[1] >= self.cpu.lanes
        return isinstance(node, Sliding) and node.inputs[0].dtype == "float32"


@register
class CpuBackend(LaidOutBackend):
    passes, planner, function_kernel = pipelines.CPU, CpuPlanner, Fallback
    kinds = ("llvm",)


Family = Callable[[Any, CpuPlanner, Arguments], Anchor | None]
_FAMILIES: list[tuple[type[Node], Family]] = []


def family(kind: type[Node]) -> Callable[[Family], Family]:
    """Registers a function that is offered each node of this kind. Later ones are asked first.

    It returns None to pass. Otherwise it adds its kernel's first operands to `arguments`, and returns its anchor.
    """

    def register(function: Family) -> Family:
        _FAMILIES.insert(0, (kind, function))
        return function

    return register
