"""Keeps the memory of a program whose shapes vary from growing."""

from typing import Any

import tvm
import tvm_ffi
from tvm import relax, tirx

from workbench.compiler.ir import module_pass, op_name


def _rounded_up(call: tvm.ir.Call) -> Any:
    if op_name(call) != "relax.memory.alloc_storage" or isinstance(size := call.args[0].values[0], tirx.IntImm):
        return call
    if len(call.args[0].values) > 1:  # a texture
        return call
    bits = 64 - tirx.clz(tirx.max(size, 2) - 1)
    return relax.op.memory.alloc_storage(relax.ShapeExpr([tirx.const(1, "int64") << bits]), *call.args[1:])


@module_pass
def reusable_blocks(module: tvm.IRModule) -> tvm.IRModule:
    """Rounds each block of varying size up to a power of two.

    The VM keeps every block that it has ever needed, and reuses one only for exactly the same size.
    """
    module = module.clone()
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            module[name] = tvm_ffi.structural_map(function, (tvm.ir.Call, _rounded_up))
    return relax.transform.Normalize()(module)
