"""From whatever the user gave as a model to a source that is ready to compile."""

import copy
import functools
import numbers
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import tvm

from workbench.common.errors import InputError
from workbench.common.mixes import DtypeLike, Mix
from workbench.common.precisions import MAX_LOSS, QUANTISED
from workbench.compiler.backends.stock import StockBackend
from workbench.compiler.network import Network
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.compiling import Settings, build_unchecked
from workbench.frontend.importers.own_kernels import OwnKernels
from workbench.frontend.models.catalog import open_model
from workbench.frontend.models.files import open_export
from workbench.frontend.models.modules import open_module
from workbench.frontend.models.sources import Source
from workbench.runtime.checking import Arrays, Outputs
from workbench.runtime.program import Program
from workbench.runtime.signature import Signature, as_call


class RelaxSource(Source):
    """A Relax module. Its reference is the same module, compiled by stock TVM."""

    has_intermediates = False

    def __init__(self, network: Network, given: Any) -> None:
        signature = Signature.of_names(each.name for each in network.inputs).after_example(as_call(given))
        inputs = signature.arrays(given, "example_inputs") if any(as_call(given)) else ()
        super().__init__("main", inputs, signature)
        self._network = network

    def identity(self) -> list[str | np.ndarray]:
        weights = (item for pair in sorted(self._network.params.items(), key=lambda pair: pair[0]) for item in pair)
        return [tvm.ir.save_json(self._network.module), *weights]

    def import_network(self) -> Network:
        return replace(self._network, module=self.kernels.in_module(self._network.module))

    def run(self, inputs: Arrays) -> Outputs:
        return self._stock.run(*inputs)

    @functools.cached_property
    def _stock(self) -> Program:
        return build_unchecked(self, Settings(resolve_target(), backend=StockBackend()), self._network)


def open_source(
    model: Any,
    example_inputs: Any = None,
    params: Mapping[str, Any] | None = None,
    kernels: OwnKernels = Source.kernels,
) -> Source:
    """Open a name, a path, a torch module, an exported program or a Relax module."""
    source: Source
    if isinstance(model, tvm.IRModule):
        if "main" not in [name.name_hint for name in model.get_global_vars()]:
            raise InputError("model: the Relax module has no function `main`")
        source = RelaxSource(Network(model).bind(params or {}), example_inputs)
    elif params:
        raise InputError("params: binds the parameters of a Relax module; this model brings its own weights")
    elif isinstance(model, str | os.PathLike):
        source = open_model(os.fspath(model), inputs=example_inputs)
    elif isinstance(model, torch.export.ExportedProgram):
        source = open_export(model, "the export", (), example_inputs)
    elif isinstance(model, torch.nn.Module):
        source = open_module(model, as_call(example_inputs))
    else:
        raise InputError(
            f"model: expected a torch module, a Relax module, a name or a path, got {type(model).__name__}"
        )
    source.kernels = kernels
    return source


def with_dtype(
    source: Source,
    dtype: DtypeLike,
    calibration: Any = None,
    max_loss: float = MAX_LOSS,
    for_study: bool = False,
    seed: int = 0,
    cache: bool = False,
) -> Source:
    """Return the source to compile in `dtype`: its quantised form where that asks for whole numbers, with its mix.

    The loss is measured on the example. A study's example is made up, so a study holds out its last calibration
    input instead, and needs no calibration for a model with random weights.
    """
    if not for_study:  # a study takes one calibration for all of its dtypes
        require_quantising_options(dtype, calibration, max_loss)
    (mix := Mix.of(dtype)).require_layers(source.layer_names() if mix.named else ())
    if not mix.dtypes.isdisjoint(QUANTISED) and not (source.quantised_to == dtype and calibration is None):
        from workbench.frontend.models.quantising import quantise  # it imports onnx, which is slow

        source = quantise(source, mix, calibration, max_loss, for_study, seed, cache)
    if mix.is_by_layer:
        source = copy.copy(source)
        source.mix = mix
    return source


def require_quantising_options(dtype: DtypeLike, calibration: Any, max_loss: float) -> None:
    if not (isinstance(max_loss, numbers.Real) and max_loss > 0):
        raise InputError(f"max_loss: must be a number above 0, such as {MAX_LOSS}; got {max_loss!r}")
    given = "calibration" if calibration is not None else "max_loss" if max_loss != MAX_LOSS else ""
    if given and Mix.of(dtype).dtypes.isdisjoint(QUANTISED):
        raise InputError(f'{given}: applies to dtype="int8", "int8_grouped" and "int4", and the dtype is {dtype}')
