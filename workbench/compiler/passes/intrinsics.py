"""Vector code that LLVM does not find by itself: exp, sigmoid, tanh and erf, and rounding that stays in floats."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from numpy.polynomial import Chebyshev, Polynomial
from tvm import tirx

from workbench.compiler.graph.nodes import BYTES
from workbench.compiler.ir import mapping, op_name
from workbench.compiler.kernels.blocks import STORES_BFLOAT16

LN2_HIGH = 355 / 512  # few bits, so that its product with the exponent is exact
EXP_SERIES = Chebyshev.interpolate(lambda x: math.e**x, 6, domain=[-0.35, 0.35]).convert(kind=Polynomial).coef

# Abramowitz and Stegun, Handbook of Mathematical Functions, 7.1.26: absolute error under 1.5e-7.
ERF_SCALE = 0.3275911
ERF_SERIES = (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
# erf(x) / x as a polynomial in x squared: absolute error under 4e-5.
SHORT_ERF_END = 3.0
SHORT_ERF_SERIES = (
    Chebyshev.interpolate(np.vectorize(lambda t: math.erf(t**0.5) / t**0.5), 8, domain=[0, SHORT_ERF_END**2])
    .convert(kind=Polynomial)
    .coef
)


def _let(value: Any, body: Callable[[Any], Any]) -> Any:
    name = tirx.Var("t", value.ty.dtype)
    return tirx.Let(name, value, body(name))


def _horner(coefficients: Sequence[float], x: Any) -> Any:
    result = tirx.const(float(coefficients[-1]), "float32")
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + float(coefficient)
    return result


def exp(argument: Any) -> Any:
    """Computes 2^(n-1) * 2e^r. The lower clamp gives zero, the upper one infinity, and NaN passes through."""

    def scaled(x: Any, n: Any) -> Any:
        power = tirx.reinterpret("float32", (tirx.Cast("int32", n) + 126) << 23)
        remainder = n * (LN2_HIGH - math.log(2)) + (n * -LN2_HIGH + x)
        return _let(remainder, lambda r: _horner((2 * EXP_SERIES).tolist(), r) * power)

    clamped = tirx.Min(tirx.const(89.0, "float32"), tirx.Max(tirx.const(-87.5, "float32"), argument))
    return _let(clamped, lambda x: _let(tirx.floor(x * math.log2(math.e) + 0.5), lambda n: scaled(x, n)))


def sigmoid(argument: Any) -> Any:
    return 1.0 / (1.0 + exp(-argument))


def tanh(argument: Any) -> Any:
    def piecewise(x: Any) -> Any:
        # Near zero the exponential form cancels, and loses its relative precision.
        series = x * _horner((1, -1 / 3, 2 / 15), x * x)
        return tirx.Select(tirx.abs(x) < 0.1, series, 1.0 - 2.0 / (exp(x * 2.0) + 1.0))

    return _let(argument, piecewise)


def erf(argument: Any) -> Any:
    def odd(x: Any) -> Any:
        tail = _let(1.0 / (tirx.abs(x) * ERF_SCALE + 1.0), lambda t: _horner(ERF_SERIES, t)) * exp(-(x * x))
        return _let(1.0 - tail, lambda value: tirx.Select(x < 0.0, -value, value))

    return _let(argument, odd)


def short_erf(argument: Any) -> Any:
    """Takes half the work, and is exact enough beside bfloat16. Clamping it to one makes its tails exact."""

    def odd(x: Any) -> Any:
        square = tirx.Min(tirx.const(SHORT_ERF_END**2, "float32"), x * x)
        value = x * _let(square, lambda t: _horner(SHORT_ERF_SERIES.tolist(), t))
        return tirx.Min(tirx.const(1, "float32"), tirx.Max(tirx.const(-1, "float32"), value))

    return _let(argument, odd)


FUNCTIONS = {"exp": exp, "sigmoid": sigmoid, "tanh": tanh, "erf": erf}


def _replaced(call: tvm.ir.Call, function: tirx.PrimFunc) -> Any:
    """Computes these functions in float32 by vector arithmetic. LLVM would call libm once for each lane."""
    name = op_name(call).rpartition(".")[2]
    replacement = short_erf if name == "erf" and STORES_BFLOAT16 in function.attrs else FUNCTIONS.get(name)
    return replacement(call.args[0]) if replacement and str(call.ty.dtype) == "float32" else call


vector_maths = mapping(tvm.ir.Call, _replaced)


def _rounded_in_place(cast: tirx.Cast, _: tirx.PrimFunc) -> Any:
    """A value that is clamped, rounded to a byte and widened again needs only the rounding."""
    value, types = cast, list[str]()
    while isinstance(value, tirx.Cast):
        value, types = value.value, [*types, str(value.ty.dtype)]
    has_zero = isinstance(value, tirx.Add) and isinstance(value.b, tirx.IntImm)
    whole = value.a if has_zero else value
    if types not in (["float32", "int32", each] for each in BYTES) or not op_name(whole).endswith("llvm_pure_intrin"):
        return cast
    if not isinstance(clamped := whole.args[-1], tirx.Min):
        return cast
    return tirx.nearbyint(clamped) + float(value.b.value) if has_zero else tirx.nearbyint(clamped)


rounding_in_place = mapping(tirx.Cast, _rounded_in_place)
