"""A model ready to be studied: its Relax form, example inputs and reference outputs."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench.checking import other_inputs, require_informative
from workbench.compiler.network import Network, as_array
from workbench.models.importing import export, import_program


@dataclass(frozen=True)
class Model:
    name: str
    network: Network
    inputs: tuple[np.ndarray, ...]
    expected: tuple[np.ndarray, ...]
    source: torch.nn.Module | Path  # the module, or the .pt2 or .onnx file
    program: torch.export.ExportedProgram | None  # None for ONNX

    def onnx_file(self, folder: Path) -> Path:
        if self.program is None:
            assert isinstance(self.source, Path)
            return self.source
        if not (path := folder / "model.onnx").exists():
            logging.getLogger("torch.onnx").setLevel(logging.ERROR)
            with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
                warnings.simplefilter("ignore")
                torch.onnx.export(self.program, (), path, verbose=False)
        return path


def torch_outputs(module: Callable[..., Any], inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    with torch.no_grad():
        result = module(*(torch.tensor(array) for array in inputs))
    return tuple(as_array(leaf) for leaf in torch.utils._pytree.tree_leaves(result) if leaf is not None)


def reference(
    run: Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]], inputs: Sequence[np.ndarray]
) -> tuple[np.ndarray, ...]:
    expected = tuple(run(inputs))
    require_informative(expected, run(other_inputs(inputs)))
    return expected


def from_module(name: str, module: torch.nn.Module, inputs: Sequence[Any]) -> Model:
    """`module` must be in evaluation mode."""
    arrays = tuple(as_array(value) for value in inputs)
    program = export(module, arrays)
    expected = reference(lambda values: torch_outputs(module, values), arrays)
    return Model(name, import_program(program), arrays, expected, module, program)
