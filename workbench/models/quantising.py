"""Quantises a model to int8 with ONNX Runtime's quantiser. The result is an ONNX file in QDQ form."""

import ast
import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import onnx

from workbench.errors import InputError, first_line
from workbench.importers.onnx.graph import fed_inputs
from workbench.models.onnx_runtime import import_onnxruntime
from workbench.runtime.checking import Arrays

PRODUCTS = ["Conv", "MatMul", "Gemm"]
PER_CHANNEL_OPSET = 13


def quantise(source: Path, cases: Iterable[Arrays], folder: Path) -> tuple[Path, Path]:
    """Returns the float file, with its nodes named after the model's layers, and the quantised one.

    Activations are uint8 by tensor, from their extremes; weights are int8 by channel.
    """
    import_onnxruntime()
    from onnxruntime import quantization

    model, named, result = onnx.load(source), folder / "float32.onnx", folder / "int8.onnx"
    names = [each.name for each in fed_inputs(model)]
    feeds = (dict(zip(names, case, strict=True)) for case in cases)
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})()
    # Attention's masks and residual sums span ranges that 8 bits cannot hold, so there only the products' inputs are.
    has_attention = sum(node.op_type == "Softmax" for node in model.graph.node) > 1
    only_products = {
        "op_types_to_quantize": PRODUCTS,
        "extra_options": {"OpTypesToExcludeOutputQuantization": PRODUCTS},
    }
    logging.disable(logging.WARNING)  # its advice, which goes to the root logger
    try:
        if min(each.version for each in model.opset_import if not each.domain) < PER_CHANNEL_OPSET:
            model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
        _name_after_layers(model)
        onnx.save(model, named)
        settings = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(named, result, reader, **settings, **only_products if has_attention else {})
    except Exception as error:  # it raises many kinds
        raise InputError(f"model: ONNX Runtime cannot quantise it: {first_line(error)}") from error
    finally:
        logging.disable(logging.NOTSET)
    return named, result


def _name_after_layers(model: onnx.ModelProto) -> None:
    """PyTorch's exporter numbers the nodes, and notes their modules beside them or in their weights' names."""
    seen: Counter[str] = Counter()
    for node in model.graph.node:
        notes = {each.key: each.value for each in node.metadata_props}
        scopes = ast.literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]"))[-2:-1]
        owners = [name.removesuffix(".weight") for name in node.input if name.endswith(".weight")]
        name = next(filter(None, [*owners, *scopes, node.name, node.op_type]))
        seen[name] += 1
        node.name = name if seen[name] == 1 else f"{name}/{node.op_type}_{seen[name]}"
