"""Rewrites an ONNX model's dense layers as `MatMulNBits`, with their weights rounded in groups."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from workbench.common.errors import InputError
from workbench.common.mixes import REST, Mix, covers
from workbench.common.precisions import GROUP, GROUPED_BITS
from workbench.frontend.models.grouping import in_groups
from workbench.frontend.models.onnx_files import names_read
from workbench.frontend.models.onnx_nodes import ROUNDED_DATA, Values
from workbench.frontend.models.onnx_source import OnnxSource
from workbench.runtime.checking import Arrays

DOMAIN = "com.microsoft"
IMPORTANCE_CASES = 4


class Dense(NamedTuple):
    weights: np.ndarray  # as [column, depth]
    importance: np.ndarray  # the mean square of each of its inputs


def constant_names(graph: onnx.GraphProto) -> set[str]:
    """Return the tensors that follow from the weights alone."""
    found = {each.name for each in graph.initializer} | {""}
    for node in graph.node:
        if found.issuperset(names_read(node)):
            found.update(node.output)
    return found


def dense_weights(node: onnx.NodeProto, values: Values, constants: set[str]) -> np.ndarray | None:
    """Return the node's weights as [column, depth], if it is a dense layer that `MatMulNBits` can stand for."""
    if node.op_type not in ("MatMul", "Gemm") or node.input[0] in constants or node.input[1] not in constants:
        return None
    weights, settings = values[node.input[1]], {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if weights.ndim != 2 or weights.dtype != np.float32 or not weights.size or not np.isfinite(weights).all():
        return None
    weights, biases = weights if settings.get("transB") else weights.T, filter(None, node.input[2:])
    is_plain = not settings.get("transA") and settings.get("alpha", 1) == settings.get("beta", 1) == 1
    return weights if is_plain and all(values[each].shape == weights.shape[:1] for each in biases) else None


def _dense_layers(original: OnnxSource, cases: Sequence[Arrays]) -> dict[str, Dense]:
    found, constants = dict[str, Dense](), constant_names(original.model.graph)

    def note(node: onnx.NodeProto, values: Values) -> None:
        if (weights := dense_weights(node, values, constants)) is not None:
            squares = np.square(values[node.input[0]].reshape(-1, weights.shape[1]), dtype=float).sum(0)
            found[node.name] = Dense(weights, squares + (found[node.name].importance if node.name in found else 0))

    for inputs in cases[:IMPORTANCE_CASES]:
        original.run_by_node(inputs, visit=note)
    return found


def group_weights(model: onnx.ModelProto, original: OnnxSource, mix: Mix, cases: Sequence[Arrays]) -> None:
    """Rewrite the layers that the mix gives a dtype in groups. `original` is the same model in float32."""
    layers = _dense_layers(original, cases)
    for key, dtype in (*mix.named, (REST, mix.rest)):
        if dtype in GROUPED_BITS and not any(covers(key, name) for name in layers):
            where = "the model" if key == REST else repr(key)
            raise InputError(
                f"dtype: {dtype} applies to dense layers with constant float32 weights, and {where} has none"
            )
    for node in model.graph.node:
        if node.name in layers and (bits := GROUPED_BITS.get(mix.dtype_of(node.name))):
            model.graph.initializer.extend(_rewrite(node, layers[node.name], bits))
    if DOMAIN not in [each.domain for each in model.opset_import]:
        model.opset_import.add(domain=DOMAIN, version=1)
    _drop_unused(model.graph)


def _rewrite(node: onnx.NodeProto, layer: Dense, bits: int) -> Iterator[onnx.TensorProto]:
    """Turn the node into `MatMulNBits`, and yield its new weights."""
    (columns, depth), (steps, scales) = layer.weights.shape, in_groups(layer.weights, bits, layer.importance)
    stored = (steps.astype("int16") + 2 ** (bits - 1)).astype("uint8")
    arrays = {"steps": stored if bits == 8 else stored[..., ::2] | stored[..., 1::2] << 4}
    arrays["scales"] = scales.astype("float32").reshape(columns, -1)
    names, biases = [f"{node.output[0]}/{each}" for each in arrays], list(filter(None, node.input[2:]))
    inputs = [node.input[0], *names, *(["", "", *biases] if biases else [])]
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": GROUP, "accuracy_level": ROUNDED_DATA}
    node.CopyFrom(helper.make_node("MatMulNBits", inputs, list(node.output), node.name, domain=DOMAIN, **sizes))
    yield from map(numpy_helper.from_array, arrays.values(), names)


def _drop_unused(graph: onnx.GraphProto) -> None:
    needed = {each.name for each in graph.output}
    for node in reversed(list(graph.node)):
        if needed.isdisjoint(node.output):
            graph.node.remove(node)
        else:
            needed.update(names_read(node))
    unused = {each.name for each in graph.initializer} - needed
    for tensors in (graph.initializer, graph.input, graph.value_info):
        for number in reversed([number for number, each in enumerate(tensors) if each.name in unused]):
            del tensors[number]
