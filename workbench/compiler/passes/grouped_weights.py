"""Stores a matrix in 8 bits, if its weights were rounded to groups of 8-bit steps, and so lose nothing by it."""

import numpy as np

from workbench.compiler.graph.graph import Graph
from workbench.compiler.graph.nodes import GroupedMatMul, MatMul, Node
from workbench.compiler.kernels.cpu.grouped_gemm import GROUP, in_groups
from workbench.compiler.options import Options

SAMPLED_COLUMNS = 16


def run(graph: Graph, _: Options) -> None:
    def grouped(node: Node) -> Node | None:
        weights = node.inputs[1].value if type(node) is MatMul else None
        if weights is None or weights.ndim != 2 or len(weights) % GROUP:
            return None
        steps, scales = in_groups(sample := weights[:, :SAMPLED_COLUMNS])
        is_rounded = np.allclose((steps * scales.astype("float32")).reshape(sample.shape), sample, rtol=0, atol=1e-7)
        return GroupedMatMul(node.inputs, node.shape, node.dtype) if is_rounded else None

    graph.rewrite(grouped)
