"""Opens `.pt2`, `.onnx` and `.py` files, and writes `.pt2` files."""

import collections
import contextlib
import io
import json
import logging
import re
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import ConstantArgument, InputKind

from workbench.common.errors import InputError, as_input_error
from workbench.common.files import MODEL_SUFFIXES
from workbench.frontend.models.arguments import Exported
from workbench.frontend.models.modules import open_module
from workbench.frontend.models.problems import read_problem
from workbench.frontend.models.sources import Source, TorchSource
from workbench.frontend.models.widening import is_narrow, widened_export
from workbench.frontend.torch_internals import (
    is_known_container,
    register_container,
    register_namedtuple,
    tree_unflatten,
)
from workbench.runtime.arrays import as_arrays_of_numbers
from workbench.runtime.signature import Signature, as_call
from workbench.runtime.structure import Fields

CHECKPOINTS = (".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".bin", ".tar")
SUFFIXES = (*MODEL_SUFFIXES, ".safetensors", *CHECKPOINTS)
EXPORT_ADVICE = "Save the model with torch.export.save(torch.export.export(model, inputs), 'model.pt2')"
ORIGINS = ("stack_trace", "from_node", "source_fn_stack", "custom")  # the notes on a node that hold paths

Shapes = Sequence[Sequence[int]]


def open_file(path: Path, input_shapes: Shapes = (), inputs: Any = None, seed: int = 0) -> Source:
    """Open a model file. Without `inputs` it takes the file's own example, or else random inputs."""
    require_model_file(path)
    if path.suffix.lower() == ".py":
        if input_shapes:
            raise InputError(f"input_shapes: {path} sets its own sizes, in get_inputs")
        module, own = read_problem(path, seed)
        (source := open_module(module, as_call(inputs if any(as_call(inputs)) else own))).name = path.name
        return source
    is_pt2 = path.suffix.lower() == ".pt2"
    source = (
        open_export(read_pt2(path), path, input_shapes, inputs) if is_pt2 else _open_onnx(path, input_shapes, inputs)
    )
    source.name, source.path = path.name, path
    return source


def require_model_file(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix in CHECKPOINTS:
        raise InputError(f"model: {path} is a pickled checkpoint, which could run any code if loaded. {EXPORT_ADVICE}.")
    if suffix not in MODEL_SUFFIXES:
        raise InputError(f"model: {path} is neither a .pt2, an .onnx nor a .py file. {EXPORT_ADVICE}.")
    if not path.is_file():
        raise InputError(f"model: there is no file {path}")


def read_pt2(path: Path) -> torch.export.ExportedProgram:
    logging.getLogger("torch.export").setLevel(logging.ERROR)
    with as_input_error(f"model: {path} is damaged or not a .pt2 file. {EXPORT_ADVICE}. Reading it failed", Exception):
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} fails its checksum")
            _refuse_pickles(path, archive)
            _stand_in_for_classes(archive)
        return torch.export.load(path)


def save_without_paths(program: torch.export.ExportedProgram, path: Path) -> None:
    """Save the program without the source file and line that PyTorch stores with each node."""
    graphs = [each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)]
    notes = {node: node.meta for graph in graphs for node in graph.nodes}
    try:
        for node, meta in notes.items():
            node.meta = {key: value for key, value in meta.items() if key not in ORIGINS}
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            torch.export.save(program, path)
    finally:
        for node, meta in notes.items():
            node.meta = meta


def _refuse_pickles(path: Path, archive: zipfile.ZipFile) -> None:
    """torch.export.load unpickles whatever an archive asks it to, and loads any native code in it."""
    for name in archive.namelist():
        unsafe = name.endswith((".pkl", ".so")) or "_obj_" in name
        if name.endswith("_config.json"):
            unsafe = any(entry.get("use_pickle") for entry in json.loads(archive.read(name))["config"].values())
        elif name.endswith(".pt") and (content := archive.read(name)):
            try:
                torch.load(io.BytesIO(content), weights_only=True)
            except Exception:
                unsafe = True
        if unsafe:
            raise InputError(
                f"model: {path} holds pickled objects ({name}), which could run any code. {EXPORT_ADVICE}."
            )


def _stand_in_for_classes(archive: zipfile.ZipFile) -> None:
    """PyTorch opens a file only if it knows the classes of its inputs and outputs. Importing one could run any code."""
    files = (name for name in archive.namelist() if re.search(r"/models/.*\.json$", name))
    graphs = [json.loads(archive.read(name))["graph_module"] for name in files]
    for name, stored in (item for graph in graphs for item in graph.get("treespec_namedtuple_fields", {}).items()):
        if not is_known_container(name):
            register_namedtuple(collections.namedtuple("Outputs", stored["field_names"]), serialized_type_name=name)
    calls = [call["signature"] for graph in graphs for call in graph["module_call_graph"]]
    waiting = [json.loads(call[key])[1] for call in filter(None, calls) for key in ("in_spec", "out_spec")]
    for spec in waiting:
        waiting += spec["children_spec"]
        if spec["type"] and not is_known_container(spec["type"]):
            module, _, name = spec["type"].rpartition(".")
            register_container(type(name, (Fields,), {"__module__": module}), spec["type"])


