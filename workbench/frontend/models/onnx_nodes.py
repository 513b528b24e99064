"""Rewrites the nodes that ONNX Runtime computes less exactly than they are defined, for use as a reference."""

from typing import Any

import numpy as np
import onnx

Values = dict[str, Any]
ROUNDED_DATA = 4  # the accuracy level at which `MatMulNBits` may round its data to 8 bits
# For each product of bytes, the places of its weights and of their zero point among its inputs.
BYTE_WEIGHTS = {
    "MatMulInteger": (1, 3),
    "ConvInteger": (1, 3),
    "QLinearMatMul": (3, 5),
    "QLinearConv": (3, 5),
    "QGemm": (3, 5),
    "QAttention": (1, 7),
    "MatMulIntegerToFloat": (1, 5),
    "DynamicQuantizeMatMul": (1, 3),
}


def accuracy_level(node: onnx.NodeProto) -> int:
    return next((each.i for each in node.attribute if each.name == "accuracy_level"), 0)


def is_inexact(node: onnx.NodeProto) -> bool:
    return accuracy_level(node) > 1 or node.op_type in (*BYTE_WEIGHTS, "DynamicQuantizeLSTM")


def exact_form(node: onnx.NodeProto, given: Values) -> tuple[onnx.NodeProto, Values]:
    """Return the node to run in place of this one, and its inputs."""
    if not is_inexact(node):
        return node, given
    exact, given = onnx.NodeProto.FromString(node.SerializeToString()), dict(given)
    if node.op_type in BYTE_WEIGHTS:
        _make_weights_unsigned(exact, given)
    elif node.op_type == "DynamicQuantizeLSTM":
        _make_weights_floats(exact, given)
    else:  # the level only allows a runtime to round the activations
        next(each for each in exact.attribute if each.name == "accuracy_level").i = 1
    return exact, {name: given[name] for name in exact.input if name}


def _make_weights_unsigned(node: onnx.NodeProto, given: Values) -> None:
    """Without VNNI, ONNX Runtime's mixed-sign products of bytes can saturate."""
    weights, zero = BYTE_WEIGHTS[node.op_type]
    names = [*node.input, *[""] * (zero + 1 - len(node.input))]
    if given[names[0]].dtype != np.int8 and given[names[weights]].dtype == np.int8:
        for at in (weights, zero):
            signed, names[at] = given.get(names[at], 0), f"{node.output[0]}/unsigned{at}"
            given[names[at]] = np.asarray(np.add(signed, 128, dtype=int), np.uint8)
        node.input[:] = names


def _make_weights_floats(node: onnx.NodeProto, given: Values) -> None:
    """ONNX Runtime also rounds the state at each step, which the operator does not ask for."""
    names = list(node.input)
    for at, settings in ((1, names[8:10]), (2, names[10:12])):
        steps = given[names[at]].astype("float32").swapaxes(1, 2)
        scale, zero = (given[name].reshape(len(steps), -1, 1) for name in settings)
        names[at] = f"{node.output[0]}/floats{at}"
        given[names[at]] = np.ascontiguousarray((steps - zero) * scale)
    node.op_type, node.domain, node.input[:] = "LSTM", "", names[:8]
