"""Keeps floating-point arithmetic as it was written.

TVM's simplifier reasons as if there were no NaN and no rounding: it takes `x == x` for true, `not a < b` for
`a >= b`, `x * 0` and `x - x` for 0, and `x / c` for `x * (1 / c)`. So these operations are hidden from it as
opaque calls.
"""

from collections.abc import Callable, Iterable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from workbench.compiler.kernels.expressions import is_zero
from workbench.compiler.passes.loops import mapping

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


def hiding(names: Iterable[str]) -> Any:
    """Make a pass that hides these kinds of node, and tests for NaN."""

    def opaque(node: Any) -> Any:
        if not is_float(node.a) or (isinstance(node, tirx.Mul) and not (is_zero(node.a) or is_zero(node.b))):
            return node
        return tirx.call_intrin(str(node.ty.dtype), _PREFIX + type(node).__name__, node.a, node.b)

    def opaque_test(call: tvm.ir.Call) -> Any:
        is_test = getattr(call.op, "name", "").endswith(".isnan")
        return tirx.call_intrin(str(call.ty.dtype), f"{_PREFIX}isnan", *call.args) if is_test else call

    @tirx.transform.prim_func_pass(opt_level=0)
    def run(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
        visitors = [*((getattr(tirx, name), opaque) for name in names), (tvm.ir.Call, opaque_test)]
        return function.with_body(tvm_ffi.structural_map(function.body, visitors))

    return run


def restoring(is_number: Callable[[Any, tirx.PrimFunc], Any]) -> Any:
    """Make a pass that puts back what was hidden. `is_number` builds the test that a value is not NaN."""

    def restored(call: tvm.ir.Call, function: tirx.PrimFunc) -> Any:
        if not (operator := getattr(call.op, "name", "")).startswith(_PREFIX):
            return call
        if operator.endswith("isnan"):
            name = tirx.Var("value", call.args[0].ty.dtype)
            return tirx.Let(name, call.args[0], tirx.Not(is_number(name, function)))
        return _RESTORED[operator.removeprefix(_PREFIX)](*call.args)

    return mapping(tvm.ir.Call, restored)


hide, restore = hiding(_RESTORED), restoring(lambda value, _: tirx.EQ(value, value))
