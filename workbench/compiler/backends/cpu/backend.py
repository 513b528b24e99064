"""The back end for any CPU that LLVM compiles for, and the register of its kernel families."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tvm

from workbench.compiler import pipelines
from workbench.compiler.backends.base import register
from workbench.compiler.backends.laid_out import LaidOutBackend
from workbench.compiler.graph.nodes import Node
from workbench.compiler.kernels.blocks import Operand
from workbench.compiler.kernels.cpu.elementwise import Map
from workbench.compiler.kernels.cpu.fallback import Fallback
from workbench.compiler.kernels.expressions import Store
from workbench.compiler.layout.planner import Planner
from workbench.compiler.layout.steps import Anchor, Arguments
from workbench.compiler.targets.cpu import Cpu


class CpuPlanner(Planner):
    @functools.cached_property
    def cpu(self) -> Cpu:
        return Cpu.of(self.target)

    def anchor(self, node: Node, arguments: Arguments) -> Anchor | None:
        offers = (function(node, self, arguments) for kind, function in _FAMILIES if isinstance(node, kind))
        return next(filter(None, offers), None)

    def map(self, operands: tuple[Operand, ...], parts: Sequence[tuple[Store, int]]) -> Map:
        return Map(operands, tuple(parts), self.cpu.lanes)


@register
class CpuBackend(LaidOutBackend):
    passes, planner, fallback = pipelines.CPU, CpuPlanner, Fallback

    def accepts(self, target: tvm.target.Target) -> bool:
        return target.kind.name == "llvm"


N = TypeVar("N", bound=Node)
Family = Callable[[N, CpuPlanner, Arguments], Anchor | None]
_FAMILIES: list[tuple[Any, Family[Any]]] = []


def family(kind: type[N]) -> Callable[[Family[N]], Family[N]]:
    """Registers a function that is offered each node of this kind. Later ones are asked first.

    It returns None to pass. Otherwise it adds its kernel's first operands to `arguments`, and returns its anchor.
    """

    def register(function: Family[N]) -> Family[N]:
        _FAMILIES.insert(0, (kind, function))
        return function

    return register
