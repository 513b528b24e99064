"""`workbench.compile`."""

import numbers
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tvm

from workbench.common.errors import InputError
from workbench.common.precisions import INT8, MAX_LOSS
from workbench.common.progress import progress
from workbench.compiler.backends.base import backend_for
from workbench.compiler.network import Network
from workbench.compiler.pass_manager import optional_names
from workbench.compiler.planning import require_precision
from workbench.compiler.records.record_files import choose_records
from workbench.compiler.targets.resolving import TargetLike, resolve_target
from workbench.compiler.user_passes import UserPass, as_user_passes
from workbench.frontend import compiling
from workbench.frontend.compiling import Settings
from workbench.frontend.importers.own_kernels import OwnKernel, OwnKernels
from workbench.frontend.models.calibration_inputs import calibration_cases
from workbench.frontend.models.catalog import is_file_name, named_module
from workbench.frontend.models.files import FlatCall, open_file
from workbench.frontend.models.model import quantised_sources
from workbench.frontend.models.sources import RelaxSource, Source, TorchSource
from workbench.frontend.specialising import varying_program
from workbench.lab.own_kernels.checked import CheckedKernel
from workbench.runtime.arrays import as_array, as_inputs
from workbench.runtime.checking import Arrays, Outputs
from workbench.runtime.program import Program
from workbench.runtime.targets import describe, is_hexagon

CHECKS = ("raise", "warn", "off")


def compile(
    model: Any,
    example_inputs: Any = None,
    target: TargetLike = None,
    threads: int | None = None,
    records: str | Path | None = None,
    *,
    host: TargetLike = None,
    params: Mapping[str, Any] | None = None,
    dtype: str = "float32",
    any_target: bool = False,
    pretuned: bool = True,
    cache: bool = True,
    check: Literal["raise", "warn", "off"] = "raise",
    disable: str | Iterable[str] = (),
    passes: UserPass | Iterable[UserPass] = (),
    dump: str | Path | None = None,
    kernels: Mapping[str, CheckedKernel | Sequence[CheckedKernel]] | None = None,
    calibration: Iterable[Any] | str | Path | None = None,
    max_loss: float = MAX_LOSS,
    dynamic_shapes: Any = None,
) -> Program:
    """Compile a torch module, an exported program, a Relax module, a model's name, or a .pt2 or .onnx file.

    Args:
        model: What to compile. It is not changed.
        example_inputs: Tensors or arrays that set the shapes. A name or a file may bring its own.
        target, threads, host, dtype: The device, its threads, the CPU beside a GPU, and the precision.
        records, any_target, pretuned: The tuning records to apply, as in the notebooks.
        params: Values to bind to the parameters of a Relax module.
        cache: Whether to keep the program, and reuse one that was kept. With `passes` or `dump`, neither is done.
        check: What a difference from the source does, on the example or on a second input.
        disable: Names of optional passes to leave out; `workbench.passes` lists them.
        passes: Relax passes, or functions from an IRModule to another, to run before the compiler's own.
        dump: A folder for the program as text after each step.
        kernels: From `workbench.kernel`, by the name of the layer or the custom operator that each replaces.
        calibration: For `dtype="int8"`: the inputs of typical calls, or a .npy or .npz file of them.
        max_loss: For `dtype="int8"`: the model is refused if quantising moves its outputs by more than this share.
        dynamic_shapes: The sizes of a torch module's inputs that may vary, as `torch.export.export` takes them.
            False fixes a dynamic export at its example's shapes.

    Returns:
        A program that takes numpy arrays shaped like `example_inputs`, or within `dynamic_shapes`.

    Raises:
        InputError: An argument is bad, a pass of the caller's fails, or the model cannot be compiled.
        CheckError: The program differs from its source. It names the first layer that does.
    """
    if check not in CHECKS:
        raise InputError(f"check: must be one of {', '.join(CHECKS)}, got {check!r}")
    resolved = resolve_target(target, threads, host)
    disabled = optional_names(disable or (), backend_for(resolved).passes, "disable")
    own_passes, chosen = as_user_passes(passes), choose_records(records, any_target, resolved if pretuned else None)

    own_kernels = _own_kernels(kernels or {}, resolved)
    if calibration is not None and dtype != INT8:
        raise InputError(f'calibration: applies to dtype="int8", and the dtype is {dtype}')
    if not (isinstance(max_loss, numbers.Real) and max_loss > 0):
        raise InputError(f"max_loss: must be a number above 0, such as {MAX_LOSS}; got {max_loss!r}")
    if max_loss != MAX_LOSS and dtype != INT8:
        raise InputError(f'max_loss: applies to dtype="int8", and the dtype is {dtype}')
    require_precision(dtype, resolved)

    folder = Path(dump).expanduser() if dump else None
    settings = Settings(
        resolved, dtype, chosen, check, disabled, cache and not (own_passes or dump), own_passes, folder
    )
    with progress("Compiling"), tempfile.TemporaryDirectory() as scratch:
        source = _source(model, as_inputs(example_inputs), params or {})
        source.kernels = own_kernels
        if varying := varying_program(source, settings, dynamic_shapes, pretuned):
            return varying
        if dtype == INT8 and not (source.is_quantised and calibration is None):
            cases = calibration_cases(calibration, source.inputs)
            source = quantised_sources(source, cases, source.inputs, max_loss, Path(scratch))[1]
            source.kernels = own_kernels
        return compiling.compile(source, settings)


