"""Quantises a source by way of an ONNX file: to int8 by ONNX Runtime's quantiser, and to weights in groups by ours."""

import ast
import functools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from workbench.common.errors import InputError, as_input_error, first_line
from workbench.common.files import PrivateFolder
from workbench.common.mixes import Mix
from workbench.common.precisions import GROUPED_BITS, INT8, QUANTISED
from workbench.compiler.cache import cached_files
from workbench.frontend.importers.onnx.graph import fed_inputs, keep_pytorchs_index_ranges, names_of
from workbench.frontend.importers.pytorch import written_inputs
from workbench.frontend.models.grouped_onnx import group_weights
from workbench.frontend.models.onnx_files import read_onnx
from workbench.frontend.models.onnx_runtime import import_onnxruntime
from workbench.frontend.models.onnx_source import OnnxSource
from workbench.frontend.models.quantisation_loss import MASK_SIZE, PRODUCTS, require_small_loss
from workbench.frontend.models.sources import Source, TorchSource
from workbench.runtime.arrays import describe_arrays, shapes_of
from workbench.runtime.checking import Arrays, Outputs

PER_CHANNEL_OPSET = 13
BOUNDING = ("Softmax", "Sigmoid", "Tanh", "Exp", "Relu")  # nothing of a mask's size is left in their results


class Cases(list[Outputs]):
    """A calibration that has been read already: the flat inputs of each call."""


def quantise(
    source: Source, mix: Mix, calibration: Any, max_loss: float, for_study: bool, seed: int, cache: bool
) -> OnnxSource:
    """Calibrate the source, and refuse it if it has side effects or loses too much. `with_dtype` has the details."""
    if source.is_quantised:
        raise InputError(f"{'dtype' if calibration is None else 'calibration'}: the model is quantised already")
    if calibration is None and INT8 not in mix.dtypes:
        calibration = Cases([source.inputs])  # weights in groups need no ranges
    elif for_study and calibration is None and source.has_random_weights:
        calibration = shuffled_cases(source, 2, seed)
    cases = calibration_cases(calibration, source)
    cases, held_out = (cases[:-1] or cases, cases[-1]) if for_study else (cases, source.inputs)
    label = " and ".join(sorted(mix.dtypes.intersection(QUANTISED)))
    require_quantisable(source, label)
    folder = PrivateFolder()
    files = folder.path / "float32.onnx", folder.path / "quantised.onnx"
    source.run(source.inputs)  # its signature then has the outputs' structure, which ONNX loses

    @functools.cache
    def opened(file: Path) -> OnnxSource:
        return OnnxSource(file, onnx.load(file), source.inputs, source.signature, folder)

    def write() -> None:
        onnx.save(named_onnx(source, keeps_names=mix.is_by_layer), files[0])
        if INT8 in mix.dtypes:
            _write_qdq(opened(files[0]), mix, cases, files[1])
        if not mix.dtypes.isdisjoint(GROUPED_BITS):
            group_weights(model := onnx.load(files[INT8 in mix.dtypes]), opened(files[0]), mix, cases)
            onnx.save(model, files[1])
        if max_loss < np.inf:
            require_small_loss(opened(files[1]), opened(files[0]), source, [*cases, held_out], max_loss, label)

    if cache:
        arrays = [array for case in (*cases, held_out) for array in case]
        cached_files([repr((mix, max_loss, source.ranges)), *source.identity(), *arrays], write, files)
    else:
        write()
    original, quantised = map(opened, files)
    quantised.name = original.name = source.name
    quantised.original, quantised.held_out, quantised.kernels = original, held_out, source.kernels
    quantised.ranges, quantised.quantised_to = source.ranges, mix.coarsest if len(mix.dtypes) == 1 else label
    return quantised.informative() if for_study else quantised


def shuffled_cases(source: Source, count: int, seed: int) -> Cases:
    """Return the example and shuffled copies of it, which are just as typical if it is random."""
    shuffle = np.random.default_rng(seed).permutation
    copies = (tuple(shuffle(each.reshape(-1)).reshape(each.shape) for each in source.inputs) for _ in range(count - 1))
    return Cases([source.inputs, *copies])


def calibration_cases(given: Any, source: Source) -> list[Outputs]:
    """Read and validate the keyword `calibration`. Each case holds the inputs of one call, shaped like the example."""
    example, ranges = source.inputs, source.ranges
    if isinstance(given, Cases):
        return given
    if given is None:
        raise InputError(
            "calibration: int8 takes its ranges from typical inputs. Give a list with the inputs of one call in each "
            f"item, or a .npy or .npz file of them; a call here takes {describe_arrays(example)}"
        )
    if isinstance(given, str | Path):
        cases = _read_cases(Path(given).expanduser(), example, source.signature.names)
    elif not isinstance(given, Iterable) or isinstance(given, Mapping) or hasattr(given, "shape"):
        raise InputError(
            f"calibration: must be a list with the inputs of one call in each item, got {type(given).__name__}"
        )
    else:
        cases = [source.signature.arrays(each, f"calibration: in item {number}") for number, each in enumerate(given)]
    wanted = describe_arrays(example)
    for number, case in enumerate(cases):
        if ranges and [each.dtype for each in case] == [each.dtype for each in example]:
            try:
                ranges.numbers(shapes_of(case))
            except InputError as error:
                raise InputError(f"calibration: in item {number}, {error}") from None
        elif describe_arrays(case) != wanted:
            raise InputError(
                f"calibration: item {number} must be {wanted}, as the example is; got {describe_arrays(case)}"
            )
        if any(np.isnan(each).any() for each in case):  # an infinity may be a mask
            raise InputError(f"calibration: item {number} holds NaN")
    if not cases:
        raise InputError("calibration: it holds no inputs")
    return cases


