"""Quantises a model to int8 with ONNX Runtime's quantiser. The result is an ONNX file in QDQ form."""

import ast
import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from workbench.errors import InputError, first_line
from workbench.importers.onnx.graph import fed_inputs
from workbench.models.onnx_runtime import import_onnxruntime
from workbench.runtime.arrays import as_inputs
from workbench.runtime.checking import Arrays, Outputs

PRODUCTS = ["Conv", "MatMul", "Gemm"]
PER_CHANNEL_OPSET = 13


def is_quantised(model: onnx.ModelProto) -> bool:
    return any(mark in node.op_type for node in model.graph.node for mark in ("uantize", "QLinear", "Integer"))


def calibration_cases(given: Any, example: Arrays) -> list[Outputs]:
    """Each is one call's inputs, shaped as the example's are."""
    if isinstance(given, str | Path):
        return calibration_cases(_read_cases(Path(given).expanduser(), example), example)
    if not isinstance(given, Iterable) or hasattr(given, "shape"):
        raise InputError(
            f"calibration: must be a list with the inputs of one call in each item, got {type(given).__name__}"
        )
    cases, wanted = [as_inputs(each) for each in given], _forms(example)
    for number, case in enumerate(cases):
        if _forms(case) != wanted:
            raise InputError(f"calibration: item {number} must be {wanted}, as the example is; got {_forms(case)}")
        if not all(np.isfinite(each).all() for each in case):
            raise InputError(f"calibration: item {number} has values that are not finite")
    if not cases:
        raise InputError("calibration: it holds no inputs")
    return cases


def _forms(inputs: Arrays) -> str:
    return ", ".join(f"{each.dtype} {list(each.shape)}" for each in inputs)


def _read_cases(path: Path, example: Arrays) -> list[Outputs]:
    """An array for each input, in order, with the cases stacked along its first axis or joined along the batch."""
    try:
        stored = np.load(path)
        arrays = [stored] if isinstance(stored, np.ndarray) else list(stored.values())
    except Exception as error:  # numpy, zipfile and zlib each have their own
        raise InputError(f"calibration: {path} cannot be read as a .npy or .npz file: {first_line(error)}") from error
    pairs = list(zip(arrays, example, strict=False))
    fit = all(
        array.dtype.kind == like.dtype.kind
        and like.shape[1:] in (array.shape[1:], array.shape[2:])
        and not array.size % like.size
        for array, like in pairs
    )
    if len(arrays) != len(example) or not fit or len({array.size // like.size for array, like in pairs}) > 1:
        raise InputError(f"calibration: {path} holds {_forms(arrays)}; it must hold equal stacks of {_forms(example)}")
    return list(zip(*(array.astype(like.dtype).reshape(-1, *like.shape) for array, like in pairs), strict=True))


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
