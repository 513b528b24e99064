"""GPU kernels: dlight gives the default schedule, and TVM's rules the search space."""

import contextlib
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir import dlight
from tvm.tirx import compilation_pipeline

from workbench.schedules.fallback import Unscheduled
from workbench.schedules.texels import schedule_texels

TEXTURE_PIPELINE = "workbench-textures"
MANY_OUTPUTS = 4096  # enough to fill a GPU with one thread for each


@dataclass(frozen=True)
class GpuKernel(Unscheduled):
    def rules(self) -> list[Any]:
        gpu = dlight.gpu
        return [gpu.Matmul(), gpu.GEMV(), *self._general_rules()]

    def _general_rules(self) -> list[Any]:
        """The rules for reductions give each output a whole work-group, which is ruinous for a convolution."""
        gpu, in_buffer = dlight.gpu, self.function.params[-1].scope() == "global"
        thread_each = self.flops and self.operands[-1].size >= MANY_OUTPUTS and in_buffer
        return [*[gpu.Fallback()] * bool(thread_each), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback()]

    def default(self, target: tvm.target.Target) -> s_tir.Schedule:
        if self.function.attrs.get("tirx.is_scheduled"):
            return self.unscheduled()
        with target:
            for rule in self.rules():
                try:
                    if found := rule.apply(self.function, target, False):
                        return found[0] if isinstance(found, list) else found
                except (RuntimeError, AssertionError, ValueError, IndexError):
                    continue  # rules raise on some kernels that they do not fit
        return self.unscheduled()


@dataclass(frozen=True)
class AdrenoKernel(GpuKernel):
    pipeline = TEXTURE_PIPELINE
    stock_space = False  # TVM's rules know nothing of textures

    def rules(self) -> list[Any]:
        return [dlight.adreno.LayoutTransform(), *self._general_rules()]

    def default(self, target: tvm.target.Target) -> s_tir.Schedule:
        with contextlib.suppress(s_tir.ScheduleError):
            if schedule_texels(sch := self.unscheduled()):
                return sch
        return super().default(target)

    def design_spaces(self, target: tvm.target.Target) -> list[s_tir.Schedule]:
        return [self.default(target)]


@tirx.transform.prim_func_pass(opt_level=0)
def keep_texel_stores_whole(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
    """TVM 0.27 types a texture store as a pointer. It is then not vectorised, and each lane overwrites the texel."""

    def as_number(call: tvm.ir.Call) -> Any:
        is_store = getattr(call.op, "name", "").endswith(".texture2d_store")
        return tvm.ir.Call(call.op, call.args, ret_ty="int32") if is_store else call

    return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, as_number)))


def _texture_pipeline() -> tuple[Any, Any, Any]:
    """TVM registers its Adreno pipeline in a form that its own `build` cannot call."""
    passes = [s_tir.backend.adreno.transform.TextureFlatten(), keep_texel_stores_whole, tirx.get_tir_pipeline("adreno")]
    finish = compilation_pipeline.finalize_host_passes, compilation_pipeline.finalize_device_passes
    return tvm.transform.Sequential(passes), *finish


compilation_pipeline.register_tir_pipeline(TEXTURE_PIPELINE, _texture_pipeline)
