"""A model ready to be studied: its Relax form, example inputs and reference outputs."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from workbench.common.errors import InputError, first_line
from workbench.common.precisions import MAX_LOSS, PRECISIONS
from workbench.compiler.network import Network
from workbench.frontend.models.calibration_inputs import calibration_cases
from workbench.frontend.models.rounding import allowances
from workbench.frontend.models.sources import Source, TorchSource
from workbench.frontend.models.verifying import Compile, verify
from workbench.runtime.arrays import as_array
from workbench.runtime.checking import Arrays, is_blank, require_informative
from workbench.runtime.example import Example
from workbench.runtime.inputs import informative_case
from workbench.runtime.program import Program
from workbench.runtime.runnable import reason_not_runnable

if TYPE_CHECKING:
    from workbench.frontend.models.onnx_source import OnnxSource


@dataclass(frozen=True)
class Model:
    name: str
    network: Network
    inputs: tuple[np.ndarray, ...]
    expected: tuple[np.ndarray, ...]
    source: torch.nn.Module | Path  # the module, or the .pt2 or .onnx file
    program: torch.export.ExportedProgram | None  # None for ONNX
    reference: Source
    original: "OnnxSource | None" = None  # of a model that was quantised here, in float32
    held_out: Arrays = ()  # the inputs that its loss is measured on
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
            self._examples[dtype] = Example(
                self.inputs, self.expected, PRECISIONS[dtype].tolerance, slack, is_quantised=self.is_quantised
            )
        return self._examples[dtype]

    def onnx_file(self, folder: Path) -> Path:
        if self.program is None:
            assert isinstance(self.source, Path)
            return self.source
        return write_onnx(self.program, folder)

    @property
    def is_quantised(self) -> bool:
        return self.reference.is_quantised

    def in_float32(self) -> "Model":
        """Of a model that was quantised here."""
        assert self.original
        return Model.of(self.name, self.original, self.original.path)

    def quantised(self, calibration: Any, folder: Path, max_loss: float = MAX_LOSS) -> "Model":
        """In int8. The last of several calibration inputs is held out. None becomes the example, which exports hold."""
        if self.is_quantised and calibration is None:
            return self
        *cases, held_out = calibration_cases(calibration, self.inputs)
        original, source = quantised_sources(self.reference, cases or [held_out], held_out, max_loss, folder)
        return replace(Model.of(self.name, source, source.path), original=original, held_out=held_out)

    def checked(self, program: Program, dtype: str, make: Compile) -> Program:
        """The program, after `workbench.compile`'s check if the model is quantised and the program can run here.

        A race sees only the outputs, which may differ by far more than the layers of a quantised model may.
        `make` compiles a part of the network as the program was compiled.
        """
        if self.is_quantised and not reason_not_runnable(program.target):
            verify(program, self.reference, dtype, make)
            program.example = self.example(dtype)  # which is the race's
        return program


def write_onnx(program: torch.export.ExportedProgram, folder: Path) -> Path:
    if not (path := folder / "model.onnx").exists():
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            torch.onnx.export(program, (), path, verbose=False)
    return path


def quantised_sources(
    source: Source, cases: Sequence[Arrays], held_out: Arrays, max_loss: float, folder: Path
) -> tuple["OnnxSource", "OnnxSource"]:
    """The model in ONNX, in float32 and in int8. One that has side effects, or that loses too much, is refused."""
    import onnx  # it is slow to import

    from workbench.frontend.models.onnx_source import OnnxSource
    from workbench.frontend.models.quantisation_loss import require_small_loss
    from workbench.frontend.models.quantising import quantise

    if source.is_quantised:
        raise InputError("calibration: the model is quantised already")
    if not isinstance(source, OnnxSource | TorchSource):
        raise InputError("dtype: int8 quantises a PyTorch or ONNX model, and not a Relax module")
    if isinstance(source, TorchSource):
        _require_no_side_effects(source)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        path = source.path if isinstance(source, OnnxSource) else write_onnx(source.program, folder)
    except Exception as error:  # the exporter raises many kinds
        raise InputError(f"model: int8 needs it in ONNX, and the export fails: {first_line(error)}") from error
    files = quantise(path, cases, folder, from_pytorch=isinstance(source, TorchSource))
    original, quantised = (OnnxSource(each, onnx.load(each), source.inputs) for each in files)
    require_small_loss(quantised, original, source, [*cases, held_out], max_loss)
    return original, quantised


def _require_no_side_effects(source: TorchSource) -> None:
    """ONNX has none, so the quantised model would lose them."""
    source.run(source.inputs)  # it refuses state that is kept outside a buffer
    signature = source.decomposed.graph_signature
    if written := [*signature.buffers_to_mutate.values(), *signature.user_inputs_to_mutate.values()]:
        raise InputError(
            f"dtype: int8 cannot keep state, and the model writes into {', '.join(map(repr, written))} at each call. "
            "Use float32, or have the model take its state as an input and return the new one"
        )


def torch_outputs(module: Callable[..., Any], inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    with torch.no_grad():
        result = module(*(torch.tensor(array) for array in inputs))
    return tuple(as_array(leaf) for leaf in torch.utils._pytree.tree_leaves(result) if leaf is not None)


def from_module(name: str, module: torch.nn.Module, inputs: Sequence[Any]) -> Model:
    return Model.of(name, TorchSource(module, [as_array(value) for value in inputs]), module)
