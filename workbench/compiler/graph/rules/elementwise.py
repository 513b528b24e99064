"""Rules for element-wise operators and activations."""

import functools
import math

import numpy as np

from workbench.compiler.graph.nodes import Node
from workbench.compiler.graph.primitives import apply
from workbench.compiler.graph.rules.registry import RULES, Call, rule
from workbench.compiler.kernels.expressions import RELAX_OPERATORS

FOR_FLOATS = ("divide", "sqrt", "exp", "log", "tanh", "erf", "sigmoid", "floor", "ceil", "trunc", "round", "isnan")


def directly(name: str, call: Call) -> Node | None:
    dtypes = {call.dtype, *(source.dtype for source in call.args)}
    # Integer division and bool arithmetic have rounding rules of their own.
    if name in FOR_FLOATS and dtypes != ({"float32", "bool"} if name == "isnan" else {"float32"}):
        return None
    if name in ("floor_divide", "floor_mod") and not call.dtype.startswith("int"):
        return None
    if "bool" in dtypes and name in ("add", "subtract", "multiply", "maximum", "minimum"):
        return None
    if name == "not_equal" and call.args[0].dtype == "bool":  # TVM would compare vectors of them as floats
        return apply(name, *(apply("astype", each, dtype="int8") for each in call.args), dtype="bool")
    if name.startswith("logical") and dtypes != {"bool"}:
        return None
    if name == "astype" and call.dtype == "bool":
        return apply("not_equal", call.args[0], 0, dtype="bool")
    if name == "divide" and call.args[1].value is not None and _has_exact_reciprocal(call.args[1].value):
        return apply("multiply", call.args[0], apply("divide", 1.0, call.args[1]))
    return apply(name, *call.args, dtype=call.dtype)


def _has_exact_reciprocal(divisor: np.ndarray) -> bool:
    fraction, exponent = np.frexp(divisor)
    return bool(np.all((np.abs(fraction) == 0.5) & (np.abs(exponent) < 126)))


RULES.update({name: functools.partial(directly, name) for name in RELAX_OPERATORS})


def clip(x: Node, low: float, high: float) -> Node:
    x = x if low == -math.inf else apply("maximum", low, x)
    return x if high == math.inf else apply("minimum", high, x)


def _gelu_tanh(x: Node) -> Node:
    scale = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is sigmoid(2u)
    cubic = apply("multiply", x, apply("add", apply("multiply", apply("multiply", x, x), 0.044715 * scale), scale))
    return apply("multiply", x, apply("sigmoid", cubic))


def _gelu(x: Node) -> Node:
    return apply("multiply", x, apply("add", apply("multiply", apply("erf", apply("multiply", x, 0.5**0.5)), 0.5), 0.5))


def rsqrt(x: Node) -> Node:
    return apply("divide", 1.0, apply("sqrt", x))


rule("clip")(lambda call: clip(*call.args))
rule("nn.relu")(lambda call: clip(call.args[0], 0, math.inf))
rule("nn.gelu")(lambda call: _gelu(call.args[0]))
rule("nn.gelu_tanh")(lambda call: _gelu_tanh(call.args[0]))
rule("nn.silu")(lambda call: apply("multiply", call.args[0], apply("sigmoid", call.args[0])))
rule("rsqrt")(lambda call: rsqrt(call.args[0]))
rule("square")(lambda call: apply("multiply", call.args[0], call.args[0]))


@rule("nn.leakyrelu")
def _leaky_relu(call: Call) -> Node:
    (x,) = call.args
    return apply("where", apply("greater", x, 0.0, dtype="bool"), x, apply("multiply", x, call.attrs.alpha))


@rule("power")
def _power(call: Call) -> Node | None:
    x, exponent = call.args
    whole = next((n for n in (1, 2, 3, 4) if exponent.equals(n) and x.shape == call.shape), None)
    return functools.reduce(lambda a, b: apply("multiply", a, b), [x] * whole) if whole else None
