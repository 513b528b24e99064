"""The graph passes that change only the settings of nodes, and leave the graph's structure as it is."""

from workbench.compiler.graph.graph import Graph
from workbench.compiler.graph.nodes import Assemble, Elementwise, Mean, Node, Permute, Reindexing, Reshape, is_operator
from workbench.compiler.graph.primitives import constant
from workbench.compiler.options import Options


def fusible(graph: Graph, _: Options) -> None:
    """Marks the nodes that may run inside the kernel that feeds them."""
    for node in graph.nodes():
        node.fusible = isinstance(node, Elementwise | Reshape | Permute)


def in_place(graph: Graph, _: Options) -> None:
    """Lets kernels write straight into the concatenation or padded image that their result is part of."""
    for node in graph.nodes():
        if isinstance(node, Assemble):
            node.in_place = True


STEPS = ("floor", "ceil", "trunc", "round", "equal", "not_equal", "less_equal", "greater_equal")


def exact_means(graph: Graph, _: Options) -> None:
    """A mean multiplies by a reciprocal. Where its result is then rounded or compared, this makes it divide."""
    stepped: set[Node] = set()
    for node in reversed(graph.nodes()):
        is_step = is_operator(node, *STEPS) or (is_operator(node, "astype") and not node.dtype.startswith("float"))
        if is_step or (node in stepped and isinstance(node, Elementwise | Reindexing)):
            stepped.update(node.inputs)
        if node in stepped and isinstance(node, Mean):
            node.operator, node.inputs[1] = "divide", constant(node.count, node.dtype)
