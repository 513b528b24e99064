"""Element-wise operators, reductions, matrix products and Fourier transforms."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.frontend.importers.decompositions.windows import padded
from workbench.frontend.importers.onnx.rules import chosen, number, numbers, rule, sizes, torch_type
from workbench.frontend.importers.operands import require_divisor
from workbench.frontend.importers.sizes import is_static
from workbench.frontend.importers.tracer import Traced

MAX_FOURIER_LENGTH = 8192  # the basis grows with its square
# PyTorch's functions of the same names, in lower case, do the same.
TRIGONOMETRIC = ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan", "Tanh")
EXPONENTIAL = ("Exp", "Expm1", "Log", "Log1p", "Sigmoid", "Sqrt")
for _name in (*TRIGONOMETRIC, *EXPONENTIAL, "Abs", "Ceil", "Floor", "IsNaN", "Neg", "Reciprocal", "Relu", "Round"):
    rule(_name)(lambda x, name=_name: getattr(torch, name.lower())(x))
for _name, _function in {
    **{name: getattr(torch, name.lower()) for name in ("Add", "Sub", "Mul", "MatMul", "Less", "Greater")},
    **{name: getattr(torch, f"logical_{name.lower()}") for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": getattr(torch, f"bitwise_{name.lower()}") for name in ("And", "Or", "Xor")},
    "Equal": torch.eq,
    "LessOrEqual": torch.le,
    "GreaterOrEqual": torch.ge,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Sum": torch.add,
}.items():
    rule(_name)(lambda *inputs, function=_function: reduce(function, inputs))
rule("Not", "BitwiseNot")(lambda x: ~x)
rule("Erf")(lambda x: x.erf().to(x.dtype))
rule("Sign")(lambda x: torch.where(x.isnan(), x, x.sign()))
rule("Mean")(lambda *inputs: reduce(torch.add, inputs) / len(inputs))
rule("Where")(lambda condition, a, b: torch.where(condition, a, b))
rule("BitShift")(lambda x, count, direction: x << count if direction == "LEFT" else x >> count)
rule("BitCast")(lambda x, to: x.view(torch_type(to)))
rule("Einsum")(lambda *inputs, equation: torch.einsum(equation, *inputs))
rule("LeakyRelu")(lambda x, alpha=0.01: F.leaky_relu(x, alpha))
rule("Gelu")(lambda x, approximate="none": F.gelu(x, approximate=approximate))
rule("Softplus")(lambda x: F.softplus(x))
rule("HardSwish")(lambda x: F.hardswish(x))
rule("HardSigmoid")(lambda x, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1))
# `saturate` and `round_mode` apply only to 8-bit floats, which are refused.
rule("Cast")(lambda x, to, saturate=1, round_mode="up": x.to(torch_type(to)))
rule("CastLike")(lambda x, like, saturate=1, round_mode="up": x.to(like.dtype))


@rule("Div")
def _divide(a: Tensor, b: Tensor) -> Tensor:
    require_divisor(a, b)
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


@rule("Mod")
def _remainder(a: Tensor, b: Tensor, fmod: int = 0) -> Tensor:
    require_divisor(a, b)
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@rule("Pow")
def _power(x: Tensor, exponent: Tensor) -> Tensor:
    working = torch.promote_types(x.dtype, exponent.dtype) if exponent.dtype.is_signed else x.dtype
    working = torch.float64 if exponent.is_floating_point() and not x.is_floating_point() else working
    return torch.pow(x.to(working), exponent.to(working)).to(x.dtype)


@rule("IsInf")
def _is_infinite(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))


@rule("Clip")
def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    low, high = (each if each is None or isinstance(each, Traced) else number(each) for each in (min, max))
    if isinstance(low, Traced) or isinstance(high, Traced):
        x = x if low is None else x.clamp(min=low)
        return x if high is None else x.clamp(max=high)
    return x if low is None and high is None else x.clamp(low, high)


@rule("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Any = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Any:
    product = (a.mT if transA else a) @ (b.mT if transB else b)
    product = product if alpha == 1 else product * alpha
    return (product if c is None or beta == 0 else (c if beta == 1 else c * beta) + product).to(a.dtype)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """The largest term, 1, is left to `log1p`. Otherwise a probability near one would get a logarithm of zero."""
    shifted = x - x.amax(axis, True)
    others = torch.where(shifted == 0, 0, shifted.exp()).sum(axis, True)
    return shifted - (others + ((shifted == 0).to(x.dtype).sum(axis, True) - 1)).log1p()


@rule("Softmax", function=torch.softmax)
@rule("LogSoftmax", function=_log_softmax)
@rule("Hardmax", function=lambda x, axis: torch.zeros_like(x).scatter(axis, x.argmax(axis, True), 1))
def _along_axis(x: Tensor, axis: int | None = None, *, function: Callable[..., Tensor], opset: int) -> Tensor:
    """Before operator set 13, all the axes from `axis` on counted as one."""
    if opset >= 13 or axis in (-1, x.ndim - 1):
        return function(x, -1 if axis is None else axis)
    return function(x.flatten(1 if axis is None else axis), -1).view(x.shape)


def _extreme(function: Callable[..., Tensor], x: Tensor, axes: list[int], keep: bool) -> Tensor:
    """Unlike PyTorch, ONNX defines the maximum of no values as the lowest of the type, and likewise the minimum."""
    if not is_static(x.shape) or x.numel():
        return function(x, axes, keep)
    if x.is_floating_point() or x.dtype == torch.bool:
        lowest, highest = (False, True) if x.dtype == torch.bool else (-math.inf, math.inf)
    else:
        lowest, highest = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
    return torch.full(x.sum(axes, keep).shape, lowest if function is torch.amax else highest, dtype=x.dtype)


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in sorted((axis % x.ndim for axis in axes), reverse=True):
        x = x.prod(axis, keep)
    return x


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


@rule("ReduceSum", function=lambda x, axes, keep: x.sum(axes, keep))
@rule("ReduceMean", function=lambda x, axes, keep: _real(x).mean(axes, keep))
@rule("ReduceMax", function=partial(_extreme, torch.amax))
@rule("ReduceMin", function=partial(_extreme, torch.amin))
@rule("ReduceProd", function=_product)
@rule("ReduceL1", function=lambda x, axes, keep: x.abs().sum(axes, keep))
@rule("ReduceL2", function=lambda x, axes, keep: _real(x).square().sum(axes, keep).sqrt())
@rule("ReduceSumSquare", function=lambda x, axes, keep: (x * x).sum(axes, keep))
@rule("ReduceLogSum", function=lambda x, axes, keep: _real(x).sum(axes, keep).log())
@rule("ReduceLogSumExp", function=lambda x, axes, keep: _real(x).logsumexp(axes, keep))
def _reduction(x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0, *, function: Any) -> Any:
    named = [] if axes is None else numbers(axes)
    if not named and (noop_with_empty_axes or not x.ndim):  # the rest, such as squaring, still applies
        return function(x.unsqueeze(0), [0], False).to(x.dtype)
    return function(x, named or list(range(x.ndim)), bool(keepdims)).to(x.dtype)


@rule("ArgMax", function=torch.argmax)
@rule("ArgMin", function=torch.argmin)
def _position(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0, *, function: Any) -> Tensor:
    if select_last_index:
        return (x.shape[axis] - 1) - function(x.flip(axis), axis, bool(keepdims))
    return function(x, axis, bool(keepdims))


@rule("CumSum", function=torch.cumsum, neutral=0)
@rule("CumProd", function=torch.cumprod, neutral=1)
def _running(x: Tensor, axis: Any, exclusive: int = 0, reverse: int = 0, *, function: Any, neutral: int) -> Tensor:
    axis = number(axis)
    x = x.flip(axis) if reverse else x
    if exclusive:
        x = torch.cat([torch.full_like(x.narrow(axis, 0, 1), neutral), x.narrow(axis, 0, x.shape[axis] - 1)], axis)
    x = function(x, axis).to(x.dtype)
    return x.flip(axis) if reverse else x


@rule("TopK")
def _top(x: Tensor, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, ...]:
    """The result is always sorted, and the first of equal values comes first."""
    ordered, (count,) = x.sort(dim=axis, descending=bool(largest), stable=True), sizes(k)
    return tuple(torch.ops.aten.slice(each, axis, 0, count) for each in ordered)


@rule("LpNormalization")
def _normalise(x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    norm = x.abs().sum(axis, True) if chosen("p", p, {1: True, 2: False}) else x.square().sum(axis, True).sqrt()
    return torch.where(norm == 0, 0, x / norm)


def _fourier(x: Tensor, length: int, inverse: int, onesided: int) -> Tensor:
    """Multiply the second-to-last axis by the basis. The last holds a real part, and perhaps an imaginary one."""
    if length > MAX_FOURIER_LENGTH:
        raise NotImplementedError(f"its length of {length:,} is past the limit of {MAX_FOURIER_LENGTH:,}")
    half = length // 2 + 1
    inputs, outputs = (half if onesided and inverse else length), (half if onesided and not inverse else length)
    steps = torch.arange(inputs)[:, None]
    angles = (steps * torch.arange(outputs) % length).double() * (2 * math.pi / length) * (1 if inverse else -1)
    # In a one-sided spectrum, most frequencies also stand for their mirror images.
    mirrored = (steps > 0) & (2 * steps < length) & bool(onesided and inverse)
    divisor = length if inverse else 1
    cosine, sine = ((each * (1 + mirrored) / divisor).to(x.dtype) for each in (angles.cos(), angles.sin()))
    real, *imaginary = (padded(part, [0], [inputs - x.shape[-2]]) for part in x.unbind(-1))
    parts = [real @ cosine, real @ sine]
    if imaginary:
        parts = [parts[0] - imaginary[0] @ sine, parts[1] + imaginary[0] @ cosine]
    return torch.stack(parts[:1] if onesided and inverse else parts, -1)


@rule("DFT")
def _dft(x: Tensor, length: Any = None, axis: Any = None, inverse: int = 0, onesided: int = 0, *, opset: int) -> Any:
    axis = (1 if opset < 20 else -2) if axis is None else number(axis)
    usual = 2 * (x.shape[axis] - 1) if onesided and inverse else x.shape[axis]
    length = usual if length is None else number(length)
    return _fourier(x.movedim(axis, -2), length, inverse, onesided).movedim(-2, axis)


@rule("STFT")
def _short_time(signal: Tensor, step: Tensor, window: Any = None, length: Any = None, onesided: int = 1) -> Tensor:
    size = len(window) if length is None else number(length)
    frames = (signal if signal.ndim == 3 else signal[..., None]).unfold(1, size, number(step)).mT
    return _fourier(frames if window is None else frames * window[:, None], size, 0, onesided)
