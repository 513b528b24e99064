"""A network cut into kernels: Relax that calls unscheduled TensorIR. Its kernels are the tuning tasks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import tvm
from tvm import relax, tirx

from workbench.compiler.choices import Choice
from workbench.compiler.graph.nodes import describe_shapes
from workbench.compiler.ir import bindings_in, expressions_in, op_name
from workbench.compiler.kernels.kernel import Kernel
from workbench.compiler.options import Options
from workbench.compiler.pass_manager import Pass
from workbench.compiler.symbolic import usual


@dataclass(frozen=True)
class Site:
    """One place where the program calls a kernel."""

    kernel: str
    layers: tuple[str, ...]
    shapes: str
    weight_operands: tuple[int, ...] = ()
    # Those operands' values, where it reads or writes bytes: at random scales, all would round to one number.
    quantised_weights: Mapping[int, np.ndarray] | None = field(default=None, compare=False, repr=False)


def sequences_in(module: tvm.IRModule) -> list[relax.SeqExpr]:
    functions = [each for each in module.functions.values() if isinstance(each, relax.Function)]
    return [each for function in functions for each in expressions_in(function) if isinstance(each, relax.SeqExpr)]


def find_sites(module: tvm.IRModule, layer_of: Callable[[str, str], str], planned: Mapping[str, Site]) -> list[Site]:
    """Returns every kernel call. `layer_of` names the layer from the call's variable and its kernel."""
    sites = []
    for binding in bindings_in(*sequences_in(module)):
        call, variable = binding.value, binding.var.name
        if op_name(call).startswith("relax.call_tir"):
            name = call.args[0].name_hint
            *inputs, output = (each.shape for each in module[name].params if tirx.is_buffer_var(each))
            site = planned.get(variable) or Site(name, (layer_of(variable, name),), describe_shapes(inputs, output))
            sites.append(site if site.kernel == name else Site(name, site.layers, site.shapes))  # a pass replaced it
    return sites


@dataclass(frozen=True)
class Plan:
    module: tvm.IRModule  # `main` takes the inputs, then the weights
    options: Options
    passes: Sequence[Pass]  # its back end's
    kernels: dict[str, Kernel]
    sites: list[Site]
    weights: list[np.ndarray]

    @property
    def target(self) -> tvm.target.Target:
        return self.options.target

    @property
    def in_order(self) -> bool:
        """Whether each site runs once, in the order listed."""
        return len(sequences_in(self.module)) == 1

    @property
    def choices(self) -> dict[str, Choice]:
        return self.options.choices.made

    @property
    def algorithms(self) -> dict[str, str]:
        return {key: choice.taken for key, choice in self.choices.items()}

    @property
    def flops(self) -> int:
        return usual(sum(self.kernels[site.kernel].flops for site in self.sites))
