"""Exports a torch module without changing it."""

import contextlib
import functools
import io
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from workbench.common.errors import InputError, first_line
from workbench.frontend.models.arguments import as_tensor, taking_flat_inputs
from workbench.frontend.models.hidden_state import naming_state
from workbench.frontend.models.snapshot import evaluating
from workbench.frontend.torch_internals import buffers_of, is_persistent
from workbench.runtime.arrays import as_array
from workbench.runtime.signature import Signature


def export(
    module: torch.nn.Module, inputs: Sequence[Any], dynamic_shapes: Any = None, signature: Signature | None = None
) -> torch.export.ExportedProgram:
    """Export the module in evaluation mode. If that fails, scalar inputs are tried as fixed Python numbers.

    `inputs` and `dynamic_shapes` are flat, and so is the export. By default, the module takes them as they are.
    """
    signature = signature or Signature.of_call((tuple(inputs), {}))[0]
    arrays, errors = [as_array(value) for value in inputs], []
    attempts = (tuple(each.ndim == 0 and each.dtype.kind in kinds for each in arrays) for kinds in ("", "biu", "biuf"))
    logging.getLogger("torch._export.non_strict_utils").setLevel(logging.ERROR)
    logging.getLogger("torch.fx.experimental.symbolic_shapes").setLevel(logging.CRITICAL)
    for as_numbers in dict.fromkeys(attempts):
        values = tuple(
            each.item() if plain else as_tensor(each) for each, plain in zip(arrays, as_numbers, strict=True)
        )
        try:
            # oneDNN's recurrent layers are opaque. When export fails it prints the graph so far.
            with (
                evaluating(module),
                torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
                contextlib.redirect_stderr(io.StringIO()),
                warnings.catch_warnings(),
                taking_flat_inputs(module, signature),
                mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True),
            ):
                warnings.filterwarnings("ignore", "The tensor attribute")  # it may be state; hidden_state decides
                _prepare_buffers(module)
                return torch.export.export(module, values, dynamic_shapes=dynamic_shapes and (tuple(dynamic_shapes),))
        except Exception as error:
            errors.append(error)
    with naming_state(module, signature, arrays):
        raise InputError(f"model: torch.export cannot trace it on these inputs: {first_line(errors[0])}") from errors[0]


def _prepare_buffers(module: torch.nn.Module) -> None:
    """Replace each buffer with a copy, so that the export shares no memory with the module or between buffers.

    A buffer that `forward` creates becomes a plain attribute, or PyTorch would trace it as a write into an input.
    """

    def register(part: torch.nn.Module, name: str, tensor: Any, persistent: bool = True) -> None:
        if name in buffers_of(part):
            type(part).register_buffer(part, name, tensor, is_persistent(part, name))
        else:
            vars(part)[name] = tensor

    for part in module.modules():
        vars(part)["register_buffer"] = functools.partial(register, part)
        for name, buffer in list(buffers_of(part).items()):
            if buffer is None:
                vars(part)[name] = buffers_of(part).pop(name)
            else:
                buffers_of(part)[name] = buffer.detach().clone()


def write_onnx(program: torch.export.ExportedProgram, folder: Path) -> Path:
    """Write the program as `model.onnx` in the folder, unless that is there already."""
    if not (path := folder / "model.onnx").exists():
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            torch.onnx.export(program, (), path, verbose=False)
    return path
