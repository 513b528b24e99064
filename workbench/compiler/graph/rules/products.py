"""The rule for matrix products."""

import numpy as np

from workbench.compiler.graph import primitives
from workbench.compiler.graph.nodes import MatMul, Node, Shape
from workbench.compiler.graph.primitives import apply, reshape
from workbench.compiler.graph.rules.quantised import integer_matmul
from workbench.compiler.graph.rules.registry import Call, rule

DEEPEST_PRODUCT = 32_768


@rule("matmul", floats_only=False)
def _matmul(call: Call) -> Node | None:
    if (dtypes := {call.dtype, call.args[0].dtype}) != {"float32"}:
        return integer_matmul(call) if dtypes == {"int32"} else None
    left, right = call.args
    left = reshape(left, (1, left.size)) if len(left.shape) == 1 else left
    right = reshape(right, (right.size, 1)) if len(right.shape) == 1 else right
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    return reshape(_product(left, right, (*batch, left.shape[-2], right.shape[-1])), call.shape)


def _product(left: Node, right: Node, shape: Shape) -> Node:
    """A very deep one is a sum of shallower ones, whose rounding errors stay small."""
    if left.shape[-1] <= DEEPEST_PRODUCT:
        return MatMul([left, right], shape, left.dtype)
    depth, rank = primitives.LONGEST_SUM, len(left.shape)
    count, rest = divmod(left.shape[-1], depth)
    rows = reshape(primitives.sliced(left, -1, slice(count * depth)), (*left.shape[:-1], count, depth))
    rows = primitives.permute(rows, [*range(rank - 2), rank - 1, rank - 2, rank])
    columns = reshape(primitives.sliced(right, -2, slice(count * depth)), (*right.shape[:-2], count, depth, shape[-1]))
    result = reshape(primitives.total(_product(rows, columns, (*shape[:-2], count, *shape[-2:])), [-3]), shape)
    tail = slice(count * depth, None)
    return (
        apply("add", result, _product(primitives.sliced(left, -1, tail), primitives.sliced(right, -2, tail), shape))
        if rest
        else result
    )
