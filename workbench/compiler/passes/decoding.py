"""The passes that only a decoder runs."""

from dataclasses import replace

import numpy as np

from workbench.compiler.graph.graph import node_pass
from workbench.compiler.graph.nodes import GroupedMatMul, MatMul, Node
from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.cpu.gemv import Gemv
from workbench.compiler.kernels.cpu.grouped_gemm import GROUP
from workbench.compiler.layout.steps import Steps
from workbench.compiler.options import Options
from workbench.compiler.targets.cpu import Cpu


@node_pass
def grouped_weights(node: Node, options: Options) -> Node | None:
    """Gives a dense layer the 8-bit steps and the scales that its weights were rounded to."""
    rounded = options.network.grouped_weights
    if type(node) is not MatMul or node.inputs[1].value is None or node.layers[0] not in rounded:
        return None
    weights, (steps, scales) = node.inputs[1].value, rounded[node.layers[0]]
    # A subclass of a dense layer may cut or scale its weights before it uses them.
    is_unchanged = weights.size == steps.size and np.array_equal(weights[:GROUP], steps[0] * np.float32(scales[0]))
    return GroupedMatMul(node.inputs, node.shape, node.dtype, steps, scales) if is_unchanged else None


def streaming(steps: Steps, options: Options) -> None:
    """Turns each product of a single row into a `Gemv`, which is faster when the weights do not fit in the caches."""
    cpu = Cpu.of(options.target)
    streams = dict(zip(("dense", "grouped_dense"), cpu.streams, strict=True))
    for number, step in enumerate(steps.calls):
        kernel = step.kernel
        if isinstance(kernel, Gemm) and kernel.family in streams and kernel.depth and not kernel.rows:
            streamed = Gemv(kernel.operands, kernel, streams[kernel.family], cpu.threads > 1)
            steps.calls[number] = replace(step, kernel=streamed)
