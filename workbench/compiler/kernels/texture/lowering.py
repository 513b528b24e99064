"""TVM's Adreno lowering, mended so that it builds and stores whole texels."""

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

# Exports store these names. `compiler/pipelines.py` registers their passes.
TEXTURE_PIPELINE, STOCK_TEXTURE_PIPELINE = "workbench-textures", "stock-textures"


@tirx.transform.prim_func_pass(opt_level=0)
def keep_texel_stores_whole(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
    """TVM 0.27 types a texture store as a pointer. It is then not vectorised, and each lane overwrites the texel."""

    def as_number(call: tvm.ir.Call) -> Any:
        is_store = getattr(call.op, "name", "").endswith(".texture2d_store")
        return tvm.ir.Call(call.op, call.args, ret_ty="int32") if is_store else call

    return function.with_body(tvm_ffi.structural_map(function.body, (tvm.ir.Call, as_number)))


# TVM registers its Adreno pipeline in a form that its own `build` cannot call.
lower = tvm.transform.Sequential(
    [s_tir.backend.adreno.transform.TextureFlatten(), keep_texel_stores_whole, tirx.get_tir_pipeline("adreno")]
)
