"""CUDA, OpenCL, ROCm and Metal."""

from dataclasses import replace

import tvm

from workbench.compiler import pipelines
from workbench.compiler.backends.base import register
from workbench.compiler.backends.gpu.planner import GpuPlanner
from workbench.compiler.backends.laid_out import LaidOutBackend
from workbench.compiler.backends.opencl_calls import launch_files
from workbench.compiler.backends.whole_module import WholeModuleBackend
from workbench.compiler.graph.graph import Graph
from workbench.compiler.kernels.function import FunctionKernel
from workbench.compiler.kernels.gpu.dlight import DlightFallback, DlightKernel
from workbench.compiler.network import Network
from workbench.compiler.options import Options
from workbench.compiler.plan import Plan


@register
class GpuBackend(LaidOutBackend):
    passes, fallback = pipelines.GPU, DlightFallback

    def accepts(self, target: tvm.target.Target) -> bool:
        return target.kind.name in ("cuda", "opencl", "rocm", "metal")

    def planner(self, graph: Graph, options: Options) -> GpuPlanner:
        return GpuPlanner(graph, options.precision)

    def plan(self, network: Network, options: Options) -> Plan:
        if options.choices.takes_route("dlight"):
            return DlightBackend().plan(network, options)
        plan = super().plan(network, options)
        return replace(plan, files=launch_files(plan.module["main"], options.target))


class DlightBackend(WholeModuleBackend):
    """Compiles with TVM's fusion and dlight's schedules, where the algorithms in `DLIGHT_ROUTE` are asked for."""

    passes = pipelines.DLIGHT

    def accepts(self, target: tvm.target.Target) -> bool:
        return GpuBackend().accepts(target)

    def kernel_kind(self, target: tvm.target.Target) -> type[FunctionKernel]:
        return DlightKernel
