"""Convolution and pooling of any rank, in terms of those on images, which have the fast kernels."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.frontend.importers.core.layers import Ints, convolve, pool
from workbench.frontend.importers.core.movement import take
from workbench.frontend.importers.decompositions.indexing import along
from workbench.frontend.importers.sizes import is_static, known
from workbench.frontend.importers.tracer import aten, rule

FEWEST_CHANNELS = 8  # that are worth a vector. With fewer, all the planes of a volume are pooled as channels


def _per_axis(values: int | Ints, rank: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * rank if len(values) == 1 else values


def padded(x: Tensor, before: Ints, after: Ints, fill: float = 0) -> Tensor:
    """Pad the last axes. A negative width crops."""
    widths = [width for pair in reversed(list(zip(before, after, strict=True))) for width in pair]
    return x if all(known(width == 0) for width in widths) else F.pad(x, widths, value=fill)


def taps(outputs: int, size: int, stride: int, dilation: int, before: int = 0) -> Tensor:
    """Return the positions that each output of a sliding window reads."""
    return torch.arange(outputs)[:, None] * stride + torch.arange(size) * dilation - before


def gather_windows(x: Tensor, positions: Sequence[Tensor]) -> Tensor:
    """Turn [..., spatial axes] into [..., outputs of each axis, all taps]. Positions outside are clamped."""
    first = x.ndim - len(positions)
    for number in reversed(range(len(positions))):
        x = take(x, first + number, positions[number])
    return x.permute(*range(first), *range(first, x.ndim, 2), *range(first + 1, x.ndim, 2)).flatten(-len(positions))


@rule(aten.convolution)
def _convolution(x: Tensor, weights: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    rank, (transposed, extra, groups) = x.ndim - 2, settings[3:]
    stride, padding, dilation = (_per_axis(values, rank) for values in settings[:3])
    if transposed:
        after = [early - more for early, more in zip(padding, _per_axis(extra, rank), strict=True)]
        return transposed_convolution(x, weights, bias, stride, (padding, after), dilation, groups)
    if rank <= 3:
        return convolve(x, weights, bias, stride, padding, dilation, groups)
    # The taps along the first spatial axis become channels, and its outputs become images of the batch.
    size, x = weights.shape[2], padded(x, [padding[0], *[0] * (rank - 1)], [padding[0], *[0] * (rank - 1)])
    depth = (x.shape[2] - (size - 1) * dilation[0] - 1) // stride[0] + 1
    images = take(x, 2, taps(depth, size, stride[0], dilation[0])).transpose(1, 2).flatten(2, 3).flatten(0, 1)
    result = aten.convolution(
        images, weights.flatten(1, 2), bias, stride[1:], padding[1:], dilation[1:], False, [0], groups
    )
    return result.unflatten(0, (x.shape[0], depth)).transpose(1, 2)


def _phases(size: int, stride: int, dilation: int) -> list[tuple[list[int], Tensor]]:
    """Group the phases of a transposed convolution's stride, along one axis, into runs that read the same inputs.

    Each run comes with how far back those inputs lie, and with its taps for them as [phase, input].
    """
    own = [[tap for tap in reversed(range(size)) if tap * dilation % stride == phase] for phase in range(stride)]
    runs = itertools.groupby(own, lambda some: [tap * dilation // stride for tap in some])
    return [(lags, torch.tensor(list(run), dtype=torch.int64)) for lags, run in runs]


def transposed_convolution(
    x: Tensor, weights: Tensor, bias: Tensor | None, stride: Ints, crop: tuple[Ints, Ints], dilation: Ints, groups: int
) -> Tensor:
    """Ordinary convolutions give each phase of the stride as a channel, so that no zero is multiplied.

    Phases that read different inputs have a convolution each: a weight of zero would let a NaN through.
    """
    rank, filters = x.ndim - 2, weights.shape[1] * groups
    spans = [(size - 1) * gap + 1 for size, gap in zip(weights.shape[2:], dilation, strict=True)]
    full = [(size - 1) * step + span for size, step, span in zip(x.shape[2:], stride, spans, strict=True)]
    ends = [size - late for size, late in zip(full, crop[1], strict=True)]
    # Only the strides that the crop leaves are computed.
    starts = [early // step for early, step in zip(crop[0], stride, strict=True)]
    counts = [-(-end // step) - start for end, step, start in zip(ends, stride, starts, strict=True)]
    gaps = [gap // math.gcd(gap, step) for gap, step in zip(dilation, stride, strict=True)]

    def convolved(runs: Sequence[tuple[list[int], Tensor]]) -> Tensor:
        """Return [sample, filter, phases..., positions...]. `runs` holds the run chosen for each earlier axis."""
        if (axis := len(runs)) < rank:
            parts = [convolved([*runs, run]) for run in _phases(weights.shape[2 + axis], stride[axis], dilation[axis])]
            return torch.cat(parts, 2 + axis) if len(parts) > 1 else parts[0]
        phases, part = [len(own) for _, own in runs], weights
        if not all(lags for lags, _ in runs):
            fill = torch.zeros((), dtype=x.dtype) if bias is None else along(bias, 1, 2 + 2 * rank)
            return fill.expand(x.shape[0], filters, *phases, *counts)
        for axis in reversed(range(rank)):
            part = take(part, 2 + axis, runs[axis][1])
        part = part.unflatten(0, (groups, -1))  # group, channel, filter, then each axis's phase and tap
        part = part.permute(0, *range(3, part.ndim, 2), 2, 1, *range(4, part.ndim, 2)).flatten(0, rank + 1)
        before = [lags[0] - start for (lags, _), start in zip(runs, starts, strict=True)]
        after = [starts[n] + counts[n] - x.shape[2 + n] - lags[-1] for n, (lags, _) in enumerate(runs)]
        image = x
        for bound in (torch.sym_min, torch.sym_max):  # apart from the crop, the zeros can be the convolution's padding
            image = padded(image, [bound(width, 0) for width in before], [bound(width, 0) for width in after])
        result = aten.convolution(image, part, None, [1], [0], gaps, False, [0], groups)
        # A phase's filters lie side by side, so that the result can be written in its place with the channels last.
        result = result.unflatten(1, (groups, *phases, -1)).movedim(2 + rank, 2).flatten(1, 2)
        return result if bias is None else result + along(bias, 1, result.ndim)

    result = convolved([]).permute(0, 1, *(axis for n in range(rank) for axis in (2 + rank + n, 2 + n)))
    result = result.reshape(x.shape[0], filters, *(count * step for count, step in zip(counts, stride, strict=True)))
    for axis, (early, end, start, step) in enumerate(zip(crop[0], ends, starts, stride, strict=True)):
        result = result.narrow(2 + axis, early - start * step, end - early)
    return result


def _pooled(kind: str, x: Tensor, settings: Sequence[Ints], **options: Any) -> Tensor:
    """Pool the last two axes, and then the depth if there is one. Both maxima and means are separable."""
    planes = [values[-2:] for values in settings]
    if len(settings[0]) == 2:
        return pool(kind, x, *planes, **options)
    if x.ndim == 5 and known(x.shape[1] >= FEWEST_CHANNELS):
        images = pool(kind, x.transpose(1, 2).flatten(0, 1), *planes, **options)
        x = images.unflatten(0, (x.shape[0], x.shape[2])).transpose(1, 2)
    else:
        x = pool(kind, x, *planes, **options)
    depthwise = ([values[0], neutral] for values, neutral in zip(settings, (1, 1, 0, 1), strict=True))
    return pool(kind, x.flatten(-2), *depthwise, **options).unflatten(-1, x.shape[-2:])


def _settings(rank: int, size: Ints, stride: Ints, padding: Ints, dilation: Ints) -> list[list[int]]:
    return [_per_axis(values, rank) for values in (size, stride or size, padding, dilation)]


def largest_in_windows(x: Tensor, positions: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return each window's maximum, and its position in its channel. A tap outside the image repeats one inside."""
    sizes, inside = x.shape[-len(positions) :], []
    for each, size in zip(positions, sizes, strict=True):
        valid = (each >= 0) & (each < size)
        inside.append(torch.where(valid, each, each.gather(1, valid.int().argmax(1, True))))
    values, tap = gather_windows(x, inside).max(-1)
    flat, step = torch.zeros((), dtype=torch.int64), 1
    for back, (each, size) in enumerate(zip(reversed(inside), reversed(sizes), strict=True), start=1):
        output = along(torch.arange(each.shape[0]), -back, tap.ndim)
        flat, tap, step = flat + each[output, tap % each.shape[1]] * step, tap // each.shape[1], step * size
    return values, flat


