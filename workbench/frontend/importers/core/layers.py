"""The heavy operators: matrix products, convolution and pooling on images, normalisation and softmax."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from tvm.relax import op

from workbench.frontend.importers.core.movement import replaced
from workbench.frontend.importers.core.reductions import widened
from workbench.frontend.importers.operands import require
from workbench.frontend.importers.sizes import is_static
from workbench.frontend.importers.tracer import Traced, assume_shape, aten, emit, follow_inputs, rule

Ints = Sequence[int]


@rule(aten.mm.default, aten.bmm.default)
def _matrix_product(a: Tensor, b: Tensor) -> Tensor:
    b = assume_shape(b, [*a.shape[:-2], a.shape[-1], b.shape[-1]])
    return emit(op.matmul, widened(a), widened(b)).to(a.dtype)


@rule(aten.addmm.default, aten.baddbmm.default)
def _scaled_sum(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    product = (torch.mm if a.ndim == 2 else torch.bmm)(widened(a), widened(b))
    product = product if alpha == 1 else product * alpha
    return (product if beta == 0 else (bias if beta == 1 else bias * beta) + product).to(a.dtype)


def _filled(image: Tensor) -> Tensor:
    for side in image.shape[2:]:
        if not isinstance(side, int) and follow_inputs([side]):
            require(side >= 1, "its input is smaller than its window")
    return image


def convolve(x: Tensor, weights: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """Convolve along one to three axes. `settings` are the stride, the padding, the dilation and the groups."""
    x = assume_shape(x, replaced(x.shape, 1, weights.shape[1] * settings[3]))
    result = _filled(
        emit((op.nn.conv1d, op.nn.conv2d, op.nn.conv3d)[x.ndim - 3], widened(x), widened(weights), *settings)
    )
    return (result if bias is None else result + bias.view(1, -1, *[1] * (x.ndim - 2))).to(x.dtype)


def pool(kind: str, x: Tensor, size: Ints, stride: Ints, padding: Ints, dilation: Ints, **options: bool) -> Any:
    """Pool the last two axes of a float tensor. `kind` is max or avg."""
    image = widened(x) if x.ndim == 4 else widened(x).reshape(-1, 1, *x.shape[-2:]).transpose(0, 1)
    result = _filled(emit(getattr(op.nn, f"{kind}_pool2d"), image, size, stride, padding, dilation, **options))
    return result.reshape(*x.shape[:-2], *result.shape[-2:]).to(x.dtype)


@rule(aten.native_batch_norm, aten._native_batch_norm_legit.default)
def _batch_norm_in_either_mode(
    x: Tensor, scale: Any, shift: Any, mean: Any, variance: Any, training: bool, *others: float
) -> Any:
    return NotImplemented if training else _batch_norm(x, scale, shift, mean, variance, *others)


@rule(aten._native_batch_norm_legit_no_training)
def _batch_norm(x: Tensor, scale: Any, shift: Any, mean: Tensor, variance: Tensor, _momentum: float, eps: float) -> Any:
    x = assume_shape(x, replaced(x.shape, 1, mean.shape[0]))
    if x.dtype == torch.float32 and follow_inputs(x.shape):
        affine = _affine(scale, shift, x.shape[1:2])
        result = emit(lambda *args: op.nn.batch_norm(*args, 1, eps, training=False)[0], x, *affine, mean, variance)
    else:
        along = [-1, *[1] * (x.ndim - 2)]
        result = (widened(x) - mean.view(along)) * (widened(variance) + eps).rsqrt().view(along)
        result = result if scale is None else result * scale.view(along)
        result = result if shift is None else result + shift.view(along)
    return result.to(x.dtype), torch.zeros(0, dtype=x.dtype), torch.zeros(0, dtype=x.dtype)


def _affine(scale: Tensor | None, shift: Tensor | None, shape: Ints) -> tuple[Tensor, Tensor]:
    return torch.ones(shape) if scale is None else scale.float(), torch.zeros(shape) if shift is None else shift.float()


@rule(aten.native_layer_norm)
def _layer_norm(x: Tensor, shape: Ints, scale: Tensor | None, shift: Tensor | None, eps: float) -> Any:
    if x.dtype != torch.float32 or not is_static(shape):
        return NotImplemented
    axes, x = list(range(x.ndim - len(shape), x.ndim)), assume_shape(x, [*x.shape[: -len(shape)], *shape])
    variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    return emit(op.nn.layer_norm, x, *_affine(scale, shift, shape), axes, eps), mean, (variance + eps).rsqrt()


@rule(aten.native_group_norm)
def _group_norm(x: Tensor, scale: Tensor | None, shift: Tensor | None, *sizes: Any) -> Any:
    """In an image, each channel's moments come first. Their sums run along whole vectors in any layout."""
    (_, channels, _, groups, eps), batch, along = sizes, x.shape[0], [1] * (x.ndim - 2)
    members = [batch, groups, channels // groups]
    if along:
        moments = torch.var_mean(widened(x), list(range(2, x.ndim)), correction=0)
        within, means = (each.view(members) for each in moments)
        between, mean = torch.var_mean(means, 2, correction=0, keepdim=True)
        variance = within.mean(2, True) + between
    else:
        variance, mean = torch.var_mean(widened(x).view(members), 2, correction=0, keepdim=True)
    spread = (variance + eps).rsqrt()
    if along:
        centre, factor = (each.expand(members).reshape(batch, channels, *along) for each in (mean, spread))
        result = (widened(x) - centre) * factor
    else:
        result = ((widened(x).view(members) - mean) * spread).view(x.shape)
    result = result if scale is None else result * scale.view(channels, *along)
    result = result if shift is None else result + shift.view(channels, *along)
    return result.to(x.dtype), *(each.view(batch, groups).to(x.dtype) for each in (mean, spread))


@rule(aten.instance_norm)
def _instance_norm(x: Tensor, scale: Any, shift: Any, mean: Any, variance: Any, from_input: bool, *others: Any) -> Any:
    """PyTorch would merge the samples with the channels, which needs a copy where the channels are last."""
    if not from_input or mean is not None or variance is not None:
        return NotImplemented
    return _group_norm(x, scale, shift, None, x.shape[1], None, x.shape[1], others[1])[0]


@rule(aten.var_mean.correction)
def _variance_and_mean(x: Tensor, axes: Ints | None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """This takes two passes, since the mean of the squares would lose a small variance beside a large mean."""
    values = widened(x) if x.ndim else widened(x).view(1)
    axes = sorted(axis % values.ndim for axis in (axes or range(values.ndim)))
    count, lost = math.prod(values.shape[axis] for axis in axes), 1 if correction is None else correction
    keepdim = keepdim and bool(x.ndim)
    if follow_inputs(values.shape) and isinstance(values, Traced):
        variance = emit(op.variance, values, axes, keepdim)
    else:
        variance = (values - values.mean(axes, True)).square().mean(axes, keepdim)
    if lost:
        variance = variance * count / torch.sym_max(count - lost, 0)
    return variance.to(x.dtype), values.mean(axes, keepdim).to(x.dtype)


@rule(aten._softmax)
def _softmax(x: Tensor, axis: int, half_to_float: bool) -> Tensor:
    result = emit(op.nn.softmax, widened(x), axis) if x.ndim else (x - x).exp()
    return result if half_to_float else result.to(x.dtype)


@rule(aten._safe_softmax)
def _safe_softmax(x: Tensor, axis: int, dtype: torch.dtype | None) -> Tensor:
    """A row that is all masked gives zeros. The CPU compiler recognises this form, and fuses it into the softmax."""
    x = x.to(dtype or x.dtype)
    result = torch.softmax(x, axis)
    return torch.where(x.amax(axis, True) == -math.inf, 0, result)