def _own_kernels(kernels: Any, target: tvm.target.Target) -> OwnKernels:
    def converted(name: Any, kernel: Any) -> OwnKernel:
        if not (isinstance(name, str) and isinstance(kernel, CheckedKernel)):
            raise InputError(f"kernels: must map names to what workbench.kernel returns; {name!r} has {kernel!r:.60}")
        if (kernel.target.kind.name, is_hexagon(kernel.target)) != (target.kind.name, is_hexagon(target)):
            raise InputError(
                f"kernels: {name!r} is for {describe(kernel.target)}, and the program for {describe(target)}"
            )

        def reference(inputs: Arrays) -> Outputs:
            with kernel.reference() as run:
                return run(inputs)

        return OwnKernel(kernel.sch.mod["main"], len(kernel.example.inputs), kernel.flops, reference)

    if not isinstance(kernels, Mapping):
        raise InputError(f"kernels: must be a dict from names to kernels, got {type(kernels).__name__}")
    listed = {name: given if isinstance(given, list | tuple) and given else [given] for name, given in kernels.items()}
    return OwnKernels({name: [converted(name, each) for each in some] for name, some in listed.items()})


def _source(model: Any, inputs: tuple[np.ndarray, ...], params: Mapping[str, Any]) -> Source:
    if isinstance(model, tvm.IRModule):
        if "main" not in [name.name_hint for name in model.get_global_vars()]:
            raise InputError("model: the Relax module has no function `main`")
        return RelaxSource(Network(model).bind(params), inputs)
    if params:
        raise InputError("params: binds the parameters of a Relax module; this model brings its own weights")
    if isinstance(model, str | os.PathLike):
        if is_file_name(name := os.fspath(model)):
            return open_file(Path(name).expanduser(), inputs=inputs)
        model, own = named_module(name)
        if inputs and len(inputs) != len(own):
            forms = ", ".join(f"{as_array(each).dtype} {list(each.shape)}" for each in own)
            raise InputError(f"example_inputs: {name} takes {len(own)} input(s), such as {forms}; got {len(inputs)}")
        inputs = inputs or as_inputs(own)
    if isinstance(model, torch.export.ExportedProgram):
        inputs = inputs or as_inputs(torch.utils._pytree.tree_leaves(model.example_inputs))
        model = FlatCall(model)
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"model: expected a torch module, a Relax module, a name or a path, got {type(model).__name__}"
        )
    if not inputs:
        raise InputError("example_inputs: a torch module needs them, to be traced")
    return TorchSource(model, inputs)
