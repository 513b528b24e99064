"""From whatever the user gave as a model to a source that is ready to compile."""

import numbers
import os
from collections.abc import Mapping
from typing import Any

import torch
import tvm

from workbench.common.errors import InputError
from workbench.common.precisions import INT8, MAX_LOSS
from workbench.compiler.network import Network
from workbench.frontend.importers.own_kernels import OwnKernels
from workbench.frontend.models.calibration_inputs import calibration_cases, shuffled
from workbench.frontend.models.catalog import DEFAULTS, open_model
from workbench.frontend.models.files import FlatCall, Shapes
from workbench.frontend.models.networks import Options
from workbench.frontend.models.sources import Source, TorchSource
from workbench.frontend.relax_source import RelaxSource
from workbench.frontend.torch_internals import tree_leaves
from workbench.runtime.arrays import as_inputs


def open_source(
    model: Any,
    example_inputs: Any = None,
    *,
    params: Mapping[str, Any] | None = None,
    kernels: OwnKernels = Source.kernels,
    options: Options = DEFAULTS,
    input_shapes: Shapes = (),
    seed: int = 0,
    dtype: str = "float32",
    calibration: Any = None,
    max_loss: float = MAX_LOSS,
    for_study: bool = False,
) -> Source:
    """Open a name, a path, a torch module, an exported program or a Relax module, and quantise it if `dtype` asks.

    `options`, `input_shapes` and `seed` apply to names and paths. With `for_study`, a model is refused if its outputs
    are all zero or ignore the inputs; `with_dtype` says what else that changes.
    """
    inputs = as_inputs(example_inputs)
    source: Source
    if isinstance(model, tvm.IRModule):
        if "main" not in [name.name_hint for name in model.get_global_vars()]:
            raise InputError("model: the Relax module has no function `main`")
        source = RelaxSource(Network(model).bind(params or {}), inputs)
    elif params:
        raise InputError("params: binds the parameters of a Relax module; this model brings its own weights")
    elif isinstance(model, str | os.PathLike):
        source = open_model(os.fspath(model), options, input_shapes, seed, inputs)
    else:
        if isinstance(model, torch.export.ExportedProgram):
            inputs = inputs or as_inputs(tree_leaves(model.example_inputs))
            model = FlatCall(model)
        if not isinstance(model, torch.nn.Module):
            raise InputError(
                f"model: expected a torch module, a Relax module, a name or a path, got {type(model).__name__}"
            )
        if not inputs:
            raise InputError("example_inputs: a torch module needs them, to be traced")
        source = TorchSource(model, inputs)
    source.kernels = kernels
    return with_dtype(source.informative() if for_study else source, dtype, calibration, max_loss, for_study, seed)


def with_dtype(
    source: Source,
    dtype: str,
    calibration: Any = None,
    max_loss: float = MAX_LOSS,
    for_study: bool = False,
    seed: int = 0,
) -> Source:
    """Return the source to compile in `dtype`: its quantised form for int8, and otherwise the source itself.

    The loss is measured on the example. A study's example is made up, so there the last calibration input is held
    out for that, and a model with random weights needs no calibration.
    """
    if not for_study:  # a study takes one calibration for all of its dtypes
        require_int8_options(dtype, calibration, max_loss)
    if dtype != INT8 or (source.is_quantised and calibration is None):
        return source
    from workbench.frontend.models.quantising import quantise  # it imports onnx, which is slow

    if not for_study:
        return quantise(source, calibration_cases(calibration, source.inputs), source.inputs, max_loss)
    if calibration is None and source.has_random_weights:
        calibration = [source.inputs, shuffled(source.inputs, seed)]
    *cases, held_out = calibration_cases(calibration, source.inputs)
    return quantise(source, cases or [held_out], held_out, max_loss).informative()


def require_int8_options(dtype: str, calibration: Any, max_loss: float) -> None:
    if calibration is not None and dtype != INT8:
        raise InputError(f'calibration: applies to dtype="int8", and the dtype is {dtype}')
    if not (isinstance(max_loss, numbers.Real) and max_loss > 0):
        raise InputError(f"max_loss: must be a number above 0, such as {MAX_LOSS}; got {max_loss!r}")
    if max_loss != MAX_LOSS and dtype != INT8:
        raise InputError(f'max_loss: applies to dtype="int8", and the dtype is {dtype}')
