"""`workbench.compile`."""

import functools
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tvm

from workbench.api.progress import progress
from workbench.common.precisions import INT8, PRECISIONS
from workbench.compiler.backends.base import backend_for
from workbench.compiler.build import build
from workbench.compiler.cache import cached
from workbench.compiler.network import Network
from workbench.compiler.pass_manager import optional_names
from workbench.compiler.planning import make_plan, require_precision
from workbench.compiler.user_passes import UserPass, as_user_passes
from workbench.errors import CheckError, InputError
from workbench.importers.own_kernels import OwnKernel, OwnKernels
from workbench.kernels.checked import CheckedKernel
from workbench.models.calibration_inputs import calibration_cases
from workbench.models.catalog import is_file_name, named_module
from workbench.models.files import FlatCall, open_file
from workbench.models.model import quantised_files
from workbench.models.rounding import allowances
from workbench.models.sources import RelaxSource, Source, TorchSource
from workbench.models.verifying import output_names, verify
from workbench.runtime.arrays import as_array, as_inputs
from workbench.runtime.example import Example
from workbench.runtime.program import Program
from workbench.search.record_files import choose_records
from workbench.targets import TargetLike, describe, is_hexagon, reason_not_runnable, resolve_target

CHECKS = ("raise", "warn", "off")
STRASSEN = "strassen"  # the pass, and its kernels' family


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

    Returns:
        A program that takes numpy arrays shaped like `example_inputs`.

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
    require_precision(dtype, resolved)

    def make(network: Network, dump: Path | None = None) -> Program:
        planning = functools.partial(
            make_plan, network, resolved, dtype, disable=disabled, passes=own_passes, dump=dump
        )
        plan = chosen.plan(resolved, lambda algorithms: planning(algorithms=algorithms))
        return build(plan, chosen.schedules(plan))

    def kept(network: Callable[[], Network], *part: str) -> Program:
        if not cache or own_passes or dump:
            return make(network(), Path(dump).expanduser() if dump and not part else None)
        identity = [str(resolved), dtype, repr(chosen), repr(disabled), *source.identity(), *own_kernels.identity()]
        return cached([*identity, *part], lambda: make(network()), source.inputs)

    def make_part(network: Network) -> Program:
        return kept(lambda: network, *output_names(network))

    with progress("Compiling"), tempfile.TemporaryDirectory() as scratch:
        source = _source(model, as_inputs(example_inputs), params or {})
        source = _quantised(source, calibration, Path(scratch)) if dtype == INT8 else source
        source.kernels = own_kernels
        while True:
            program = kept(lambda: source.network)
            try:
                _attach_example(program, source, dtype, None if check == "off" else make_part)
            except CheckError as error:
                # Its sums mix rows and columns, which loses the small ones where sizes differ by orders of magnitude.
                if any(kernel.family == STRASSEN for kernel in program.manifest.kernels.values()):
                    disabled = (*disabled, STRASSEN)
                    continue
                if check == "raise":
                    raise
                warnings.warn(str(error), stacklevel=2)
            return program


def _quantised(source: Source, calibration: Any, folder: Path) -> Source:
    if calibration is None and source.is_quantised:
        return source
    cases = [source.inputs] if calibration is None else calibration_cases(calibration, source.inputs)
    path = quantised_files(source, cases, folder)[1]
    if calibration is None:
        warnings.warn(
            "int8's ranges come from the example alone; give `calibration` some typical inputs.", stacklevel=3
        )
    return open_file(path, inputs=source.inputs)


def _attach_example(program: Program, source: Source, dtype: str, make: Callable[[Network], Program] | None) -> None:
    """With `make`, which builds other programs to find a wrong layer, it also checks the program."""
    if program.manifest.inputs and not source.inputs:
        return
    program.example = Example(source.inputs, source.run(source.inputs), PRECISIONS[dtype].tolerance)
    if make and reason_not_runnable(program.target):  # a cross build is checked where it is profiled
        program.example = replace(program.example, allowances=allowances(source, source.inputs, dtype))
    elif make:
        verify(program, source, dtype, make)


def _own_kernels(kernels: Any, target: tvm.target.Target) -> OwnKernels:
    def converted(name: Any, kernel: Any) -> OwnKernel:
        if not (isinstance(name, str) and isinstance(kernel, CheckedKernel)):
            raise InputError(f"kernels: must map names to what workbench.kernel returns; {name!r} has {kernel!r:.60}")
        if (kernel.target.kind.name, is_hexagon(kernel.target)) != (target.kind.name, is_hexagon(target)):
            raise InputError(
                f"kernels: {name!r} is for {describe(kernel.target)}, and the program for {describe(target)}"
            )
        count = len(kernel.example.inputs)
        return OwnKernel(kernel.sch.mod["main"], count, kernel.flops, lambda inputs: kernel.reference([inputs])[0])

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
