"""Vector code that LLVM does not find by itself: exp, log, sigmoid, tanh and erf, and rounding in floats."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tvm
from numpy.polynomial import Chebyshev, Polynomial
from tvm import tirx

from workbench.compiler.graph.nodes import BYTES
from workbench.compiler.ir import mapping, op_name

LN2_HIGH = 355 / 512  # few bits, so that its product with the exponent is exact
EXP_SERIES = Chebyshev.interpolate(lambda x: math.e**x, 6, domain=[-0.35, 0.35]).convert(kind=Polynomial).coef
# (log(1 + x) - x) / x^2, for 1 + x between the square roots of a half and of two.
LOG_SERIES = Chebyshev.interpolate(lambda x: (np.log1p(x) - x) / x**2, 8, [-0.293, 0.415]).convert(kind=Polynomial).coef
ROOT_OF_HALF = int(np.float32(0.5**0.5).view("int32"))

# erf(x) / x as a ratio of polynomials in x squared: a minimax fit for x from 0 to ERF_END.
ERF_END = 3.875
ERF_NUMERATOR = (1.1283791, 0.18876979, 0.052571785, 0.0037055474, 0.00028534158, 2.0872187e-06)
ERF_DENOMINATOR = (1.0, 0.50062567, 0.1134684, 0.0148483245, 0.0011512765, 3.8498136e-05)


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


def log(argument: Any) -> Any:
    """Computes n ln 2 + log(m), where the argument is m 2^n and m is near one."""

    def from_parts(fraction: Any, n: Any) -> Any:
        rest = fraction * fraction * _horner(LOG_SERIES.tolist(), fraction) + n * (math.log(2) - LN2_HIGH)
        return n * LN2_HIGH + (rest + fraction)

    def from_bits(bits: Any, is_subnormal: Any) -> Any:
        fraction = tirx.reinterpret("float32", (bits & 0x7FFFFF) + ROOT_OF_HALF) - 1.0
        exponent = tirx.Cast("float32", (bits >> 23) - tirx.Select(is_subnormal, 23, 0))
        return _let(fraction, lambda f: _let(exponent, lambda n: from_parts(f, n)))

    def anywhere(x: Any) -> Any:
        is_subnormal, infinity = x < float(np.finfo("float32").tiny), tirx.const(math.inf, "float32")
        bits = tirx.reinterpret("int32", tirx.Select(is_subnormal, x * 2.0**23, x)) - ROOT_OF_HALF
        usual = tirx.Select(x < infinity, from_bits(bits, is_subnormal), x)
        other = tirx.Select(tirx.EQ(x, 0.0), tirx.const(-math.inf, "float32"), tirx.const(math.nan, "float32"))
        return tirx.Select(x > 0.0, usual, other)

    return _let(argument, anywhere)


def sigmoid(argument: Any) -> Any:
    return 1.0 / (1.0 + exp(-argument))


def tanh(argument: Any) -> Any:
    def piecewise(x: Any) -> Any:
        # Near zero the exponential form cancels, and loses its relative precision.
        series = x * _horner((1, -1 / 3, 2 / 15), x * x)
        return tirx.Select(tirx.abs(x) < 0.1, series, 1.0 - 2.0 / (exp(x * 2.0) + 1.0))

    return _let(argument, piecewise)


def erf(argument: Any) -> Any:
    """Past ERF_END the value grows with x, and clamping it to one makes the tails exact."""

    def odd(x: Any) -> Any:
        square = tirx.Min(tirx.const(ERF_END**2, "float32"), x * x)
        value = _let(square, lambda t: x * _horner(ERF_NUMERATOR, t) / _horner(ERF_DENOMINATOR, t))
        return tirx.Min(tirx.const(1, "float32"), tirx.Max(tirx.const(-1, "float32"), value))

    return _let(argument, odd)


FUNCTIONS = {"exp": exp, "log": log, "sigmoid": sigmoid, "tanh": tanh, "erf": erf}


def _replaced(call: tvm.ir.Call, _: tirx.PrimFunc) -> Any:
    """Computes these functions in float32 by vector arithmetic. LLVM would call libm once for each lane."""
    replacement = FUNCTIONS.get(op_name(call).rpartition(".")[2])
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
