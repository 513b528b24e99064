"""Models what each layer would lose in each precision, by rounding its operands in the float32 model."""

import numpy as np
import onnx
import pandas as pd

from workbench.common.precisions import BFLOAT16, GROUPED_BITS, INT8
from workbench.frontend.models.grouped_onnx import constant_names, dense_weights
from workbench.frontend.models.grouping import in_groups
from workbench.frontend.models.onnx_nodes import Values
from workbench.frontend.models.onnx_source import OnnxSource
from workbench.frontend.models.quantisation_loss import PRODUCTS, loss
from workbench.runtime.checking import Arrays

NOISE = 0.01  # of a layer's output, which shows how far its errors carry


def sensitivities(original: OnnxSource, inputs: Arrays) -> pd.DataFrame:
    """Return a row for each product and each precision that it can take.

    `own_loss` is the error of its result on exact inputs, and `output_loss` is what that does to the model's outputs.
    """
    constants, own, results = constant_names(original.model.graph), list[tuple[str, str, float]](), dict[str, Values]()

    def visit(node: onnx.NodeProto, values: Values) -> None:
        if node.op_type in PRODUCTS and node.output[0] not in constants and values[node.output[0]].dtype == np.float32:
            results[node.name] = {node.output[0]: (exact := values[node.output[0]])}
            for dtype, rounded in _rounded_operands(node, values, constants).items():
                given = {name: values[name] for name in node.input if name} | dict(
                    zip(node.input, rounded, strict=False)
                )
                own.append((node.name, dtype, loss([original.run_node(node, given)[node.output[0]]], [exact])))

    outputs, random, gains = original.run_by_node(inputs, visit=visit), np.random.default_rng(0), {}
    for layer, made in results.items():
        noisy = {name: x + NOISE * _size(x) * random.standard_normal(x.shape, "float32") for name, x in made.items()}
        gains[layer] = loss(original.run_by_node(inputs, replaced=noisy), outputs) / NOISE
    table = pd.DataFrame(own, columns=["layer", "dtype", "own_loss"]).fillna({"own_loss": 0})
    # Outputs that are labels do not show small errors, so every layer then counts alike.
    return table.assign(output_loss=table.own_loss * table.layer.map(gains).astype(float).fillna(1))


def _size(x: np.ndarray) -> np.float32:
    return np.float32(np.sqrt(np.mean(np.square(np.nan_to_num(x, posinf=0, neginf=0), dtype=float))))


def _rounded_operands(node: onnx.NodeProto, values: Values, constants: set[str]) -> dict[str, list[np.ndarray]]:
    data, weights = (values[name] for name in node.input[:2])
    found = {BFLOAT16: [each.astype(BFLOAT16).astype("float32") for each in (data, weights)]}
    is_by_row = node.op_type == "Conv" or any(each.name == "transB" and each.i for each in node.attribute)
    depth_axes = tuple(range(1, weights.ndim)) if is_by_row else tuple(range(weights.ndim - 1))
    found[INT8] = [
        _in_bytes(data),
        _by_column(weights, depth_axes) if node.input[1] in constants else _in_bytes(weights),
    ]
    if (rows := dense_weights(node, values, constants)) is not None:
        importance = np.square(data.reshape(-1, data.shape[-1])).sum(0)
        for dtype, bits in GROUPED_BITS.items():
            rounded = in_groups(rows, bits, importance).weights()[:, : rows.shape[1]]
            found[dtype] = [in_groups(data, 8).weights()[..., : data.shape[-1]], rounded if is_by_row else rounded.T]
    return {dtype: list(map(np.ascontiguousarray, each)) for dtype, each in found.items()}


def _in_bytes(x: np.ndarray) -> np.ndarray:
    return _in_steps(x, (x.max(initial=0) - x.min(initial=0)) / 255)


def _by_column(x: np.ndarray, depth_axes: tuple[int, ...]) -> np.ndarray:
    return _in_steps(x, np.abs(x).max(depth_axes, keepdims=True) / 127)


def _in_steps(x: np.ndarray, step: np.ndarray) -> np.ndarray:
    return (np.rint(x / np.where(step > 0, step, 1)) * step).astype("float32")
