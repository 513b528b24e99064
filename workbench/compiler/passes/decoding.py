"""The passes that only a decoder runs."""

import functools
from dataclasses import replace

from workbench.compiler.graph.graph import Graph, node_pass
from workbench.compiler.graph.nodes import (
    Assemble,
    ExpertMatMul,
    MatMul,
    Node,
    Reshape,
    Shape,
    Slice,
    Take,
    is_operator,
)
from workbench.compiler.graph.primitives import apply, constant, reshape, sliced
from workbench.compiler.kernels.cpu.dots import GroupDot
from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.cpu.gemv import Gemv
from workbench.compiler.layout.steps import Steps
from workbench.compiler.options import Options
from workbench.compiler.passes.grouped_weights import groups_of
from workbench.compiler.targets.cpu import Cpu


@node_pass
def chosen_weights(node: Node, _: Options) -> Node | None:
    """Finds the products whose weights are gathered from a constant stack, as a mixture of experts has them."""
    if type(node) is not MatMul or not isinstance(taken := node.inputs[1], Take) or taken.axis:
        return None
    data, (table, chosen) = node.inputs[0], taken.inputs
    if table.value is None or len(table.shape) != 3 or not data.shape[:-2] == node.shape[:-2] == chosen.shape:
        return None
    return ExpertMatMul([data, table, chosen], node.shape, node.dtype, groups_of(table, is_asked_for=True))


def rotations(graph: Graph, _: Options) -> None:
    """Computes a rotary embedding, x * cos + concat(-upper half, lower half) * sin, in one kernel in place of four."""

    def halves(node: Node) -> Node:
        return reshape(node, (*node.shape[:-1], 2, node.shape[-1] // 2))

    @functools.cache
    def signed(sines: Node, shape: Shape) -> Node:
        return apply("multiply", halves(reshape(sines, shape)), constant([[-1], [1]], "float32"))

    def rotated(node: Node) -> Node | None:
        if not (is_operator(node, "add") and all(is_operator(each, "multiply") for each in node.inputs)):
            return None
        (x, cosines), (turned, sines) = (each.inputs for each in node.inputs)
        if node.dtype != "float32" or not _is_half_turn(turned, x) or x.shape != node.shape:
            return None
        if not x.shape[-1:] == cosines.shape[-1:] == sines.shape[-1:]:
            return None
        # Each layer reshapes the same sines anew.
        shared = signed(sines.inputs[0] if isinstance(sines, Reshape) else sines, sines.shape)
        terms = halves(x), halves(cosines), sliced(halves(x), -2, 1, 2, -1), shared
        return reshape(apply("weighted_sum", constant(0, "float32"), *terms), node.shape)

    graph.rewrite(rotated)


def _is_half_turn(node: Node, x: Node) -> bool:
    if not (isinstance(node, Assemble) and len(node.inputs) == 2 and is_operator(node.inputs[0], "negative")):
        return False
    axis, half = len(x.shape) - 1, x.shape[-1] // 2
    parts = zip((node.inputs[0].inputs[0], node.inputs[1]), (half, 0), strict=True)
    return node.shape == x.shape and all(
        isinstance(each, Slice)
        and (each.inputs[0], each.axis, each.start, each.step, each.shape[-1]) == (x, axis, start, 1, half)
        for each, start in parts
    )


def streaming(steps: Steps, options: Options) -> None:
    """Turns each product of a single row into a `Gemv`, which is faster when the weights do not fit in the caches."""
    cpu = Cpu.of(options.target)
    for number, step in enumerate(steps.calls):
        kernel = step.kernel
        if isinstance(kernel, Gemm) and kernel.kind in ("dense", "experts") and kernel.depth and not kernel.rows:
            streams = cpu.streams[isinstance(kernel.dot, GroupDot)]
            steps.calls[number] = replace(step, kernel=Gemv(kernel.operands, kernel, streams, cpu.threads > 1))
