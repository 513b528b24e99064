"""`workbench.compile`."""

import contextlib
import gc
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import tvm

from workbench.common.errors import InputError
from workbench.common.mixes import DtypeLike
from workbench.common.precisions import MAX_LOSS
from workbench.common.progress import progress
from workbench.compiler.planning import UserPass
from workbench.compiler.targets.resolving import TargetLike
from workbench.frontend.compiling import Settings
from workbench.frontend.dynamic_shapes import at_any_size
from workbench.frontend.importers.own_kernels import OwnKernel, OwnKernels
from workbench.frontend.opening import open_source, require_quantising_options, with_dtype
from workbench.runtime.program import Program
from workbench.runtime.targets import describe, is_hexagon

YOUNG_OBJECTS = 50_000


def compile(
    model: Any,
    example_inputs: Any = None,
    target: TargetLike = None,
    threads: int | None = None,
    records: str | Path | None = None,
    *,
    host: TargetLike = None,
    params: Mapping[str, Any] | None = None,
    dtype: DtypeLike = "float32",
    any_target: bool = False,
    pretuned: bool = True,
    cache: bool = True,
    check: Literal["raise", "warn", "off"] = "raise",
    disable: str | Iterable[str] = (),
    passes: UserPass | Iterable[UserPass] = (),
    dump: str | Path | None = None,
    kernels: Mapping[str, Any] | None = None,
    calibration: Iterable[Any] | str | Path | None = None,
    max_loss: float = MAX_LOSS,
    dynamic_shapes: Any = None,
) -> Program:
    """Compile a torch module, an exported program, a Relax module, a model's name, or a .pt2 or .onnx file.

    Args:
        model: What to compile. It is not changed.
        example_inputs: The arguments of one call: a tensor, a tuple of them by position, or a dict by name. They set
            the shapes. A name or a file may bring its own.
        target, threads, host: The device, its threads, and the CPU beside a GPU.
        dtype: The precision, such as "bfloat16", "int8" or "int4"; or a dict of them by layer, with "*" for the rest.
        records, any_target, pretuned: The tuning records to apply, as in the notebooks.
        params: Values to bind to the parameters of a Relax module.
        cache: Whether to store the program, and reuse a stored one. With `passes` or `dump`, the cache is not used.
        check: What to do if the program differs from the model, on the example or on a second input.
        disable: Names of optional passes to leave out; `workbench.passes` lists them.
        passes: Relax passes, or functions from an IRModule to another, to run before the compiler's own.
        dump: A folder for the program as text after each step.
        kernels: From `workbench.kernel`, by the name of the layer or the custom operator that each replaces.
        calibration: The inputs of typical calls, or a .npy or .npz file of them. "int8" needs it, and "int4" gains.
        max_loss: The model is refused if quantising moves its outputs by more than this share.
        dynamic_shapes: The sizes of a torch module's inputs that may vary, as `torch.export.export` takes them.
            An export or an ONNX file brings its own, which False fixes at the example's shapes.

    Returns:
        A program that is called as the model is, and returns what it returns, with numpy arrays for tensors.

    Raises:
        InputError: An argument is bad, a pass of the caller's fails, or the model cannot be compiled.
        CheckError: The program differs from its source. It names the first layer that does.
    """
    settings = Settings.from_keywords(
        target,
        threads,
        records,
        host=host,
        dtype=dtype,
        any_target=any_target,
        pretuned=pretuned,
        cache=cache,
        check=check,
        disable=disable,
        passes=passes,
        dump=dump,
    )
    own_kernels = own_kernels_for(kernels or {}, settings.target)
    require_quantising_options(dtype, calibration, max_loss)
    with progress("Compiling", in_terminals=True), quick_collections():
        source = open_source(model, example_inputs, params=params, kernels=own_kernels)
        return at_any_size(
            source, dynamic_shapes, settings, lambda each: with_dtype(each, dtype, calibration, max_loss, cache=cache)
        )


@contextlib.contextmanager
def quick_collections() -> Iterator[None]:
    """Run Python's garbage collector less often. At its usual rate it goes through all that was imported many times."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], YOUNG_OBJECTS), *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def own_kernels_for(kernels: Any, target: tvm.target.Target) -> OwnKernels:
    """Validate the keyword `kernels`, which gives each name one result of `workbench.kernel`, or a list of them."""

    def converted(name: Any, kernel: Any) -> OwnKernel:
        if not (isinstance(name, str) and hasattr(kernel, "as_own_kernel")):
            raise InputError(f"kernels: must map names to what workbench.kernel returns; {name!r} has {kernel!r:.60}")
        if (kernel.target.kind.name, is_hexagon(kernel.target)) != (target.kind.name, is_hexagon(target)):
            raise InputError(
                f"kernels: {name!r} is for {describe(kernel.target)}, and the program for {describe(target)}"
            )
        return kernel.as_own_kernel()

    if not isinstance(kernels, Mapping):
        raise InputError(f"kernels: must be a dict from names to kernels, got {type(kernels).__name__}")
    listed = {name: given if isinstance(given, list | tuple) and given else [given] for name, given in kernels.items()}
    return OwnKernels({name: [converted(name, each) for each in some] for name, some in listed.items()})
