"""Functions of single values. TVM's own formulas for them lose precision near zero or the ends of their range."""

import math
from typing import Any

import torch
from torch import Tensor

from workbench.frontend.importers.core.pointwise import PROMOTION, promoting
from workbench.frontend.importers.tracer import aten, rule

to_float = promoting(PROMOTION.INT_TO_FLOAT)

# The divisions by six are multiplications, which are cheaper and as exact at both ends.
rule(aten.hardsigmoid)(to_float(lambda x: (x + 3).clamp(min=0).clamp(max=6) * (1 / 6)))
rule(aten.hardswish)(to_float(lambda x: x * (x + 3).clamp(min=0).clamp(max=6) * (1 / 6)))
rule(aten.reciprocal)(to_float(lambda x: torch.div(1, x)))
rule(aten.tan)(to_float(lambda x: x.sin() / x.cos()))
rule(aten.atan)(to_float(lambda x: torch.atan2(x, torch.ones((), dtype=x.dtype))))
rule(aten.asin)(to_float(lambda x: torch.atan2(x, ((1 - x) * (1 + x)).sqrt())))
rule(aten.acos)(to_float(lambda x: torch.atan2(((1 - x) * (1 + x)).sqrt(), x)))
rule(aten.atanh)(to_float(lambda x: (x.log1p() - (-x).log1p()) * 0.5))
rule(aten.log2)(to_float(lambda x: _exact_at_powers(x, 2)))
rule(aten.log10)(to_float(lambda x: _exact_at_powers(x, 10)))
rule(aten.exp2)(to_float(lambda x: torch.pow(2.0, x)))
rule(aten.isinf)(lambda x: x.abs() == math.inf if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool))
rule(aten.sign, aten.sgn)(lambda x: x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
rule(aten.logical_not)(lambda x: ~x.bool())
rule(aten.logical_and)(lambda a, b: a.bool() & b.bool())
rule(aten.logical_or)(lambda a, b: a.bool() | b.bool())
rule(aten.logical_xor)(lambda a, b: a.bool() ^ b.bool())
rule(aten.copysign)(to_float(lambda size, sign: torch.where(sign.signbit(), -size.abs(), size.abs())))
rule(aten.angle)(to_float(lambda x: torch.where(x.isnan(), x, (x < 0) * math.pi)))
rule(aten.fmax)(lambda a, b: torch.where(b.isnan() | (a >= b), a, b))
rule(aten.fmin)(lambda a, b: torch.where(b.isnan() | (a <= b), a, b))
rule(aten.var.correction)(lambda x, axes, **options: aten.var_mean.correction(x, axes, **options)[0])
rule(aten.copy)(lambda target, source, _: source.to(target.dtype).expand(target.shape))


def _exact_at_powers(x: Tensor, base: int) -> Tensor:
    """A logarithm is often floored, so it must be exact at the whole powers of its base."""
    rough = x.log() / math.log(base)
    return torch.where(torch.pow(float(base), rough.round()) == x, rough.round(), rough)


@rule(aten.signbit)
def _sign_bit(x: Tensor) -> Tensor:
    whole = {torch.float16: torch.int16, torch.float32: torch.int32, torch.float64: torch.int64}
    return (x.view(whole[x.dtype]) if x.dtype in whole else x) < 0


@rule(aten.log1p)
@to_float
def _log1p(x: Tensor) -> Tensor:
    """The quotient undoes the rounding of 1 + x."""
    rounded = x + 1
    return torch.where((rounded == 1) | (x == math.inf), x, rounded.log() * (x / (rounded - 1)))


@rule(aten.expm1)
@to_float
def _expm1(x: Tensor) -> Tensor:
    series = torch.ones((), dtype=x.dtype)
    for term in range(7 if x.dtype == torch.float32 else 13, 1, -1):
        series = series * x * (1 / term) + 1
    return torch.where(x.abs() < 0.25, series * x, x.exp() - 1)


@rule(aten.cosh)
@to_float
def _cosh(x: Tensor) -> Tensor:
    root = (x.abs() * 0.5).exp()  # exp(x) itself overflows before the result does
    return root * 0.5 * root + torch.div(0.5, root * root)


@rule(aten.sinh)
@to_float
def _sinh(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 10, (x.expm1() - (-x).expm1()) * 0.5, x.cosh() * x.tanh())


@rule(aten.asinh)
@to_float
def _asinh(x: Tensor) -> Tensor:
    size = x.abs()
    usual = (size + size * size / (1 + (size * size + 1).sqrt())).log1p()
    return torch.where(size > 1e8, size.log() + math.log(2), usual) * x.sign()


@rule(aten.acosh)
@to_float
def _acosh(x: Tensor) -> Tensor:
    return torch.where(x > 1e8, x.log() + math.log(2), (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p())


@rule(aten.hypot)
@to_float
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    large, small = torch.maximum(a.abs(), b.abs()), torch.minimum(a.abs(), b.abs())
    usual = torch.where(large == 0, large, large * (1 + (small / large).square()).sqrt())
    return torch.where(a.isinf() | b.isinf(), math.inf, usual)


@rule(aten.round.decimals)
def _round(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


@rule(aten.native_dropout)
def _dropout(x: Tensor, chance: float, training: bool | None) -> Any:
    return (x, torch.ones_like(x, dtype=torch.bool)) if training is False or not chance else NotImplemented


@rule(aten.rrelu_with_noise_functional)
def _random_relu(x: Tensor, noise: Tensor, lower: float, upper: float, training: bool, _generator: Any) -> Any:
    return NotImplemented if training else (aten.leaky_relu(x, (lower + upper) / 2), noise)


@rule(aten._cdist_forward)
def _distances(a: Tensor, b: Tensor, power: float, _method: int | None) -> Tensor:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), power, -1)


@rule(aten._pdist_forward)
def _pairwise_distances(x: Tensor, power: float) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return torch.linalg.vector_norm(x[first] - x[second], power, -1)


@rule(aten._trilinear)
def _trilinear(*arguments: Any) -> Tensor:
    factors, summed = list(arguments[:3]), arguments[6]
    for number, axes in enumerate(arguments[3:6]):
        for axis in sorted(axes):
            factors[number] = factors[number].unsqueeze(axis)
    letters = "abcdefghijklmnop"[: factors[0].ndim]
    kept = "".join(letter for axis, letter in enumerate(letters) if axis not in summed)
    return torch.einsum(f"{letters},{letters},{letters}->{kept}", *factors)


@rule(aten.addbmm)
def _add_batch_of_products(bias: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)
