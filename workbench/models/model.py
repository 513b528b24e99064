"""A model ready to be studied: its Relax form, example inputs and reference outputs."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench.common.precisions import PRECISIONS
from workbench.compiler.network import Network
from workbench.errors import InputError, first_line
from workbench.models.files import open_file
from workbench.models.rounding import allowances
from workbench.models.sources import Source, TorchSource
from workbench.runtime.arrays import as_array
from workbench.runtime.checking import is_blank, require_informative
from workbench.runtime.example import Example
from workbench.runtime.inputs import informative_case


@dataclass(frozen=True)
class Model:
    name: str
    network: Network
    inputs: tuple[np.ndarray, ...]
    expected: tuple[np.ndarray, ...]
    source: torch.nn.Module | Path  # the module, or the .pt2 or .onnx file
    program: torch.export.ExportedProgram | None  # None for ONNX
    reference: Source
    original: Source | None = None  # of a model that was quantised here, in float32
    _examples: dict[str, Example] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, reference: Source, source: torch.nn.Module | Path) -> "Model":
        """Refuses a model that a wrong program could match, since its times would vouch for nothing."""
        network, expected = reference.network, reference.run(reference.inputs)
        other = informative_case(reference.run, reference.inputs, expected, network.fixed)
        require_informative(expected, *([other[1]] if other else []))
        inputs, expected = other if other and is_blank(expected) else (reference.inputs, expected)
        return cls(name, network, inputs, expected, source, getattr(reference, "program", None), reference)

    def example(self, dtype: str = "float32") -> Example:
        if dtype not in self._examples:
            slack = allowances(self.reference, self.inputs, dtype)
            self._examples[dtype] = Example(self.inputs, self.expected, PRECISIONS[dtype].tolerance, slack)
        return self._examples[dtype]

    def onnx_file(self, folder: Path) -> Path:
        if self.program is None:
            assert isinstance(self.source, Path)
            return self.source
        return write_onnx(self.program, folder)

    def quantised(self, calibration: Any, folder: Path) -> "Model":
        """In int8. A file that is quantised already stays as it is."""
        path, exact = quantised_file(self.reference, calibration, folder)
        if exact is None:
            return self
        return replace(
            Model.of(self.name, open_file(path, inputs=self.inputs), path),
            original=open_file(exact, inputs=self.inputs),
        )


def write_onnx(program: torch.export.ExportedProgram, folder: Path) -> Path:
    if not (path := folder / "model.onnx").exists():
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            torch.onnx.export(program, (), path, verbose=False)
    return path


def quantised_file(source: Source, calibration: Any, folder: Path) -> tuple[Path, Path | None]:
    """The int8 file, and the float32 one that it was made of here. Without `calibration`, the example stands in."""
    from workbench.models import quantising  # ONNX is slow to import
    from workbench.models.onnx_source import OnnxSource

    if isinstance(source, OnnxSource) and quantising.is_quantised(source.model):
        if calibration is not None:
            raise InputError(f"calibration: {source.path} is quantised already")
        return source.path, None
    cases = [source.inputs] if calibration is None else quantising.calibration_cases(calibration, source.inputs)
    if not isinstance(source, OnnxSource | TorchSource):
        raise InputError("dtype: int8 quantises a PyTorch or ONNX model, and not a Relax module")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        path = source.path if isinstance(source, OnnxSource) else write_onnx(source.program, folder)
    except Exception as error:  # the exporter raises many kinds
        raise InputError(f"model: int8 needs it in ONNX, and the export fails: {first_line(error)}") from error
    exact, result = quantising.quantise(path, cases, folder)
    return result, exact


def torch_outputs(module: Callable[..., Any], inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    with torch.no_grad():
        result = module(*(torch.tensor(array) for array in inputs))
    return tuple(as_array(leaf) for leaf in torch.utils._pytree.tree_leaves(result) if leaf is not None)


def from_module(name: str, module: torch.nn.Module, inputs: Sequence[Any]) -> Model:
    return Model.of(name, TorchSource(module, [as_array(value) for value in inputs]), module)
