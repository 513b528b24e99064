"""Functions of single values. TVM's own formulas for them lose precision near zero or the ends of their range."""

import math
from typing import Any

import torch
from torch import Tensor

from workbench.frontend.importers.core.pointwise import in_floats
from workbench.frontend.importers.tracer import aten, rule

# The divisions by six are multiplications, which are cheaper and as exact at both ends.
in_floats(aten.hardsigmoid)(lambda x: (x + 3).clamp(min=0).clamp(max=6) * (1 / 6))
in_floats(aten.hardswish)(lambda x: x * (x + 3).clamp(min=0).clamp(max=6) * (1 / 6))
in_floats(aten.reciprocal)(lambda x: torch.div(1, x))
in_floats(aten.tan)(lambda x: x.sin() / x.cos())
in_floats(aten.atan)(lambda x: torch.atan2(x, torch.ones((), dtype=x.dtype)))
in_floats(aten.asin)(lambda x: torch.atan2(x, ((1 - x) * (1 + x)).sqrt()))
in_floats(aten.acos)(lambda x: torch.atan2(((1 - x) * (1 + x)).sqrt(), x))
in_floats(aten.atanh)(lambda x: (x.log1p() - (-x).log1p()) * 0.5)
in_floats(aten.sinh)(lambda x: torch.where(x.abs() < 10, (x.expm1() - (-x).expm1()) * 0.5, x.cosh() * x.tanh()))
in_floats(aten.exp2)(lambda x: torch.pow(2.0, x))
rule(aten.isinf)(lambda x: x.abs() == math.inf if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool))
rule(aten.sign, aten.sgn)(lambda x: x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
rule(aten.logical_not)(lambda x: ~x.bool())
rule(aten.logical_and)(lambda a, b: a.bool() & b.bool())
rule(aten.logical_or)(lambda a, b: a.bool() | b.bool())
rule(aten.logical_xor)(lambda a, b: a.bool() ^ b.bool())
in_floats(aten.copysign)(lambda size, sign: torch.where(sign.signbit(), -size.abs(), size.abs()))
in_floats(aten.angle)(lambda x: torch.where(x.isnan(), x, (x < 0) * math.pi))
rule(aten.fmax)(lambda a, b: torch.where(b.isnan() | (a >= b), a, b))
rule(aten.fmin)(lambda a, b: torch.where(b.isnan() | (a <= b), a, b))
rule(aten.var.correction)(lambda x, axes, **options: aten.var_mean.correction(x, axes, **options)[0])
rule(aten._cdist_forward)(lambda a, b, p, _method: torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1))
rule(aten.addbmm)(lambda c, a, b, **factors: torch.addmm(c, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors))
rule(aten.copy)(lambda target, source, _: source.to(target.dtype).expand(target.shape))


@in_floats(aten.log2, base=2)
@in_floats(aten.log10, base=10)
def _logarithm(x: Tensor, base: int) -> Tensor:
    """A logarithm is often floored, so it must be exact at the whole powers of its base."""
    rough = x.log() / math.log(base)
    return torch.where(torch.pow(float(base), rough.round()) == x, rough.round(), rough)


@rule(aten.signbit)
def _sign_bit(x: Tensor) -> Tensor:
    whole = {torch.float16: torch.int16, torch.float32: torch.int32, torch.float64: torch.int64}
    return (x.view(whole[x.dtype]) if x.dtype in whole else x) < 0


@in_floats(aten.log1p)
def _log1p(x: Tensor) -> Tensor:
    """The quotient undoes the rounding of 1 + x."""
    rounded = x + 1
    return torch.where((rounded == 1) | (x == math.inf), x, rounded.log() * (x / (rounded - 1)))


@in_floats(aten.mish)
def _mish(x: Tensor) -> Tensor:
    """tanh(log(1 + e)) is n / (n + 2), where n = e (e + 2). Past 20 it is one, and n would soon overflow."""
    power = x.clamp(max=20).exp()
    n = power * (power + 2)
    return x * (n / (n + 2))


@in_floats(aten.expm1)
def _expm1(x: Tensor) -> Tensor:
    series = torch.ones((), dtype=x.dtype)
    for term in range(7 if x.dtype == torch.float32 else 13, 1, -1):
        series = series * x * (1 / term) + 1
    return torch.where(x.abs() < 0.25, series * x, x.exp() - 1)


@in_floats(aten.cosh)
def _cosh(x: Tensor) -> Tensor:
    root = (x.abs() * 0.5).exp()  # exp(x) itself overflows before the result does
    return root * 0.5 * root + torch.div(0.5, root * root)


@in_floats(aten.asinh)
def _asinh(x: Tensor) -> Tensor:
    size = x.abs()
    usual = (size + size * size / (1 + (size * size + 1).sqrt())).log1p()
    return torch.where(size > 1e8, size.log() + math.log(2), usual) * x.sign()


@in_floats(aten.acosh)
def _acosh(x: Tensor) -> Tensor:
    return torch.where(x > 1e8, x.log() + math.log(2), (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p())


@in_floats(aten.hypot)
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
