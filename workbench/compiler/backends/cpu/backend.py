"""Any CPU that LLVM compiles for."""

from collections.abc import Sequence
from typing import ClassVar

import tvm

from workbench.compiler import pipelines
from workbench.compiler.backends.base import register
from workbench.compiler.backends.cpu.planner import CpuPlanner
from workbench.compiler.backends.laid_out import LaidOutBackend
from workbench.compiler.graph.graph import Graph
from workbench.compiler.kernels.cpu.fallback import Fallback
from workbench.compiler.options import Options
from workbench.compiler.pass_manager import Pass
from workbench.compiler.targets.cpu import Cpu


@register
class CpuBackend(LaidOutBackend):
    passes: ClassVar[Sequence[Pass]] = pipelines.CPU
    fallback = Fallback

    def accepts(self, target: tvm.target.Target) -> bool:
        return target.kind.name == "llvm"

    def planner(self, graph: Graph, options: Options) -> CpuPlanner:
        return CpuPlanner(graph, Cpu.of(options.target), options.precision)