def _read_cases(path: Path, example: Arrays, names: list[str]) -> list[Outputs]:
    """Read one array for each input, with the cases stacked along a new first axis or joined along the batch."""
    with as_input_error(f"calibration: {path} cannot be read as a .npy or .npz file", Exception):
        stored = np.load(path)
        named = {"": stored} if isinstance(stored, np.ndarray) else dict(stored)
    arrays = [named[name] for name in (names if set(names) == set(named) else named)]
    pairs = list(zip(arrays, example, strict=False))
    fit = all(
        array.dtype.kind == like.dtype.kind
        and like.shape[1:] in (array.shape[1:], array.shape[2:])
        and not array.size % like.size
        for array, like in pairs
    )
    if len(arrays) != len(example) or not fit or len({array.size // like.size for array, like in pairs}) > 1:
        found, wanted = describe_arrays(arrays), describe_arrays(example)
        raise InputError(f"calibration: {path} holds {found}; it must hold equal stacks of {wanted}")
    return list(zip(*(array.astype(like.dtype).reshape(-1, *like.shape) for array, like in pairs), strict=True))


def require_quantisable(source: Source, dtype: str) -> None:
    """ONNX has no side effects, so the quantised model would lose them."""
    if not isinstance(source, OnnxSource | TorchSource):
        raise InputError(f"dtype: {dtype} quantises a PyTorch or ONNX model, and not a Relax module")
    if not isinstance(source, TorchSource):
        return
    source.run(source.inputs)  # this refuses state that is kept outside a buffer
    signature = source.decomposed.graph_signature
    inputs = [source.signature.names[number] for number in written_inputs(source.decomposed)]
    if written := [*signature.buffers_to_mutate.values(), *inputs]:
        raise InputError(
            f"dtype: {dtype} cannot keep state, and the model writes into {', '.join(map(repr, written))} at each "
            "call. Use float32, or have the model take its state as an input and return the new one"
        )


def named_onnx(source: Source, keeps_names: bool) -> onnx.ModelProto:
    """Return the model in ONNX, with its nodes named after its layers. A file's own names stay if `keeps_names`."""
    with as_input_error("model: quantising needs it in ONNX, and the export fails", Exception):
        model = read_onnx(source.onnx_file())
        if min(each.version for each in model.opset_import if not each.domain) < PER_CHANNEL_OPSET:
            model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
    if isinstance(source, TorchSource):
        keep_pytorchs_index_ranges(model)
    _name_after_layers(model, keeps_names and not isinstance(source, TorchSource))
    return model


def _write_qdq(original: OnnxSource, mix: Mix, cases: Iterable[Arrays], result: Path) -> None:
    """Activations are uint8 per tensor, calibrated on their minimum and maximum. Weights are int8 per channel."""
    import_onnxruntime()
    from onnxruntime import quantization

    model = original.model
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
    others = [node.name for node in model.graph.node if mix.dtype_of(node.name) != INT8]
    logging.disable(logging.WARNING)  # its advice, which goes to the root logger
    try:
        settings = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        settings["nodes_to_exclude"] = [*_kept_in_floats(model.graph), *others]
        settings |= only_products if has_attention else {}
        with np.errstate(all="ignore"):  # it also finds the range of an infinite mask, and never uses it
            quantization.quantize_static(original.path, result, reader, **settings)
    except Exception as error:  # it raises many kinds
        raise InputError(f"model: ONNX Runtime cannot quantise it: {first_line(error)}") from error
    finally:
        logging.disable(logging.NOTSET)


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


def _name_after_layers(model: onnx.ModelProto, keeps_names: bool) -> None:
    """Rename the nodes. PyTorch's exporter only numbers them, but their metadata or weights name their layers."""
    seen: Counter[str] = Counter()
    for node in model.graph.node:
        notes = {each.key: each.value for each in node.metadata_props}
        scopes = ast.literal_eval(notes.get("pkg.torch.onnx.name_scopes", "[]"))[-2:-1]
        owners = [name.removesuffix(".weight") for name in node.input if name.endswith(".weight")]
        name = names_of(node)[0] if keeps_names else next(filter(None, [*owners, *scopes, node.name, node.op_type]))
        seen[name] += 1
        node.name = name if seen[name] == 1 else f"{name}/{node.op_type}_{seen[name]}"
