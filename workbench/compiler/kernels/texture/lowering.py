"""TVM's Adreno lowering, mended so that it builds and stores whole texels."""

import tvm
from tvm import s_tir, tirx

from workbench.compiler.ir import mapping, op_name

# Exports store these names. `compiler/pipelines.py` registers their passes.
TEXTURE_PIPELINE, STOCK_TEXTURE_PIPELINE = "workbench-textures", "stock-textures"


def _as_number(call: tvm.ir.Call, _: tirx.PrimFunc) -> tvm.ir.Call:
    return tvm.ir.Call(call.op, call.args, ret_ty="int32") if op_name(call).endswith(".texture2d_store") else call


# TVM 0.27 types a texture store as a pointer. It is then not vectorised, and each lane overwrites the texel.
keep_texel_stores_whole = mapping(tvm.ir.Call, _as_number)
# TVM registers its Adreno pipeline in a form that its own `build` cannot call.
lower = tvm.transform.Sequential(
    [s_tir.backend.adreno.transform.TextureFlatten(), keep_texel_stores_whole, tirx.get_tir_pipeline("adreno")]
)
