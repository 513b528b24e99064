"""Rules for matrix products, in floats and in the integers of quantised models, and for quantised weights."""

import functools

import numpy as np

from workbench.compiler.graph import primitives
from workbench.compiler.graph.integers import Bytes, matmul_terms
from workbench.compiler.graph.nodes import (
    BYTES,
    Elementwise,
    MatMul,
    Node,
    Reindexing,
    Reshape,
    Shape,
    is_operator,
)
from workbench.compiler.graph.primitives import apply, constant, reshape
from workbench.compiler.graph.rules.reductions import along
from workbench.compiler.graph.rules.registry import Call, Seen, rule
from workbench.compiler.symbolic import broadcast_shapes, is_fixed, magnitude, most
from workbench.compiler.targets.cpu import Cpu
from workbench.runtime.targets import is_gpu

DEEPEST_PRODUCT = 32_768


@rule("matmul", floats_only=False)
def _matmul(call: Call) -> Node | None:
    if (dtypes := {call.dtype, call.args[0].dtype}) != {"float32"}:
        return _integer_matmul(call) if dtypes == {"int32"} else None
    left, right = call.args
    left = reshape(left, (1, left.size)) if len(left.shape) == 1 else left
    right = reshape(right, (right.size, 1)) if len(right.shape) == 1 else right
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = (*batch, left.shape[-2], right.shape[-1])
    # Tokens often have no stated limit, and stages would keep their attention from running row by row.
    is_attention = not is_fixed(left.shape[-1]) and _follows_softmax(left, call.seen)
    return reshape(
        MatMul([left, right], shape, left.dtype) if is_attention else _product(left, right, shape), call.shape
    )


def _follows_softmax(node: Node, seen: Seen) -> bool:
    while node not in seen.softmaxes and isinstance(node, Reindexing | Elementwise):
        node = max(node.inputs, key=lambda each: (each.value is None, each.dtype == node.dtype, magnitude(each.size)))
    return node in seen.softmaxes


def _product(left: Node, right: Node, shape: Shape) -> Node:
    """Splits a very deep product into a sum of shallower ones, whose rounding errors stay small."""
    if most(left.shape[-1]) <= DEEPEST_PRODUCT:
        return MatMul([left, right], shape, left.dtype)
    depth, rank = primitives.LONGEST_SUM, len(left.shape)
    count, rest = divmod(left.shape[-1], depth)
    rows = reshape(primitives.sliced(left, -1, 0, count * depth), (*left.shape[:-1], count, depth))
    rows = primitives.permute(rows, [*range(rank - 2), rank - 1, rank - 2, rank])
    columns = reshape(primitives.sliced(right, -2, 0, count * depth), (*right.shape[:-2], count, depth, shape[-1]))
    result = reshape(primitives.total(_product(rows, columns, (*shape[:-2], count, *shape[-2:])), [-3]), shape)
    if not rest:
        return result
    tail = count * depth, rest
    return apply(
        "add",
        result,
        MatMul([primitives.sliced(left, -1, *tail), primitives.sliced(right, -2, *tail)], shape, left.dtype),
    )


@rule("dequantize", floats_only=False)
def _dequantise(call: Call) -> Node | None:
    values, *settings = call.args
    if call.dtype != "float32" or settings[0].dtype != "float32" or values.dtype not in BYTES:
        return None
    scale, zero = (along(each, int(call.attrs.axis), len(call.shape)) if each.shape else each for each in settings)

    def steps(dtype: str) -> Node:
        return apply("subtract", *(apply("astype", each, dtype=dtype) for each in (values, zero)))

    if (result := apply("multiply", steps("float32"), scale)).value is None:
        return result
    scales = np.broadcast_to(np.asarray(scale.value), call.shape)
    return primitives.quantised(result.value, lambda: (steps("int16").value, scales))


def _bytes(node: Node) -> Bytes | None:
    """Recognises an int32 tensor that is 8-bit values less a zero point."""
    if isinstance(node, Reshape) and (found := _bytes(node.inputs[0])) and found.zero.size == 1:
        return Bytes(reshape(found.values, node.shape), reshape(found.zero, ()))
    widened, zero = node.inputs if is_operator(node, "subtract") else (node, constant(0, "int32"))
    if is_operator(widened, "astype") and widened.inputs[0].dtype in BYTES and widened.shape == node.shape:
        return Bytes(widened.inputs[0], zero)
    return None


def _integer_matmul(call: Call) -> Node | None:
    left, right = call.args
    if is_gpu(call.target) or min(len(left.shape), len(right.shape)) < 2:
        return None
    data, weights = _bytes(left), _bytes(right) if right.value is None else Bytes.of_weights(right.value, (-2,))
    terms = data and weights and matmul_terms(data, weights, call.shape, Cpu.of(call.target).activation_type)
    if not terms:
        return None
    (sums, _), *others = terms
    corrections = (apply("multiply", apply("astype", each, dtype="int32"), factor) for each, factor in others)
    return functools.reduce(functools.partial(apply, "add"), corrections, sums)
