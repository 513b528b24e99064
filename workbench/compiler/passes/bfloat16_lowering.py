"""Lowers the conversions to and from bfloat16, and defines the LLVM functions that its micro-kernels call."""

from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from workbench.common.precisions import BFLOAT16
from workbench.compiler.ir import nodes_of, op_name
from workbench.compiler.kernels.access import from_bfloat16
from workbench.compiler.kernels.blocks import STORES_BFLOAT16


@tirx.transform.prim_func_pass(opt_level=0)
def widen_arithmetic(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
    """Runs TVM's pass for arithmetic in bfloat16 on a user's functions. In ours, it would widen the buffers too."""
    if STORES_BFLOAT16 in function.attrs:
        return function
    (widened,) = tirx.transform.BF16ComputeLegalize()(tvm.IRModule({"main": function})).functions.values()
    return widened


def _vector(lanes: int, element: str) -> str:
    return f"<{lanes} x {element}>" if lanes > 1 else element


def _wrapper(name: str) -> str:
    """Returns the LLVM function for one of our calls, whose name gives an instruction and its lanes."""
    _, instruction, count = name.split("_")
    lanes = int(count)
    floats, words, pairs = _vector(lanes, "float"), _vector(lanes, "i32"), _vector(2 * lanes, "bfloat")
    if instruction == "round":
        narrow, bits = _vector(lanes, "bfloat"), _vector(lanes, "i16")
        return f"""
            define {bits} @{name}({floats} %x) {{
              %rounded = fptrunc {floats} %x to {narrow}
              %bits = bitcast {narrow} %rounded to {bits}
              ret {bits} %bits
            }}"""
    intrinsic = "aarch64.neon.bfdot.v4f32.v8bf16" if instruction == "bfdot" else f"x86.avx512bf16.dpbf16ps.{32 * lanes}"
    return f"""
        declare {floats} @llvm.{intrinsic}({floats}, {pairs}, {pairs})
        define {floats} @{name}({floats} %sums, {words} %weights, {words} %data) {{
          %a = bitcast {words} %weights to {pairs}
          %b = bitcast {words} %data to {pairs}
          %more = call {floats} @llvm.{intrinsic}({floats} %sums, {pairs} %a, {pairs} %b)
          ret {floats} %more
        }}"""


def _converted(cast: tirx.Cast) -> Any:
    source, lanes = cast.value, int(cast.ty.dtype.lanes)
    suffix = f"x{lanes}" if lanes > 1 else ""
    if str(source.ty.dtype).startswith(BFLOAT16):
        return from_bfloat16(source)
    if str(cast.ty.dtype).startswith(BFLOAT16):
        bits = tirx.call_pure_extern("uint16" + suffix, f"workbench_round_{lanes}", source)
        return tirx.reinterpret(BFLOAT16 + suffix, bits)
    return cast


def _as_bits(value: tirx.FloatImm | tirx.Broadcast) -> Any:
    """TVM gives the buffers their 16-bit integer type, but would leave these in bfloat16."""
    if not (dtype := str(value.ty.dtype)).startswith(BFLOAT16):
        return value
    if isinstance(value, tirx.Broadcast):
        return tirx.reinterpret(dtype, tirx.Broadcast(tirx.reinterpret("uint16", value.value), value.lanes))
    return tirx.reinterpret(dtype, tirx.const(int(np.array(value.value, BFLOAT16).view("uint16")), "uint16"))


@tirx.transform.prim_func_pass(opt_level=0, name="convert")
def convert(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
    """Widens by a shift, and rounds by the CPU's own instruction. TVM's rounding takes five, and can lose a NaN."""
    if STORES_BFLOAT16 not in function.attrs:
        return function
    body = tvm_ffi.structural_map(function.body, [(tirx.Cast, _converted), ((tirx.FloatImm, tirx.Broadcast), _as_bits)])
    calls = [each for each in nodes_of(tvm.ir.Call, body) if op_name(each) == "tirx.call_pure_extern"]
    for name in sorted({each.args[0].value for each in calls}):
        body = tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(_wrapper(name)), body)
    return function.with_body(body)
