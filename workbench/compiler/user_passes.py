"""Runs the user's own Relax passes, before any of the back end's."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import tvm
import tvm_ffi
from tvm import relax

from workbench.common.errors import InputError, first_line
from workbench.compiler.network import Network
from workbench.compiler.options import Options
from workbench.compiler.pass_manager import after_relax_step

UserPass = Callable[[tvm.IRModule], tvm.IRModule]  # TVM's own passes are such callables


def as_user_passes(given: UserPass | Iterable[UserPass] | None) -> list[UserPass]:
    passes = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for each in passes:
        if not callable(each) or isinstance(each, type):
            raise InputError(f"passes: each must be a TVM pass, or a function of an IRModule; got {each!r:.80}")
    return passes  # type: ignore[return-value]


def run_user_passes(network: Network, passes: Sequence[UserPass], options: Options) -> Network:
    """Runs the passes, with the weights as constants. One that fails or breaks the module raises InputError."""
    if not passes:
        return network
    module = network.with_weights_bound()
    after_relax_step("weights_bound", module, options)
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
        if "main" not in module or not tvm_ffi.structural_equal(
            [each.ty for each in module["main"].params], inputs, True
        ):
            raise InputError(f"passes: {name} must leave a function `main` with the same inputs")
        if not relax.analysis.check_well_formed(module):
            raise InputError(f"passes: {name} left a module that is not well formed")
        after_relax_step(f"own{number}_{name}", module, options)
    return replace(network, module=module, params={})
