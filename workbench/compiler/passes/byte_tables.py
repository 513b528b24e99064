"""A function of one 8-bit tensor has only 256 results, so a costly one is computed now and looked up later."""

from typing import NamedTuple

import numpy as np

from workbench.compiler.graph.graph import Graph
from workbench.compiler.graph.nodes import BYTES, Elementwise, Lookup, Node
from workbench.compiler.graph.primitives import apply, constant
from workbench.compiler.options import Options

COSTLY = ("exp", "sigmoid", "tanh", "erf")


class Function(NamedTuple):
    source: Node
    results: Node  # a constant, with the result for each of the source's bit patterns
    layers: tuple[str, ...] = ()
    is_costly: bool = False


def run(graph: Graph, _: Options) -> None:
    functions: dict[Node, Function] = {}

    def rewritten(node: Node) -> Node | None:
        if not (found := _composed(node, functions)):
            if node.dtype in BYTES and node.value is None:
                functions[node] = Function(node, constant(np.arange(256).astype(node.dtype)))
            return None
        functions[node] = found
        if not (found.is_costly and node.dtype in BYTES):
            return None
        table = np.asarray(found.results.value)
        lookup = Lookup([found.source], node.shape, node.dtype, "lookup", table, layers=found.layers)
        functions[lookup] = found
        return lookup

    graph.rewrite(rewritten)


def _composed(node: Node, functions: dict[Node, Function]) -> Function | None:
    """The node as a function of one 8-bit tensor, if it reads nothing else but single numbers."""
    if not isinstance(node, Elementwise):
        return None
    parts = [functions[each] for each in node.inputs if each in functions]
    others = [each for each in node.inputs if each not in functions]
    if len({part.source for part in parts}) != 1 or any(each.value is None or each.size > 1 for each in others):
        return None
    if parts[0].source.shape != node.shape:
        return None
    inputs = [
        functions[each].results if each in functions else constant(np.asarray(each.value).reshape(()))
        for each in node.inputs
    ]
    layers = tuple(dict.fromkeys([*(layer for part in parts for layer in part.layers), *node.layers]))
    is_costly = node.operator in COSTLY or any(part.is_costly for part in parts)
    return Function(parts[0].source, apply(node.operator, *inputs, dtype=node.dtype), layers, is_costly)
