"""What a back end provides, the choice of one for a target, and the two routes that back ends take."""

import math
import string
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, ClassVar, TypeVar

import tvm
import tvm_ffi
from tvm import relax

from workbench.common.errors import InputError
from workbench.compiler.graph.graph import Graph
from workbench.compiler.graph.reader import bindings_of
from workbench.compiler.ir import op_name, sizes_of
from workbench.compiler.kernels.function import FunctionKernel
from workbench.compiler.kernels.texture.texels import LANES
from workbench.compiler.layout.planner import Planner
from workbench.compiler.layout.segments import Segments
from workbench.compiler.layout.steps import Steps
from workbench.compiler.network import Network
from workbench.compiler.options import Options
from workbench.compiler.pass_manager import GraphPass, Pass, RelaxPass, StepPass, after_step, run_passes
from workbench.compiler.plan import Plan, Site, find_sites
from workbench.compiler.targets.names import KINDS


class Backend(ABC):
    """A route from Relax to kernels. To add one, subclass this or another, with `@register`, and import its file in
    `backends/__init__.py`.
    """

    passes: ClassVar[Sequence[Pass]]  # from `compiler/pipelines.py`, or its own
    kinds: ClassVar[Sequence[str]] = ()  # of the targets that it accepts
    function_kernel: ClassVar[type[FunctionKernel]]  # schedules the TensorIR that TVM makes of an operator

    def accepts(self, target: tvm.target.Target) -> bool:
        """Returns whether it is the default for this target. Only a registered back end is asked."""
        return target.kind.name in self.kinds

    @abstractmethod
    def plan(self, options: Options) -> Plan:
        """Runs its Relax and graph passes, and cuts the network into kernels.

        It raises InputError for a network that it cannot compile.
        """


_REGISTERED: list[Backend] = []
B = TypeVar("B", bound=type[Backend])


def register(backend: B) -> B:
    """Registers a back end. Later ones are asked first, so a subclass can take some targets from its parent."""
    _REGISTERED.insert(0, backend())
    return backend


def backend_for(target: tvm.target.Target) -> Backend:
    if found := next((each for each in _REGISTERED if each.accepts(target)), None):
        return found
    raise InputError(f"target: the kind must be one of {', '.join(KINDS)}, got {target.kind.name!r}")


class LaidOutBackend(Backend):
    """Reads the module into graphs, lays those out, and serves their nodes with our own kernels."""

    planner: ClassVar[type[Planner]]  # lays out one stretch of static operators

    def plan(self, options: Options) -> Plan:
        def plan_graph(graph: Graph) -> Steps:
            after_step("graph", graph, options)
            steps = self.planner(run_passes(graph, GraphPass, self.passes, options), options).plan()
            return run_passes(steps, StepPass, self.passes, options)

        network, first = options.network, list(takewhile(lambda each: not isinstance(each, GraphPass), self.passes))
        prepared = replace(network, module=run_passes(network.module, RelaxPass, first, options))
        segments = Segments(prepared, plan_graph, options.target)
        without_unused = relax.transform.DeadCodeElimination(["main"])
        module = without_unused(segments.rewrite())
        after_step("kernels", module, options)
        module = without_unused(run_passes(module, RelaxPass, self.passes[len(first) :], options))
        sites = find_sites(module, lambda variable, _: network.layers.get(variable, variable), segments.sites)
        kernels = {}
        for name in dict.fromkeys(site.kernel for site in sites):
            kernel = segments.kernels.get(name) or FunctionKernel.of(name.rstrip(string.digits), module[name])
            kernels[name] = self._served(kernel) if isinstance(kernel, FunctionKernel) else kernel
        return Plan(module, options, self.passes, kernels, sites, segments.weights)

    def _served(self, kernel: FunctionKernel) -> FunctionKernel:
        return self.function_kernel(kernel.operands, kernel.name, kernel.identity, kernel.function)


class WholeModuleBackend(Backend):
    """Lets Relax passes cut the module into TensorIR functions, each of which is a kernel."""

    def kernel_of(self, name: str, function: tvm.tirx.PrimFunc, target: tvm.target.Target) -> FunctionKernel:
        return self.function_kernel.of(name, function)

    def plan(self, options: Options) -> Plan:
        module = relax.transform.DecomposeOpsForInference()(options.network.with_weights_bound()).clone()
        # TVM's passes for memory scopes change the types of variables and constants in place.
        module["main"] = tvm_ffi.structural_map(
            relax.utils.copy_with_new_vars(module["main"]), (tvm.ir.GenericConst, _copied)
        )
        module = relax.transform.DeadCodeElimination()(run_passes(module, RelaxPass, self.passes, options))
        sites = find_sites(module, lambda _, kernel: kernel, {})
        kernels = {site.kernel: self.kernel_of(site.kernel, module[site.kernel], options.target) for site in sites}
        sites = _with_layers(sites, kernels, options.network)
        return Plan(module, options, self.passes, dict(kernels), sites, [])


def _copied(constant: Any) -> Any:
    return relax.const(constant.value) if isinstance(constant.ty, relax.TensorType) else constant


def _with_layers(sites: list[Site], kernels: dict[str, FunctionKernel], network: Network) -> list[Site]:
    """TVM's fusion forgets names, so a kernel takes that of the next convolution or matmul of its size.

    One whose channels were filled up also learns how many of its FLOPs do not count.
    """
    waiting, named = _products(network), []
    for site in sites:
        executed = kernels[site.kernel].executed_flops
        if found := next((each for each in waiting if executed in each[:2]), None):
            waiting.remove(found)
            kernels[site.kernel] = replace(kernels[site.kernel], filler_flops=executed - found[0])
        named.append(replace(site, layers=(found[2],)) if found else site)
    return named


def _products(network: Network) -> list[tuple[int, int, str]]:
    """Lists each convolution and matrix product in order, with its FLOPs, its FLOPs after padding, and its layer."""
    found = []
    for binding, layer in bindings_of(network.module["main"].body, network.layers):
        name = op_name(binding.value)
        if name in ("relax.nn.conv2d", "relax.matmul"):
            weights, data = (_sizes(binding.value.args[number]) for number in (1, 0))
            is_convolution, outputs = name == "relax.nn.conv2d", math.prod(_sizes(binding.var))
            flops = filled = 2 * outputs * (math.prod(weights[1:]) if is_convolution else data[-1])
            for size in weights[:2] if is_convolution and binding.value.attrs.groups == 1 and flops else ():
                filled = filled // size * (size + -size % LANES)
            found.append((flops, filled, layer))
    return found


def _sizes(tensor: Any) -> list[int]:
    sizes = sizes_of(tensor.ty)
    return [0] if sizes is None else [size or 0 for size in sizes]