@rule(aten.max_pool2d_with_indices, rank=2)
@rule(aten.max_pool3d_with_indices, rank=3)
def _max_pool(x: Tensor, *arguments: Any, rank: int) -> tuple[Tensor, Tensor]:
    (size, stride, padding, dilation) = settings = _settings(rank, *arguments[:4])
    values = _pooled("max", x if x.is_floating_point() else x.double(), settings, ceil_mode=arguments[4]).to(x.dtype)
    positions = list(map(taps, values.shape[-rank:], size, stride, dilation, padding))
    return values, largest_in_windows(x, positions)[1]


@rule(aten.avg_pool2d, rank=2)
@rule(aten.avg_pool3d, rank=3)
def _average_pool(x: Tensor, size: Ints, stride: Ints, padding: Ints, *options: Any, rank: int) -> Tensor:
    ceil_mode, with_padding, divisor = options
    settings = _settings(rank, size, stride, padding, [1])
    result = _pooled("avg", x, settings, ceil_mode=ceil_mode, count_include_pad=with_padding and not divisor)
    if divisor is None:
        return result
    ones = torch.ones(1, *x.shape[-rank:], dtype=x.dtype)
    return result * getattr(F, f"avg_pool{rank}d")(ones, *settings[:3], *options)[0]


def _adaptive_taps(size: int, outputs: int) -> Tensor:
    """Return the positions in each window of adaptive pooling. The shorter windows are filled up with -1."""
    starts, ends = torch.arange(outputs) * size // outputs, -(-torch.arange(1, outputs + 1) * size // outputs)
    longest = int((ends - starts).max()) if is_static([size, outputs]) else (size + outputs - 1) // outputs + 1
    positions = starts[:, None] + torch.arange(longest)
    return torch.where(positions < ends[:, None], positions, -1)


