"""Rules for quantised weights, and for the integer products of dynamically quantised models."""

import functools

import numpy as np

from workbench.compiler.graph.integers import Bytes, matmul_terms
from workbench.compiler.graph.nodes import BYTES, Node, QuantisedConstant, Reshape, is_operator
from workbench.compiler.graph.primitives import apply, constant, reshape
from workbench.compiler.graph.rules.normalisation import along
from workbench.compiler.graph.rules.registry import Call, rule
from workbench.compiler.targets.cpu import Cpu
from workbench.runtime.targets import is_gpu


@rule("dequantize", floats_only=False)
def _dequantise(call: Call) -> Node | None:
    values, *settings = call.args
    if call.dtype != "float32" or settings[0].dtype != "float32" or values.dtype not in BYTES:
        return None
    scale, zero = (along(each, int(call.attrs.axis), len(call.shape)) if each.shape else each for each in settings)
    steps = apply("subtract", *(apply("astype", each, dtype="float32") for each in (values, zero)))
    result = apply("multiply", steps, scale)
    if result.value is None:
        return result
    exact = np.asarray(steps.value).astype("int16"), np.broadcast_to(np.asarray(scale.value), call.shape)
    return QuantisedConstant([], call.shape, call.dtype, result.value, *exact)


def _bytes(node: Node) -> Bytes | None:
    """If an int32 tensor is 8-bit values less a zero point."""
    if isinstance(node, Reshape) and (found := _bytes(node.inputs[0])) and found.zero.size == 1:
        return Bytes(reshape(found.values, node.shape), reshape(found.zero, ()))
    widened, zero = node.inputs if is_operator(node, "subtract") else (node, constant(0, "int32"))
    if is_operator(widened, "astype") and widened.inputs[0].dtype in BYTES and widened.shape == node.shape:
        return Bytes(widened.inputs[0], zero)
    return None


def integer_matmul(call: Call) -> Node | None:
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
