"""Gives a decoder's dense layers the 8-bit steps and the scales that their weights were rounded to."""

import numpy as np

from workbench.compiler.graph.graph import Graph
from workbench.compiler.graph.nodes import GroupedMatMul, MatMul, Node
from workbench.compiler.kernels.cpu.grouped_gemm import GROUP
from workbench.compiler.options import Options


def run(graph: Graph, options: Options) -> None:
    def grouped(node: Node) -> Node | None:
        if type(node) is not MatMul or node.inputs[1].value is None or node.layers[0] not in options.grouped_weights:
            return None
        weights, (steps, scales) = node.inputs[1].value, options.grouped_weights[node.layers[0]]
        # A subclass of a dense layer may cut or scale its weights before it uses them.
        is_unchanged = weights.size == steps.size and np.array_equal(weights[:GROUP], steps[0] * np.float32(scales[0]))
        return GroupedMatMul(node.inputs, node.shape, node.dtype, steps, scales) if is_unchanged else None

    graph.rewrite(grouped)
