"""Keeps NaN, and the powers of negative numbers, on GPUs.

As on a CPU, some operations are hidden from TVM's simplifier. A GPU's lowering simplifies to the very end, so they come
back only then. Maxima and minima stay in view, since threads can share only a reduction that TVM knows.
"""

from typing import Any

import tvm
from tvm import tirx

from workbench.compiler.passes import exact_arithmetic
from workbench.compiler.passes.exact_arithmetic import is_float
from workbench.compiler.passes.loops import mapping

# There TVM's own power is 2 ** (y * log2(x)), which is NaN for a negative x.
POWERS = {"metal": "precise::pow", "rocm": "__ocml_pow_f32"}
INFINITY_BITS, MAGNITUDE_BITS = {16: 0x7C00, 32: 0x7F800000}, 0x7FFFFFFF


def _exact_power(call: tvm.ir.Call, function: tirx.PrimFunc) -> Any:
    if getattr(call.op, "name", "") != "tirx.pow" or not (name := POWERS.get(function.attrs["target"].kind.name)):
        return call
    if (dtype := str(call.ty.dtype)) == "float64":
        return tirx.call_pure_extern(dtype, name.replace("f32", "f64"), *call.args)
    return tirx.call_pure_extern("float32", name, *(each.astype("float32") for each in call.args)).astype(dtype)


def _is_number(value: Any, function: tirx.PrimFunc) -> Any:
    """TVM's runtime compiles Metal with fast maths, which takes `x == x` for true. So there it looks at the bits."""
    if function.attrs["target"].kind.name != "metal":
        return tirx.EQ(value, value)
    dtype = tvm.DataType(str(value.ty.dtype))
    magnitude, infinity = (
        tirx.const(each, f"uint{dtype.bits}") for each in (2 ** (dtype.bits - 1) - 1, INFINITY_BITS[dtype.bits])
    )
    return (tirx.reinterpret(str(dtype).replace("float", "uint"), value) & magnitude) <= infinity


def _with_nan(extreme: Any, function: tirx.PrimFunc) -> Any:
    """A GPU's own max and min return the operand that is not NaN."""
    if not is_float(extreme):
        return extreme
    operands = extreme.a, extreme.b
    names = [each if _is_fixed_number(each) else tirx.Var("operand", each.ty.dtype) for each in operands]
    result = type(extreme)(*names)
    for name, operand in zip(names, operands, strict=True):
        if name is not operand:
            result = tirx.Let(name, operand, tirx.Select(_is_number(name, function), result, name))
    return result


def _ordered_with_nan(largest: tirx.Max, _: tirx.PrimFunc) -> Any:
    """Our reductions compare floats as integers in the same order. A negative NaN must be the largest too."""
    bits = key.a if isinstance(key := largest.b, tvm.ir.prim.expr.BitwiseXor) else None
    if not (isinstance(bits, tvm.ir.Call) and bits.op.name == "tirx.reinterpret" and is_float(bits.args[0])):
        return largest
    return tirx.Max(largest.a, tirx.Select((bits & MAGNITUDE_BITS) > INFINITY_BITS[32], MAGNITUDE_BITS, key))


def _is_fixed_number(value: Any) -> bool:
    value = value.value if isinstance(value, tirx.Broadcast) else value
    return isinstance(value, tirx.FloatImm) and value.value == value.value


hide = tvm.transform.Sequential(
    [
        exact_arithmetic.hiding(exact_arithmetic.PLAIN),
        mapping(tvm.ir.Call, _exact_power),
        mapping(tirx.Max, _ordered_with_nan),
    ]
)
restore = tvm.transform.Sequential(
    [exact_arithmetic.restoring(_is_number), mapping(tirx.Max, _with_nan), mapping(tirx.Min, _with_nan)]
)