def open_export(program: torch.export.ExportedProgram, name: Path | str, input_shapes: Shapes, given: Any) -> Source:
    if is_narrow(node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")):
        program = widened_export(program)
    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    arguments = [spec.arg for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    leaves = [each.value if isinstance(each, ConstantArgument) else values[each.name] for each in arguments]
    module, (args, kwargs) = Exported(program), tree_unflatten(leaves, program.call_spec.in_spec)
    names = program.module_call_graph[0].signature.forward_arg_names or [f"inputs[{n}]" for n in range(len(args))]
    named = dict(zip(names, args, strict=False)) | kwargs
    signature, declared = Signature.of_call(((), named))
    signature = replace(signature, positional=list(named), by_position=len(args)).after_example(as_call(given))
    if not (any(as_call(given)) or input_shapes) and program.example_inputs:
        inputs = as_arrays_of_numbers(signature.flat_inputs(*program.example_inputs))
    else:
        inputs = signature.arrays(given, "example_inputs") if any(as_call(given)) else ()
    if not all(isinstance(each, torch.Tensor) for each in declared):  # PyTorch checks these as it exports again
        if not inputs:
            raise InputError(f"example_inputs: {name} takes numbers as well as tensors, so it needs an example")
        return TorchSource(module, inputs, signature=signature)
    shapes = [[size if isinstance(size, int) else str(size) for size in each.shape] for each in declared]
    dtypes = [torch.empty(0, dtype=each.dtype).numpy().dtype for each in declared]
    inputs = _example_inputs(name, dict(zip(signature.names, shapes, strict=True)), dtypes, input_shapes, inputs)
    return TorchSource(module, inputs, None if program.range_constraints else program, signature=signature)


def _open_onnx(path: Path, input_shapes: Shapes, given: Any) -> Source:
    import onnx

    from workbench.frontend.importers.onnx.graph import fed_inputs
    from workbench.frontend.models.onnx_files import read_onnx
    from workbench.frontend.models.onnx_source import OnnxSource, declared_shapes

    proto = read_onnx(path)
    if others := [value.name for value in fed_inputs(proto) if not value.type.HasField("tensor_type")]:
        raise InputError(f"model: input {others[0]!r} of {path} is not a tensor, and a program takes only tensors")
    types = {value.name: value.type.tensor_type for value in fed_inputs(proto)}
    dtypes = [onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type) for kind in types.values()]
    signature = Signature.of_names(types).after_example(as_call(given))
    inputs = signature.arrays(given, "example_inputs") if any(as_call(given)) else ()
    return OnnxSource(
        path, proto, _example_inputs(path, declared_shapes(proto), dtypes, input_shapes, inputs), signature
    )


def _example_inputs(
    path: Path | str,
    declared: dict[str, list[Any]],
    dtypes: list[Any],
    input_shapes: Shapes,
    inputs: tuple[np.ndarray, ...],
) -> tuple[np.ndarray, ...]:
    """Check the given inputs or shapes against those that the file declares, and return example inputs."""
    shapes = [array.shape for array in inputs] or input_shapes or list(declared.values())
    if len(shapes) != len(declared):
        raise InputError(
            f"input_shapes: {path} has {len(declared)} input(s) ({', '.join(declared)}), got {len(shapes)}"
        )
    for (name, wanted), shape, dtype in zip(declared.items(), shapes, dtypes, strict=True):
        if unknown := [size for size in shape if isinstance(size, str)]:
            example = "x".join("1" if isinstance(size, str) else str(size) for size in shape)
            raise InputError(
                f"model: input {name!r} of {path} has the dynamic dimension {unknown[0]!r}. "
                f"Give every input's size in `input_shapes`, such as {example}."
            )
        if len(shape) != len(wanted) or any(isinstance(a, int) and a != b for a, b in zip(wanted, shape, strict=True)):
            raise InputError(f"input_shapes: input {name!r} of {path} has shape {wanted}, got {list(shape)}")
        if dtype.kind not in "biuf" or dtype.type.__module__ != "numpy":
            raise InputError(f"model: input {name!r} of {path} has the type {dtype}, which is not supported")
    for name, array, dtype in zip(declared, inputs, dtypes, strict=False):
        if not np.can_cast(array.dtype, dtype, "no" if array.ndim else "same_kind"):  # a scalar may be converted
            raise InputError(f"example_inputs: input {name!r} of {path} must be {dtype}, got {array.dtype}")
    if inputs:
        return tuple(array.astype(dtype, copy=False) for array, dtype in zip(inputs, dtypes, strict=True))
    random = np.random.default_rng(0)
    # Zeros and ones are valid as token ids and as masks.
    return tuple(
        np.asarray(random.standard_normal(shape) if dtype.kind == "f" else random.integers(0, 2, shape), dtype)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    )
