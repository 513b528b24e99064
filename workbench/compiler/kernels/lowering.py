"""Lowered TensorIR that a person can read."""

import tvm
from tvm import tirx


def before_packing(module: tvm.IRModule, target: tvm.target.Target, pipeline: str) -> tvm.IRModule:
    """Lowered, but without the wrapper that unpacks and checks arguments, which would bury the loops and launches."""
    wrapping = ["tirx.MakePackedAPI", "tirx.FP8StorageLegalize", "tirx.BF16StorageLegalize"]
    with tvm.transform.PassContext(disabled_pass=wrapping):
        return tirx.get_tir_pipeline(pipeline)[0](tirx.transform.BindTarget(target)(module))
