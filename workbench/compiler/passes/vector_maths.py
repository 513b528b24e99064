"""Float32 exp, sigmoid, tanh and erf from vector arithmetic. LLVM would call libm once for each lane."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm
from numpy.polynomial import Chebyshev, Polynomial
from tvm import tirx

from workbench.compiler.ir import mapping, op_name

LN2_HIGH = 355 / 512  # few bits, so that its product with the exponent is exact
EXP_SERIES = Chebyshev.interpolate(lambda x: math.e**x, 6, domain=[-0.35, 0.35]).convert(kind=Polynomial).coef

# Abramowitz and Stegun, Handbook of Mathematical Functions, 7.1.26: absolute error under 1.5e-7.
ERF_SCALE = 0.3275911
ERF_SERIES = (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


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


FUNCTIONS = {"exp": exp, "sigmoid": sigmoid, "tanh": tanh, "erf": erf}


def _replaced(call: tvm.ir.Call, _: tirx.PrimFunc) -> Any:
    replacement = FUNCTIONS.get(op_name(call).rpartition(".")[2])
    return replacement(call.args[0]) if replacement and str(call.ty.dtype) == "float32" else call


run = mapping(tvm.ir.Call, _replaced)
