"""The planner, with the CPU's kernels."""

from collections.abc import Sequence

from workbench.common.precisions import Precision
from workbench.compiler.backends.cpu.families import anchor_for
from workbench.compiler.graph.graph import Graph
from workbench.compiler.graph.nodes import Node
from workbench.compiler.kernels.access import regroup
from workbench.compiler.kernels.blocks import Operand, Vectors
from workbench.compiler.kernels.cpu.elementwise import Map, Part
from workbench.compiler.kernels.expressions import Store, accesses
from workbench.compiler.layout.anchors import Anchor
from workbench.compiler.layout.planner import Planner
from workbench.compiler.layout.steps import Arguments
from workbench.compiler.targets.cpu import Cpu


class CpuPlanner(Planner):
    def __init__(self, graph: Graph, cpu: Cpu, precision: Precision) -> None:
        super().__init__(graph, precision)
        self.cpu = cpu

    def anchor(self, node: Node, arguments: Arguments) -> Anchor | None:
        return anchor_for(node, self, arguments)

    def map(self, operands: tuple[Operand, ...], parts: Sequence[tuple[Store, int]]) -> Map:
        return Map(operands, tuple(self._part(*part) for part in parts))

    def _part(self, store: Store, size: int) -> Part:
        """Lay a map's vectors along the longest run that every access steps through evenly."""
        walks = [access.dims for access in (store.target, *accesses(store.formula)) if access.dims]
        columns = min((dims[-1][0] for dims in walks), default=1)
        if any(regroup(dims, (size // columns, columns)) is None for dims in walks):
            columns = 1
        return Part(size // columns, Vectors(columns, self.cpu.lanes), store)
