"""Any TensorIR function on a GPU: dlight gives the default schedule, and TVM's rules the search space."""

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import dlight

from workbench.compiler.ir import constant_size, nodes_of
from workbench.compiler.kernels.function import FunctionKernel
from workbench.compiler.kernels.gpu.kernel import PIPELINE
from workbench.compiler.targets.gpu import MAX_BLOCKS

MANY_OUTPUTS = 4096  # enough to fill a GPU with one thread for each


@dataclass(frozen=True)
class DlightKernel(FunctionKernel):
    pipeline = PIPELINE

    def rules(self) -> list[Any]:
        gpu = dlight.gpu
        return [gpu.Matmul(), gpu.GEMV(), *self._general_rules()]

    def _general_rules(self) -> list[Any]:
        """The rules for reductions give each output a whole work-group, which is ruinous for a convolution."""
        gpu, in_buffer = dlight.gpu, self.function.params[-1].scope() == "global"
        thread_each = self.flops and self.operands[-1].size >= MANY_OUTPUTS and in_buffer
        rules = [gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback()]
        return [gpu.Fallback(), *rules] if thread_each else rules

    def default(self, target: tvm.target.Target) -> s_tir.Schedule:
        if self.function.attrs.get("tirx.is_scheduled"):
            return self.unscheduled()
        with target:
            for rule in self.rules():
                try:
                    found = rule.apply(self.function, target, False)
                except (RuntimeError, AssertionError, ValueError, IndexError):
                    continue  # rules raise on some kernels that they do not fit
                if found and _fits_grid(sch := found[0] if isinstance(found, list) else found):
                    return sch
        return self.unscheduled()


@dataclass(frozen=True)
class DlightFallback(DlightKernel):
    """The kernel for an operator that none of the workbench's own kernels serves."""

    is_fallback = True

    def default(self, target: tvm.target.Target) -> s_tir.Schedule:
        """Plain loops, such as a scatter's, are left to one thread."""
        function = (sch := super().default(target)).mod["main"]
        threads = [each for each in nodes_of(tirx.AttrStmt, function.body) if each.attr_key == "thread_extent"]
        if threads or _launch_loops(function):
            return sch
        thread = tirx.IterVar((0, 1), "thread", tirx.IterVar.ThreadIndex, "threadIdx.x")
        body = tirx.AttrStmt(thread, "thread_extent", tirx.const(1), function.body)
        return s_tir.Schedule(tvm.IRModule({"main": function.with_body(body)}), seed=1)


def _launch_loops(function: tirx.PrimFunc) -> list[tirx.For]:
    return [loop for loop in nodes_of(tirx.For, function.body) if loop.thread_binding is not None]


def _fits_grid(sch: s_tir.Schedule) -> bool:
    loops = [loop for loop in _launch_loops(sch.mod["main"]) if loop.thread_binding.thread_tag in MAX_BLOCKS]
    return all((constant_size(loop.extent) or 1) <= MAX_BLOCKS[loop.thread_binding.thread_tag] for loop in loops)
