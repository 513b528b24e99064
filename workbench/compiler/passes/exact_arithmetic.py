"""Keeps floating-point arithmetic as it was written, with its NaN and its rounding.

TVM's simplifier takes `x == x` for true, `not a < b` for `a >= b`, `x * 0` and `x - x` for 0, and `x / c` for
`x * (1 / c)`. So these operations are hidden from it as opaque calls. A GPU's lowering simplifies to the very end, so
there they come back last. A GPU's maxima and minima are not hidden, since threads can share only a reduction that TVM
knows.
"""

from collections.abc import Callable, Iterable
from typing import Any

import tvm
from tvm import tirx
from tvm.ir.transform import Sequential

from workbench.compiler.ir import mapping, op_name
from workbench.compiler.kernels.expressions import is_zero

_PREFIX = "tirx.exact_"


def is_float(value: Any) -> bool:
    return str(value.ty.dtype).startswith("float")


def _with_nan(extreme: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """TVM's max and min return their second argument if either is NaN."""

    def build(a: Any, b: Any) -> Any:
        if isinstance(a, tirx.FloatImm) and a.value == a.value:
            return extreme(a, b)
        if isinstance(b, tirx.FloatImm):
            return extreme(b, a) if b.value == b.value else b
        first = tirx.Var("first", a.ty.dtype)
        return tirx.Let(first, a, tirx.Select(tirx.EQ(first, first), extreme(first, b), first))

    return build


PLAIN: dict[str, Callable[..., Any]] = {
    **{name: getattr(tirx, name) for name in ("EQ", "LT", "LE", "GT", "GE", "Div", "Mul", "Sub")},
    "NE": lambda a, b: tirx.Not(tirx.EQ(a, b)),  # TVM's is false for NaN
}
_RESTORED = PLAIN | {"Max": _with_nan(tirx.Max), "Min": _with_nan(tirx.Min)}

for _name in (*_RESTORED, "isnan"):
    tvm.ir.register_op_attr(_PREFIX + _name, "TCallEffectKind", tirx.CallEffectKind.Pure.value)
    tvm.ir.register_op_attr(_PREFIX + _name, "TVectorizable", True)
    tvm.ir.register_op_attr(_PREFIX + _name, "TScriptPrinterName", f"exact_{_name}")


def opaque(node: Any) -> Any:
    """Hides one operation, until a pass from `restoring` runs."""
    return tirx.call_intrin(str(node.ty.dtype), _PREFIX + type(node).__name__, node.a, node.b)


def _hidden(node: Any, _: tirx.PrimFunc) -> Any:
    if isinstance(node, tvm.ir.Call):
        is_test = op_name(node).endswith(".isnan")
        return tirx.call_intrin(str(node.ty.dtype), f"{_PREFIX}isnan", *node.args) if is_test else node
    if not is_float(node.a) or (isinstance(node, tirx.Mul) and not (is_zero(node.a) or is_zero(node.b))):
        return node
    return opaque(node)


def hiding(names: Iterable[str]) -> Any:
    """Makes a pass that hides these kinds of node, and the tests for NaN."""
    return mapping((tvm.ir.Call, *(getattr(tirx, name) for name in names)), _hidden)


def restoring(is_number: Callable[[Any, tirx.PrimFunc], Any]) -> Any:
    """Makes a pass that puts back what was hidden. `is_number` builds the test that a value is not NaN."""

    def restored(call: tvm.ir.Call, function: tirx.PrimFunc) -> Any:
        if not (operator := op_name(call)).startswith(_PREFIX):
            return call
        if operator.endswith("isnan"):
            name = tirx.Var("value", call.args[0].ty.dtype)
            return tirx.Let(name, call.args[0], tirx.Not(is_number(name, function)))
        return _RESTORED[operator.removeprefix(_PREFIX)](*call.args)

    return mapping(tvm.ir.Call, restored)


hide, restore = hiding(_RESTORED), restoring(lambda value, _: tirx.EQ(value, value))


# There TVM's own power is 2 ** (y * log2(x)), which is NaN for a negative x.
POWERS = {"metal": "precise::pow", "rocm": "__ocml_pow_f32"}
INFINITY_BITS, MAGNITUDE_BITS = {16: 0x7C00, 32: 0x7F800000}, 0x7FFFFFFF


def _exact_power(call: tvm.ir.Call, function: tirx.PrimFunc) -> Any:
    if op_name(call) != "tirx.pow" or not (name := POWERS.get(function.attrs["target"].kind.name)):
        return call
    if (dtype := str(call.ty.dtype)) == "float64":
        return tirx.call_pure_extern(dtype, name.replace("f32", "f64"), *call.args)
    return tirx.call_pure_extern("float32", name, *(each.astype("float32") for each in call.args)).astype(dtype)


def _is_number(value: Any, function: tirx.PrimFunc) -> Any:
    """TVM's runtime compiles Metal with fast maths, which takes `x == x` for true. So there it looks at the bits."""
    if function.attrs["target"].kind.name != "metal":
        return tirx.EQ(value, value)
    dtype = tvm.DataType(str(value.ty.dtype))
    magnitude = tirx.const(2 ** (dtype.bits - 1) - 1, f"uint{dtype.bits}")
    infinity = tirx.const(INFINITY_BITS[dtype.bits], f"uint{dtype.bits}")
    return (tirx.reinterpret(str(dtype).replace("float", "uint"), value) & magnitude) <= infinity


def _with_nan_on_gpu(extreme: Any, function: tirx.PrimFunc) -> Any:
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


hide_on_gpu = Sequential([hiding(PLAIN), mapping(tvm.ir.Call, _exact_power), mapping(tirx.Max, _ordered_with_nan)])
restore_on_gpu = Sequential([restoring(_is_number), mapping((tirx.Max, tirx.Min), _with_nan_on_gpu)])
