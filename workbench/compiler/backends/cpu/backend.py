"""Any CPU that LLVM compiles for."""

import itertools
import string
from dataclasses import replace

import tvm
from tvm import relax

from workbench.compiler import pipelines
from workbench.compiler.backends.base import Backend, register
from workbench.compiler.backends.cpu.planner import CpuPlanner
from workbench.compiler.graph.graph import Graph
from workbench.compiler.layout.segments import Segments
from workbench.compiler.layout.steps import Steps
from workbench.compiler.network import Network
from workbench.compiler.options import Options
from workbench.compiler.pass_manager import (
    GraphPass,
    after_relax_step,
    run_graph_passes,
    run_relax_passes,
    run_step_passes,
)
from workbench.compiler.plan import Plan
from workbench.compiler.sites import find_sites, sequences_in
from workbench.schedules.cpu.fallback import Fallback
from workbench.targets import Cpu


@register
class CpuBackend(Backend):
    passes = pipelines.CPU

    def accepts(self, target: tvm.target.Target) -> bool:
        return target.kind.name == "llvm"

    def plan(self, network: Network, options: Options) -> Plan:
        def plan_graph(graph: Graph) -> Steps:
            run_graph_passes(graph, self.passes, options)
            steps = CpuPlanner(graph, Cpu.of(options.target), options.precision).plan()
            run_step_passes(steps, self.passes, options)
            return steps

        first = list(itertools.takewhile(lambda each: not isinstance(each, GraphPass), self.passes))
        segments = Segments(replace(network, module=run_relax_passes(network.module, first, options)), plan_graph)
        without_unused = relax.transform.DeadCodeElimination(["main"])
        after_relax_step("kernels", module := without_unused(segments.rewrite()), options)
        module = without_unused(run_relax_passes(module, self.passes[len(first) :], options))
        sites = find_sites(module, lambda variable, _: network.layers.get(variable, variable), segments.sites)
        planned = segments.kernels
        kernels = {
            name: planned.get(name) or Fallback.of(name.rstrip(string.digits), module[name])
            for name in dict.fromkeys(site.kernel for site in sites)
        }
        in_order = len(sequences_in(module)) == 1
        return Plan(module, options, self.passes, kernels, sites, segments.weights, in_order, network)
