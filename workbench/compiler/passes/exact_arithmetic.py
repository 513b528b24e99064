"""Keeps floating-point arithmetic as it was written.

TVM's simplifier reasons as if there were no NaN and no rounding: it takes `x == x` for true, `not a < b` for
`a >= b`, `x * 0` and `x - x` for 0, and `x / c` for `x * (1 / c)`. So these operations are hidden from it as
opaque calls.
"""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from workbench.compiler.passes.loops import mapping
from workbench.schedules.expressions import is_zero

_PREFIX = "workbench_exact_"


def _is_float(value: Any) -> bool:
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


def _is_nan(value: Any) -> Any:
    name = tirx.Var("value", value.ty.dtype)
    return tirx.Let(name, value, tirx.Not(tirx.EQ(name, name)))


_RESTORED: dict[str, Callable[..., Any]] = {
    **{name: getattr(tirx, name) for name in ("EQ", "LT", "LE", "GT", "GE", "Div", "Mul", "Sub")},
    "NE": lambda a, b: tirx.Not(tirx.EQ(a, b)),  # TVM's is false for NaN
    "Max": _with_nan(tirx.Max),
    "Min": _with_nan(tirx.Min),
}


@tirx.transform.prim_func_pass(opt_level=0)
def hide(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
    def opaque(node: Any) -> Any:
        if not _is_float(node.a) or (isinstance(node, tirx.Mul) and not (is_zero(node.a) or is_zero(node.b))):
            return node
        return tirx.call_pure_extern(str(node.ty.dtype), _PREFIX + type(node).__name__, node.a, node.b)

    return function.with_body(tvm_ffi.structural_map(function.body, [(getattr(tirx, n), opaque) for n in _RESTORED]))


def _restored(call: tvm.ir.Call, _: tirx.PrimFunc) -> Any:
    """The operation that `hide` made this call of, or else the call."""
    operator = getattr(call.op, "name", "")
    if operator.endswith(".isnan"):
        return _is_nan(call.args[0])
    if operator.endswith(".call_pure_extern") and (name := str(call.args[0].value)).startswith(_PREFIX):
        return _RESTORED[name.removeprefix(_PREFIX)](*call.args[1:])
    return call


restore = mapping(tvm.ir.Call, _restored)
