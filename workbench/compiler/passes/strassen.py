"""Picks Strassen's algorithm for large dense layers and pointwise convolutions."""

from workbench.common.precisions import FLOAT32
from workbench.compiler.choices import DIRECT
from workbench.compiler.graph.graph import Graph
from workbench.compiler.graph.nodes import Conv, MatMul, Node, StrassenConv, StrassenMatMul
from workbench.compiler.kernels.cpu.strassen import Halves
from workbench.compiler.options import Options
from workbench.compiler.targets.cpu import Cpu

# It saves an eighth of the products, and pays for each element of the data and the result. With few rows, it waits
# for its weights, which are 1.75 times as large. So the default needs these many rows, and this much for
# depth * columns / (depth + columns). A search tries half of each.
MIN_ROWS, MIN_SIZE = 96, 200


def run(graph: Graph, options: Options) -> None:
    cpu = Cpu.of(options.target)

    def as_strassen(node: Node) -> Node | None:
        new: Node
        if isinstance(node, MatMul) and len(node.inputs[1].shape) == 2:
            depth, columns = node.inputs[1].shape
            new = StrassenMatMul(node.inputs, node.shape, node.dtype)
        elif isinstance(node, Conv) and node.groups == 1 and node.window.size == (1, 1):
            columns, depth = node.inputs[1].shape[:2]
            new = StrassenConv(node.inputs, node.shape, node.dtype, node.window, 1)
        else:
            return None
        rows, weights = node.size // columns, node.inputs[1].value
        promise = min(rows / MIN_ROWS, depth * columns / (depth + columns) / MIN_SIZE)
        if promise < 0.5 or depth % (2 * cpu.lanes) or columns % (2 * cpu.lanes):
            return None
        if weights is None:  # they are added up at compile time
            return None
        matrix = weights if isinstance(node, MatMul) else weights[:, :, 0, 0].T
        if not Halves.of(rows, depth, columns, cpu).are_alike(matrix):
            return None
        offers = {"strassen": new, DIRECT: None} if promise >= 1 else {DIRECT: None, "strassen": new}
        return options.choices.choose("strassen", f"{rows}x{columns}x{depth}", offers, node.layers)

    if options.precision == FLOAT32:
        graph.rewrite(as_strassen)
