"""Runs ONNX Runtime's quantiser, which writes an int8 ONNX file in QDQ form."""

import ast
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from workbench.common.errors import InputError, first_line
from workbench.frontend.importers.onnx.graph import fed_inputs, keep_pytorchs_index_ranges
from workbench.frontend.models.onnx_runtime import import_onnxruntime
from workbench.runtime.checking import Arrays

PRODUCTS = ["Conv", "MatMul", "Gemm"]
PER_CHANNEL_OPSET = 13
MASK_SIZE = 50  # a constant this large can switch a value off
BOUNDING = ("Softmax", "Sigmoid", "Tanh", "Exp", "Relu")  # nothing of a mask's size is left in their results


def write_qdq(source: Path, cases: Iterable[Arrays], folder: Path, from_pytorch: bool) -> tuple[Path, Path]:
    """Write a float32 copy whose nodes are named after the layers, and the quantised file. Returns both paths.

    Activations are uint8 per tensor, calibrated on their minimum and maximum. Weights are int8 per channel.
    """
    import_onnxruntime()
    from onnxruntime import quantization

    model, named, result = onnx.load(source), folder / "float32.onnx", folder / "int8.onnx"
    names = [each.name for each in fed_inputs(model)]
    feeds = (dict(zip(names, case, strict=True)) for case in cases)
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})()
    # Attention scores and residual sums do not fit 8 bits, so in such a model only products' inputs are quantised.
    read = {name for node in model.graph.node for name in node.input}
    has_attention = any(node.op_type == "Softmax" and node.output[0] in read for node in model.graph.node)
    only_products = {
        "op_types_to_quantize": PRODUCTS,
        "extra_options": {"OpTypesToExcludeOutputQuantization": PRODUCTS},
    }
    logging.disable(logging.WARNING)  # its advice, which goes to the root logger
    try:
        if min(each.version for each in model.opset_import if not each.domain) < PER_CHANNEL_OPSET:
            model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
        if from_pytorch:
            keep_pytorchs_index_ranges(model)
        _name_after_layers(model)
        onnx.save(model, named)
        settings = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        settings["nodes_to_exclude"] = list(_kept_in_floats(model.graph))
        with np.errstate(all="ignore"):  # it also finds the range of an infinite mask, and never uses it
            quantization.quantize_static(named, result, reader, **settings, **only_products if has_attention else {})
    except Exception as error:  # it raises many kinds
        raise InputError(f"model: ONNX Runtime cannot quantise it: {first_line(error)}") from error
    finally:
        logging.disable(logging.NOTSET)
    return named, result


def _kept_in_floats(graph: onnx.GraphProto) -> Iterator[str]:
    """Name the nodes that may make, apply or carry a mask. Its huge values would use up the whole 8-bit range.

    The graph decides this, since the calibration inputs need not mask anything. A node is quantised only if all that
    it reads is a small constant, or comes from a product by way of such nodes.
    """
    constants, activations = {each.name: each for each in graph.initializer}, {""}

    def is_plain(name: str) -> bool:
        return name in activations or (name in constants and not _is_large(constants[name]))

    for node in graph.node:
        tensors = [each.t for each in node.attribute if each.HasField("t")]
        if node.op_type == "Constant" and tensors:
            constants[node.output[0]] = tensors[0]
        elif node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
        else:
            operands = node.input if node.op_type not in PRODUCTS else node.input[2:] if node.op_type == "Gemm" else []
            reads_no_mask = all(map(is_plain, operands)) and not any(map(_is_large, tensors))
            is_safe = reads_no_mask and node.op_type not in ("Where", "Softmax", "Constant")
            if not is_safe:
                yield node.name
            if is_safe or node.op_type in BOUNDING:
                activations.update(node.output)


def _is_large(tensor: onnx.TensorProto) -> bool:
    values = numpy_helper.to_array(tensor)
    return values.dtype.kind == "f" and bool(np.abs(values).max(initial=0) >= MASK_SIZE)


def _name_after_layers(model: onnx.ModelProto) -> None:
    """Rename the nodes. PyTorch's exporter only numbers them, but their metadata or weights name their layers."""
    seen: Counter[str] = Counter()
    for node in model.graph.node:
        notes = {each.key: each.value for each in node.metadata_props}
        scopes = ast.literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]"))[-2:-1]
        owners = [name.removesuffix(".weight") for name in node.input if name.endswith(".weight")]
        name = next(filter(None, [*owners, *scopes, node.name, node.op_type]))
        seen[name] += 1
        node.name = name if seen[name] == 1 else f"{name}/{node.op_type}_{seen[name]}"
