"""The route that lets Relax passes cut the module into TensorIR functions, each of which is a kernel."""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from workbench.compiler.backends.base import Backend
from workbench.compiler.graph.reader import bindings_of
from workbench.compiler.ir import op_name, sizes_of
from workbench.compiler.kernels.function import FunctionKernel
from workbench.compiler.kernels.texture.texels import LANES
from workbench.compiler.network import Network
from workbench.compiler.options import Options
from workbench.compiler.pass_manager import run_relax_passes
from workbench.compiler.plan import Plan
from workbench.compiler.sites import Site, find_sites


class WholeModuleBackend(Backend):
    @abstractmethod
    def kernel_kind(self, target: tvm.target.Target) -> type[FunctionKernel]:
        """Returns the class that schedules each function."""

    def plan(self, network: Network, options: Options) -> Plan:
        module = relax.transform.DecomposeOpsForInference()(network.with_weights_bound()).clone()
        # TVM's passes for memory scopes change the types of variables and constants in place.
        module["main"] = tvm_ffi.structural_map(
            relax.utils.copy_with_new_vars(module["main"]), (tvm.ir.GenericConst, _copied)
        )
        module = relax.transform.DeadCodeElimination()(run_relax_passes(module, self.passes, options))
        sites, kind = find_sites(module, lambda _, kernel: kernel, {}), self.kernel_kind(options.target)
        kernels = {site.kernel: kind.of(site.kernel, module[site.kernel]) for site in sites}
        sites = _with_layers(sites, kernels, network)
        return Plan(module, options, self.passes, dict(kernels), sites, [], network)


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
