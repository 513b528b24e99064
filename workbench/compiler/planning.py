"""From a network to a plan: the user's passes, then the back end for the target."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import tvm

from workbench.common.errors import InputError, first_line
from workbench.common.precisions import INT8, Precision, precision_of
from workbench.compiler.backends.base import Backend, backend_for
from workbench.compiler.choices import Choices
from workbench.compiler.dump import Dump
from workbench.compiler.network import Network
from workbench.compiler.options import Options
from workbench.compiler.pass_manager import after_relax_step, optional_names
from workbench.compiler.plan import Plan
from workbench.compiler.user_passes import UserPass, run_user_passes
from workbench.runtime.targets import is_gpu, is_native, threads_of
from workbench.runtime.threads import use_threads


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
    precision, choices = require_precision(dtype, target), Choices(algorithms or {})
    steps = Dump(dump) if dump else None
    options = Options(target, precision, disabled, steps, len(network.state), choices, network.grouped_weights)
    if network.state and is_gpu(target):
        raise InputError(f"model: it updates the buffer {', '.join(network.state)}, and only a CPU program keeps state")
    # Folding constants would otherwise start the thread pool at its own size.
    use_threads(threads_of(target) if is_native(target) else 1)
    try:
        after_relax_step("imported", network.module, options)
        return backend.plan(run_user_passes(network, passes, options), options)
    except InputError:
        raise
    except (RuntimeError, ValueError) as error:  # TVM's passes raise these
        raise InputError(f"model: TVM cannot compile it for this target: {first_line(error)}") from error


def require_precision(dtype: str, target: tvm.target.Target) -> Precision:
    if dtype == INT8 and is_gpu(target):
        raise InputError("dtype: only CPUs have int8 kernels; a GPU takes float16 or float16_acc32")
    return precision_of(dtype)