@rule(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def _adaptive_average_pool(x: Tensor, shape: Ints) -> Tensor:
    sizes = x.shape[-len(shape) :]
    if any(known(size == 0) for size in shape):
        return x.new_zeros(*x.shape[: -len(shape)], *shape)
    if is_static([*sizes, *shape]) and not any(size % outputs for size, outputs in zip(sizes, shape, strict=True)):
        window = [size // outputs for size, outputs in zip(sizes, shape, strict=True)]
        return x if max(window) == 1 else _pooled("avg", x, _settings(len(shape), window, window, [0], [1]))
    for axis, (size, outputs) in enumerate(zip(sizes, shape, strict=True), x.ndim - len(shape)):
        positions = _adaptive_taps(size, outputs)
        inside = positions >= 0
        terms = torch.where(inside.view(*inside.shape, *[1] * (x.ndim - axis - 1)), take(x, axis, positions), 0)
        x = terms.sum(axis + 1) / along(inside.sum(1), axis, x.ndim)
    return x


@rule(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def _adaptive_max_pool(x: Tensor, shape: Ints) -> tuple[Tensor, Tensor]:
    if any(known(size == 0) for size in shape):
        nothing = x.new_zeros(*x.shape[: -len(shape)], *shape)
        return nothing, nothing.long()
    return largest_in_windows(x, list(map(_adaptive_taps, x.shape[-len(shape) :], shape)))


@rule(aten.max_unpool2d, aten.max_unpool3d)
def _max_unpool(x: Tensor, positions: Tensor, shape: Ints, *_implied_by_the_shape: Any) -> Tensor:
    leading = x.shape[: -len(shape)]
    empty = torch.zeros(*leading, math.prod(shape), dtype=x.dtype)
    return empty.scatter(-1, positions.flatten(-len(shape)), x.flatten(-len(shape))).view(*leading, *shape)


def _block_taps(shape: Ints, size: Ints, stride: Ints, dilation: Ints) -> list[Tensor]:
    axes = zip(shape, size, stride, dilation, strict=True)
    counts = [(length - (width - 1) * gap - 1) // step + 1 for length, width, step, gap in axes]
    return list(map(taps, counts, size, stride, dilation))


@rule(aten.im2col)
def _image_to_columns(x: Tensor, size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    x = padded(x, padding, padding)
    return gather_windows(x, _block_taps(x.shape[-2:], size, stride, dilation)).flatten(-3, -2).mT.flatten(-3, -2)


@rule(aten.col2im)
def add_blocks(x: Tensor, shape: Ints, size: Ints, dilation: Ints, before: Ints, stride: Ints, after: Ints = ()) -> Any:
    """Turn [..., channel and tap, block] into [..., channel, image], adding where blocks overlap."""
    after = after or before  # PyTorch pads both ends alike
    full = list(map(sum, zip(shape, before, after, strict=True)))
    numbers = torch.arange(math.prod(full)).view(full)
    positions = gather_windows(numbers, _block_taps(full, size, stride, dilation)).movedim(-1, 0).flatten()
    updates = x.unflatten(-2, (-1, math.prod(size))).flatten(-2).movedim(-1, 0)
    empty = torch.zeros(numbers.numel(), *updates.shape[1:], dtype=x.dtype)
    image = torch.index_put(empty, [positions], updates, accumulate=True).movedim(0, -1).unflatten(-1, full)
    return padded(image, [-width for width in before], [-width for width in after])
