"""The places where a program calls its kernels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from workbench.compiler.graph.nodes import Shape


@dataclass(frozen=True)
class Site:
    """One place where the program calls a kernel."""

    kernel: str
    layers: tuple[str, ...]
    shapes: str
    weight_operands: tuple[int, ...] = ()
    # Those operands' values, where it reads or writes bytes: at random scales, all would round to one number.
    quantised_weights: Mapping[int, np.ndarray] | None = field(default=None, compare=False, repr=False)


def describe_shapes(inputs: Sequence[Shape], output: Shape) -> str:
    *sources, result = (
        "x".join(str(getattr(size, "value", size)) for size in shape) or "scalar" for shape in (*inputs, output)
    )
    return f"{', '.join(sources)} -> {result}"


def sequences_in(module: tvm.IRModule) -> list[relax.SeqExpr]:
    found: list[Any] = []
    for function in module.functions.values():
        if isinstance(function, relax.Function):
            relax.analysis.post_order_visit(function.body, found.append)
    return [each for each in found if isinstance(each, relax.SeqExpr)]


def find_sites(module: tvm.IRModule, layer_of: Callable[[str, str], str], planned: Mapping[str, Site]) -> list[Site]:
    """Every kernel call. `layer_of` names the layer from the call's variable and its kernel."""
    sites = []
    for binding in (binding for each in sequences_in(module) for block in each.blocks for binding in block.bindings):
        call, variable = binding.value, binding.var.name
        if getattr(getattr(call, "op", None), "name", "").startswith("relax.call_tir"):
            name = call.args[0].name_hint
            *inputs, output = (each.shape for each in module[name].params if tirx.is_buffer_var(each))
            site = planned.get(variable) or Site(name, (layer_of(variable, name),), describe_shapes(inputs, output))
            sites.append(site if site.kernel == name else Site(name, site.layers, site.shapes))  # a pass replaced it
    return sites
