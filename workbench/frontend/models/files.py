"""Reads `.pt2` and `.onnx` files, and writes `.pt2` files."""

import contextlib
import io
import json
import logging
import warnings
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench.common.errors import InputError, as_input_error
from workbench.frontend.importers.pytorch import constant_inputs
from workbench.frontend.models.sources import Source, TorchSource
from workbench.frontend.torch_internals import tree_leaves, tree_unflatten
from workbench.runtime.arrays import as_array

CHECKPOINTS = (".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".bin", ".tar")
SUFFIXES = (".pt2", ".onnx", ".safetensors", *CHECKPOINTS)
EXPORT_ADVICE = "Save the model with torch.export.save(torch.export.export(model, inputs), 'model.pt2')"
ORIGINS = ("stack_trace", "from_node", "source_fn_stack", "custom")  # the notes on a node that hold paths

Shapes = Sequence[Sequence[int]]


def open_file(path: Path, input_shapes: Shapes = (), inputs: Sequence[Any] = ()) -> Source:
    """Open a model file. Without `inputs` it takes a .pt2 file's own example, or else random inputs."""
    require_model_file(path)
    load = _load_pt2 if path.suffix.lower() == ".pt2" else _load_onnx
    source = load(path, input_shapes, tuple(map(as_array, inputs)))
    source.name, source.path = path.name, path
    return source


def require_model_file(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix in CHECKPOINTS:
        raise InputError(f"model: {path} is a pickled checkpoint, which could run any code if loaded. {EXPORT_ADVICE}.")
    if suffix not in (".pt2", ".onnx"):
        raise InputError(f"model: {path} is neither a .pt2 nor an .onnx file. {EXPORT_ADVICE}.")
    if not path.is_file():
        raise InputError(f"model: there is no file {path}")


def read_pt2(path: Path) -> torch.export.ExportedProgram:
    logging.getLogger("torch.export").setLevel(logging.ERROR)
    with as_input_error(f"model: {path} is damaged or not a .pt2 file. {EXPORT_ADVICE}. Reading it failed", Exception):
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} fails its checksum")
            _refuse_pickles(path, archive)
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


def _load_pt2(path: Path, input_shapes: Shapes, inputs: tuple[np.ndarray, ...]) -> Source:
    program = read_pt2(path)
    if not inputs and not input_shapes and program.example_inputs:
        inputs = tuple(map(as_array, tree_leaves(program.example_inputs)))
    if constant_inputs(program) and inputs:
        return TorchSource(FlatCall(program), inputs)
    declared = {
        node.name: node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs
    }
    shapes = {
        name: [size if isinstance(size, int) else str(size) for size in value.shape] for name, value in declared.items()
    }
    dtypes = [torch.empty(0, dtype=value.dtype).numpy().dtype for value in declared.values()]
    inputs = _example_inputs(path, shapes, dtypes, input_shapes, inputs)
    return TorchSource(FlatCall(program), inputs, None if program.range_constraints else program)


class FlatCall(torch.nn.Module):
    """An exported program that takes all its inputs by position."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        self.model, self._structure = program.module(), program.call_spec.in_spec
        self.exported = lambda: program

    def forward(self, *inputs: torch.Tensor) -> Any:
        positional, named = tree_unflatten(inputs, self._structure)
        return self.model(*positional, **named)


def _load_onnx(path: Path, input_shapes: Shapes, inputs: tuple[np.ndarray, ...]) -> Source:
    import onnx

    from workbench.frontend.importers.onnx.graph import fed_inputs
    from workbench.frontend.models.onnx_source import OnnxSource, declared_shapes

    with as_input_error(f"model: {path} is damaged or not an ONNX file. Export it again. Reading it failed", Exception):
        proto = onnx.load(path)
        onnx.checker.check_model(path)
    if others := [value.name for value in fed_inputs(proto) if not value.type.HasField("tensor_type")]:
        raise InputError(f"model: input {others[0]!r} of {path} is not a tensor, and a program takes only tensors")
    types = {value.name: value.type.tensor_type for value in fed_inputs(proto)}
    dtypes = [onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type) for kind in types.values()]
    return OnnxSource(path, proto, _example_inputs(path, declared_shapes(proto), dtypes, input_shapes, inputs))


def _example_inputs(
    path: Path, declared: dict[str, list[Any]], dtypes: list[Any], input_shapes: Shapes, inputs: tuple[np.ndarray, ...]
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
