"""From a network to a plan: the user's own Relax passes, then the back end for the target."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
import tvm
import tvm_ffi
from tvm import relax

from workbench.common.errors import InputError, as_input_error, first_line
from workbench.common.precisions import BFLOAT16, QUANTISED, Precision, precision_of
from workbench.compiler.backends.base import Backend, backend_for
from workbench.compiler.choices import Choices
from workbench.compiler.network import Network
from workbench.compiler.options import Dump, Options
from workbench.compiler.pass_manager import after_step, optional_names
from workbench.compiler.plan import Plan
from workbench.compiler.targets.gpu import Gpu
from workbench.compiler.targets.resolving import TargetLike, resolve_target
from workbench.runtime.targets import is_gpu, is_native, threads_of
from workbench.runtime.threads import use_threads

UserPass = Callable[[tvm.IRModule], tvm.IRModule]  # TVM's own passes are such callables


def make_plan(
    network: Network,
    target: tvm.target.Target,
    dtype: str = "float32",
    *,
    backend: Backend | None = None,
    disable: str | Iterable[str] = (),
    passes: Sequence[UserPass] = (),
    dump: Path | None = None,
    algorithms: Mapping[str, str] | None = None,
) -> Plan:
    """Cuts a network into kernels. `algorithms` overrules the passes' choices; the rest is as in `workbench.compile`.

    A network that cannot be compiled raises InputError.
    """
    backend = backend or backend_for(target)
    disabled = optional_names(disable, backend.passes, "disable")
    precision, steps = require_precision(dtype, target), Dump(dump) if dump else None
    options = Options(network, target, precision, disabled, steps, Choices(algorithms or {}))
    if network.state and is_gpu(target):
        raise InputError(f"model: it updates the buffer {', '.join(network.state)}, and only a CPU program keeps state")
    # Folding constants would otherwise start the thread pool at its own size.
    use_threads(threads_of(target) if is_native(target) else 1)
    with as_input_error("model: TVM cannot compile it for this target", RuntimeError, ValueError):
        after_step("imported", network.module, options)
        return backend.plan(_after_user_passes(passes, options) if passes else options)


def require_precision(dtype: str, target: tvm.target.Target) -> Precision:
    if dtype in QUANTISED and is_gpu(target):
        raise InputError(f"dtype: only CPUs have {dtype} kernels; a GPU takes float16 or float16_acc32")
    if dtype == BFLOAT16 and is_gpu(target) and not Gpu.of(target).has_bfloat16:
        raise InputError(
            "dtype: only CPUs and CUDA from sm_80 on have bfloat16; this GPU takes float16 or float16_acc32"
        )
    return precision_of(dtype)


def as_user_passes(given: UserPass | Iterable[UserPass] | None) -> list[UserPass]:
    passes = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for each in passes:
        if not callable(each) or isinstance(each, type):
            raise InputError(f"passes: each must be a TVM pass, or a function of an IRModule; got {each!r:.80}")
    return passes  # type: ignore[return-value]


def _after_user_passes(passes: Sequence[UserPass], options: Options) -> Options:
    """Runs the passes, with the weights as constants. One that fails or breaks the module raises InputError."""
    module = options.network.with_weights_bound()
    after_step("weights_bound", module, options)
    inputs = [each.ty for each in module["main"].params]
    for number, each in enumerate(passes, start=1):
        name = (
            each.info.name if isinstance(each, tvm.transform.Pass) else getattr(each, "__name__", type(each).__name__)
        )
        try:
            with options.target:
                module = each(module.clone())
        except Exception as error:
            raise InputError(f"passes: {name} failed with {type(error).__name__}: {first_line(error)}") from error
        if not isinstance(module, tvm.IRModule):
            raise InputError(f"passes: {name} must return an IRModule, got {type(module).__name__}")
        new_inputs = [each.ty for each in module["main"].params] if "main" in module else None
        if not tvm_ffi.structural_equal(new_inputs, inputs, True):
            raise InputError(f"passes: {name} must leave a function `main` with the same inputs")
        if not relax.analysis.check_well_formed(module):
            raise InputError(f"passes: {name} left a module that is not well formed")
        after_step(f"own{number}_{name}", module, options)
    return replace(options, network=replace(options.network, module=module, params={}))


def passes(target: TargetLike = None) -> pd.DataFrame:
    """The compiler's passes for a target, by default this CPU, in the order that they run.

    The columns are `name`, `description`, `optional` (whether `disable` takes it) and `works_on`.
    A bad target raises InputError.
    """
    columns = ["name", "description", "optional", "works_on"]
    listed = backend_for(resolve_target(target)).passes
    return pd.DataFrame([[getattr(each, name) for name in columns] for each in listed], columns=columns)
