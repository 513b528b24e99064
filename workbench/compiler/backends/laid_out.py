"""The route that reads the module into graphs, lays those out, and serves their nodes with our own kernels."""

import itertools
import string
from dataclasses import replace
from typing import ClassVar

from tvm import relax

from workbench.compiler.backends.base import Backend
from workbench.compiler.graph.graph import Graph
from workbench.compiler.kernels.function import FunctionKernel
from workbench.compiler.layout.planner import Planner
from workbench.compiler.layout.segments import Segments
from workbench.compiler.layout.steps import Steps
from workbench.compiler.network import Network
from workbench.compiler.options import Options
from workbench.compiler.pass_manager import GraphPass, StepPass, after_relax_step, run_in_place, run_relax_passes
from workbench.compiler.plan import Plan
from workbench.compiler.sites import find_sites


class LaidOutBackend(Backend):
    planner: ClassVar[type[Planner]]  # lays out one stretch of static operators
    fallback: ClassVar[type[FunctionKernel]]  # schedules the TensorIR of operators without a rule

    def plan(self, network: Network, options: Options) -> Plan:
        def plan_graph(graph: Graph) -> Steps:
            run_in_place(graph, GraphPass, self.passes, options)
            steps = self.planner(graph, options).plan()
            run_in_place(steps, StepPass, self.passes, options)
            return steps

        first = list(itertools.takewhile(lambda each: not isinstance(each, GraphPass), self.passes))
        prepared = replace(network, module=run_relax_passes(network.module, first, options))
        segments = Segments(prepared, plan_graph, options.target)
        without_unused = relax.transform.DeadCodeElimination(["main"])
        module = without_unused(segments.rewrite())
        after_relax_step("kernels", module, options)
        module = without_unused(run_relax_passes(module, self.passes[len(first) :], options))
        sites = find_sites(module, lambda variable, _: network.layers.get(variable, variable), segments.sites)
        kernels, planned = {}, segments.kernels
        for name in dict.fromkeys(site.kernel for site in sites):
            kernel = planned.get(name) or FunctionKernel.of(name.rstrip(string.digits), module[name])
            is_plain = isinstance(kernel, FunctionKernel)
            kernels[name] = self.fallback.of(kernel.family, kernel.workload()) if is_plain else kernel
        return Plan(module, options, self.passes, kernels, sites, segments.weights, network)
