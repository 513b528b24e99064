"""Makes a quantised model compute in integers, and keeps its tensors in 8 bits from one layer to the next.

As it is read, each layer dequantises its inputs, works in floats and quantises its result. Each rule here sees its
node's inputs as the rules have left them.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.compiler.graph import nodes
from workbench.compiler.graph.graph import Graph, label
from workbench.compiler.graph.integers import SIGN, Bytes, Linear, Terms, conv_terms, flipped, matmul_terms, requantised
from workbench.compiler.graph.nodes import BYTES, Elementwise, Lookup, Node, is_operator
from workbench.compiler.graph.primitives import apply, broadcast, constant
from workbench.compiler.options import Options
from workbench.compiler.targets.cpu import Cpu

COSTLY = ("exp", "sigmoid", "tanh", "erf")


def run(graph: Graph, options: Options) -> None:
    has_weights = any(isinstance(node, nodes.QuantisedConstant) for node in graph.nodes())
    if not has_weights or options.choices.takes_route("floats"):
        return
    activations = Cpu.of(options.target).activation_type

    def rewritten(node: Node) -> Node | None:
        match node:
            case Elementwise(operator="astype") if node.dtype in BYTES:
                if found := requantised(node, activations):
                    label(found, _layers_replaced(node, found))
                return found
            case Elementwise() if node.dtype == "float32":
                return _dequantised(node) or _folded(node)
            case nodes.Reindexing() | nodes.Pool(kind="max_pool") | nodes.Assemble():
                return _on_bytes(node)
            case nodes.Conv() | nodes.MatMul() | nodes.Pool():
                return _product(node, activations)
        return None

    graph.rewrite(rewritten)


def _layers_replaced(old: Node, new: Node) -> tuple[str, ...]:
    """Returns the layers, such as a residual sum or an activation, that were merged into a rounding."""
    kept, stack = set[Node](), [new]
    while stack:
        kept.add(node := stack.pop())
        stack += [] if node.layers else node.inputs
    gone, stack = dict[Node, None](), [old]
    while stack:
        node = stack.pop()
        if isinstance(node, Elementwise) and node.operator != "dequantise" and not (node in kept or node in gone):
            gone[node] = None
            stack += node.inputs
    return tuple(dict.fromkeys(layer for node in gone for layer in node.layers))


def _dequantised(node: Elementwise) -> Node | None:
    """Gathers a cast, a zero point and a scale into one operator."""
    source, other = node.inputs[0], node.inputs[-1]
    if node.operator == "astype" and source.dtype in BYTES:
        if not is_operator(source, "flip_sign"):
            return _dequantise(source, 0, 1)
        return _dequantise(source.inputs[0], SIGN if source.dtype == "int8" else -SIGN, 1)
    if not is_operator(source, "dequantise") or other.value is None or source.shape != node.shape:
        return None
    values, zero, scale = source.inputs
    if node.operator == "subtract" and scale.equals(1):
        return _dequantise(values, zero.value + other.value, 1)
    return _dequantise(values, zero.value, scale.value * other.value) if node.operator == "multiply" else None


def _dequantise(values: Node, zero: object, scale: object) -> Node:
    return apply("dequantise", values, constant(zero, "float32"), constant(scale, "float32"), dtype="float32")


def _folded(node: Elementwise) -> Node | None:
    """Folds a bias or a scale that follows a product into its requantisation."""
    if node.operator not in ("add", "subtract", "multiply", "divide"):
        return None
    source, other = node.inputs[::-1] if node.inputs[0].value is not None and node.operator == "add" else node.inputs
    if not is_operator(source, "weighted_sum") or other.value is None or source.shape != node.shape:
        return None
    invert = {"subtract": np.negative, "divide": np.reciprocal}.get(node.operator, np.asarray)
    with np.errstate(all="ignore"):
        term = invert(other.value.astype(float))
    if not np.isfinite(term).all():
        return None
    linear = Linear.of(source)
    return (linear.shifted(term) if node.operator in ("add", "subtract") else linear * term).node()


def _per_tensor(node: Node) -> tuple[Bytes, float] | None:
    """The steps and the scale of a tensor that is dequantised with one whole zero point and one positive scale."""
    if not is_operator(node, "dequantise") or node.inputs[1].size != 1 or node.inputs[2].size != 1:
        return None
    values, (zero, scale) = node.inputs[0], (float(np.asarray(each.value).item()) for each in node.inputs[1:])
    is_plain = zero.is_integer() and np.iinfo(values.dtype).min <= zero <= np.iinfo(values.dtype).max and scale > 0
    return (Bytes(values, constant(zero, "int32")), scale) if is_plain else None


def _on_bytes(node: Node) -> Node | None:
    """Runs an operator that only moves or picks elements on the bytes, before they are dequantised."""
    if all(is_operator(each, "flip_sign") for each in node.inputs):
        sources = [each.inputs[0] for each in node.inputs]
        return flipped(replace(node, inputs=sources, dtype=sources[0].dtype))
    if not (found := _per_tensor(node.inputs[0])):
        return None
    (steps, scale), others = found, node.inputs[1:]
    if not all(each.equals(0) for each in others):  # as in padding
        return None
    fills = [broadcast(constant(steps.zero.value, steps.values.dtype), each.shape) for each in others]
    return _dequantise(replace(node, inputs=[steps.values, *fills], dtype=steps.values.dtype), steps.zero.value, scale)


def _product(node: Node, activations: str) -> Node | None:
    if not (found := _per_tensor(node.inputs[0])):
        return None
    (data, scale), weights, zero = found, node.inputs[-1], int(np.asarray(found[0].zero.value))
    if isinstance(node, nodes.Pool):
        return _scaled([(replace(node, inputs=[data.values], zero=zero), constant(1))], scale)
    if isinstance(node, nodes.MatMul) and (found := _per_tensor(weights)):
        return _scaled(matmul_terms(data, found[0], node.shape, activations), scale * found[1])
    depth_axes = (1, 2, 3) if isinstance(node, nodes.Conv) else (-2,)
    if not isinstance(weights, nodes.QuantisedConstant):
        return None
    steps, spread = weights.parts()
    scales = spread.max(depth_axes, keepdims=True).astype("float64")
    if not np.array_equal(scales, spread.min(depth_axes, keepdims=True)):
        return None
    if not isinstance(node, nodes.Conv):
        right = Bytes.of_weights(steps, depth_axes)
        return _scaled(matmul_terms(data, right, node.shape, activations) if right else None, scale * scales)
    terms: Terms | None
    if node.groups == node.shape[1] == data.values.shape[1] > 1 and steps[0].size * 255**2 < 2**24:
        # Float32 holds these sums exactly, and a vector of it multiplies as many channels as one of int32.
        inputs = [data.values, constant(steps, "float32")]
        terms = [(nodes.DepthwiseConv(inputs, node.shape, node.dtype, node.window, zero=zero), constant(1))]
    else:
        terms = conv_terms(data, steps, node, activations)
    return _scaled(terms, scale * scales.reshape(1, -1, 1, 1))


def _scaled(terms: Terms | None, scale: np.ndarray | float) -> Node | None:
    if terms is None:
        return None
    first, *others = (Linear.of(node) * np.asarray(factor.value) for node, factor in terms if not factor.equals(0))
    return (sum(others, first) * scale).node()


class Function(NamedTuple):
    source: Node
    results: Node  # a constant, with the result for each of the source's bit patterns
    layers: tuple[str, ...] = ()
    is_costly: bool = False


def byte_tables(graph: Graph, _: Options) -> None:
    """Replaces a costly element-wise function from one 8-bit tensor to another by a table of its 256 results."""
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
