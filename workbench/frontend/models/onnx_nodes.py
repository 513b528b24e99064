"""Runs an ONNX graph in another runtime one node at a time, so that its values can be read and replaced."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Values = dict[str, Any]
# Takes a node, the values that it reads and a function that runs it on such values. Returns the values that it makes.
Visit = Callable[[onnx.NodeProto, Values, Callable[[Values], Values]], Values]

# For each product of bytes, the places of its weights and of their zero point among its inputs.
BYTE_WEIGHTS = {
    "MatMulInteger": (1, 3),
    "ConvInteger": (1, 3),
    "QLinearMatMul": (3, 5),
    "QLinearConv": (3, 5),
    "QGemm": (3, 5),
    "MatMulIntegerToFloat": (1, 5),
    "DynamicQuantizeMatMul": (1, 3),
}


def as_written(_node: onnx.NodeProto, given: Values, run: Callable[[Values], Values]) -> Values:
    return run(given)


class NodeRunner:
    def __init__(self, model: onnx.ModelProto, open_model: Callable[[bytes], Callable[..., Any]]) -> None:
        """`open_model` returns a function that is called as an ONNX Runtime session's `run` is."""
        self._model, self._open, self._opened = model, open_model, dict[Any, Callable[..., Any]]()

    def run(self, feed: Mapping[str, np.ndarray], visit: Visit = as_written) -> list[Any]:
        graph, values = self._model.graph, dict(feed)
        weights, outputs = {each.name: each for each in graph.initializer}, [each.name for each in graph.output]
        last_reader = {name: number for number, node in enumerate(graph.node) for name in _reads(node)}

        def value_of(name: str) -> Any:
            return values[name] if name in values else numpy_helper.to_array(weights[name])

        for number, node in enumerate(graph.node):
            given = {name: value_of(name) for name in _reads(node) if name in values or name in weights}
            values |= visit(node, given, functools.partial(self._run_node, node))
            for name in given:
                if last_reader[name] == number and name not in outputs:
                    values.pop(name, None)
        return list(map(value_of, outputs))

    def _run_node(self, node: onnx.NodeProto, given: Values) -> Values:
        node, given = _with_unsigned_weights(node, given)
        made = list(filter(None, node.output))
        inputs = [helper.make_value_info(name, _type_of(value)) for name, value in given.items()]
        if (key := (made[0], *(each.SerializeToString() for each in inputs))) not in self._opened:
            graph = helper.make_graph([node], "node", inputs, list(map(helper.make_empty_tensor_value_info, made)))
            whole = self._model
            part = helper.make_model(
                graph, ir_version=whole.ir_version, opset_imports=whole.opset_import, functions=whole.functions
            )
            self._opened[key] = self._open(part.SerializeToString())
        results = self._opened[key](None, given)
        return {name: np.asarray(each) if np.isscalar(each) else each for name, each in zip(made, results, strict=True)}


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """Yield the names of the node's inputs, and of all that its subgraphs read."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list):  # a sequence, whose tensors may differ in shape
        kind = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else onnx.TensorProto.FLOAT
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(kind, None))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _with_unsigned_weights(node: onnx.NodeProto, given: Values) -> tuple[onnx.NodeProto, Values]:
    """Shift signed weights to unsigned. Without VNNI, ONNX Runtime's mixed-sign products of bytes can saturate."""
    if node.op_type not in BYTE_WEIGHTS:
        return node, given
    weights, zero = BYTE_WEIGHTS[node.op_type]
    names = [*node.input, *[""] * (zero + 1 - len(node.input))]
    if given[names[0]].dtype == np.int8 or given[names[weights]].dtype != np.int8:
        return node, given
    unsigned, given = helper.make_node("", [], []), dict(given)
    for at in (weights, zero):
        signed, names[at] = given.get(names[at], 0), f"{node.output[0]}/unsigned{at}"
        given[names[at]] = np.asarray(np.add(signed, 128, dtype=int), np.uint8)
    unsigned.CopyFrom(node)
    unsigned.input[:] = names
    return unsigned, {name: given[name] for name in names if name}
