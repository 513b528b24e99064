"""The route that reads the module into graphs, lays those out, and serves their nodes with our own kernels."""

import itertools
import string
from abc import abstractmethod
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
from workbench.compiler.pass_manager import (
    GraphPass,
    after_relax_step,
    run_graph_passes,
    run_relax_passes,
    run_step_passes,
)
from workbench.compiler.plan import Plan
from workbench.compiler.sites import find_sites, sequences_in


class LaidOutBackend(Backend):
    fallback: ClassVar[type[FunctionKernel]]  # schedules the TensorIR of operators without a rule

    @abstractmethod
    def planner(self, graph: Graph, options: Options) -> Planner:
        """For one stretch of static operators."""

    def plan(self, network: Network, options: Options) -> Plan:
        def plan_graph(graph: Graph) -> Steps:
            run_graph_passes(graph, self.passes, options)
            steps = self.planner(graph, options).plan()
            run_step_passes(steps, self.passes, options)
            return steps

        first = list(itertools.takewhile(lambda each: not isinstance(each, GraphPass), self.passes))
        prepared = replace(network, module=run_relax_passes(network.module, first, options))
        segments = Segments(prepared, plan_graph, options.target)
        without_unused = relax.transform.DeadCodeElimination(["main"])
        after_relax_step("kernels", module := without_unused(segments.rewrite()), options)
        module = without_unused(run_relax_passes(module, self.passes[len(first) :], options))
        sites = find_sites(module, lambda variable, _: network.layers.get(variable, variable), segments.sites)
        kernels, planned = {}, segments.kernels
        for name in dict.fromkeys(site.kernel for site in sites):
            kernel = planned.get(name) or FunctionKernel.of(name.rstrip(string.digits), module[name])
            is_plain = isinstance(kernel, FunctionKernel)
            kernels[name] = self.fallback.of(kernel.family, kernel.workload()) if is_plain else kernel
        in_order = len(sequences_in(module)) == 1
        return Plan(module, options, self.passes, kernels, sites, segments.weights, in_order, network)
