"""Convolution, pooling and normalisation."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.frontend.importers.decompositions.indexing import along
from workbench.frontend.importers.decompositions.windows import (
    add_blocks,
    largest_in_windows,
    padded,
    taps,
    transposed_convolution,
    windows,
)
from workbench.frontend.importers.onnx.rules import chosen, number, numbers, rule, torch_type
from workbench.frontend.importers.operands import require_indices
from workbench.frontend.importers.tracer import aten

Ints = Sequence[int]


class Window:
    """A sliding window over the spatial axes of `x`, with its padding spelled out."""

    def __init__(
        self, x: Tensor, size: Ints, auto_pad: str, pads: Any, strides: Any, dilations: Any, ceil_mode: int = 0
    ) -> None:
        rank, self.size = x.ndim - 2, list(size)
        self.stride, self.dilation, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
        self._spans = [(size - 1) * gap + 1 for size, gap in zip(self.size, self.dilation, strict=True)]
        self._lengths, self._ceil_mode = x.shape[2:], ceil_mode
        self.before, self.after = list(pads[:rank]), list(pads[rank:])
        if chosen("auto_pad", auto_pad, {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}):
            axes = zip(self._lengths, self.stride, self._spans, strict=True)
            self.before, self.after = halves(
                [max((-(-n // step) - 1) * step + span - n, 0) for n, step, span in axes], auto_pad
            )

    def positions(self) -> list[Tensor]:
        """For each axis, those that each output reads."""
        found = []
        for axis, (length, step) in enumerate(zip(self._lengths, self.stride, strict=True)):
            room = length + self.before[axis] + self.after[axis] - self._spans[axis]
            # With ceil_mode, the last window must still start inside the image or its leading padding.
            count = min(-(-room // step), (length + self.before[axis] - 1) // step) if self._ceil_mode else room // step
            found.append(taps(count + 1, self.size[axis], step, self.dilation[axis], self.before[axis]))
        return found

    def filled(self, x: Tensor, fill: float) -> Tensor:
        """`x`, padded for all the windows."""
        after = [int(each.max()) + 1 - length for each, length in zip(self.positions(), self._lengths, strict=True)]
        return padded(x, self.before, after, fill)

    @property
    def suits_pytorch(self) -> bool:
        is_small = all(2 * width <= size for width, size in zip(self.before, self.size, strict=True))
        return self.before == self.after and is_small


def halves(totals: Ints, auto_pad: str) -> tuple[list[int], list[int]]:
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


@rule("Conv")
def convolution(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    window = Window(x, kernel_shape or weights.shape[2:], auto_pad, pads, strides, dilations)
    if window.before != window.after:
        x, window.before = padded(x, window.before, window.after), [0] * len(window.size)
    return aten.convolution(x, weights, bias, window.stride, window.before, window.dilation, False, [0], group)


@rule("ConvTranspose")
def _transposed(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    window = Window(x, kernel_shape or weights.shape[2:], "NOTSET", pads, strides, dilations)
    before, after, extra = window.before, window.after, output_padding or [0] * (x.ndim - 2)
    if output_shape or auto_pad.startswith("SAME"):
        axes = list(zip(x.shape[2:], window.stride, window.size, window.dilation, extra, strict=True))
        wanted = output_shape[2 - x.ndim :] if output_shape else [length * step for length, step, *_ in axes]
        full = [(length - 1) * step + (size - 1) * gap + 1 + more for length, step, size, gap, more in axes]
        before = halves([max(have - want, 0) for have, want in zip(full, wanted, strict=True)], auto_pad)[0]
        after = [have - want - early for have, want, early in zip(full, wanted, before, strict=True)]
    crop = before, [late - more for late, more in zip(after, extra, strict=True)]
    return transposed_convolution(x, weights, bias, window.stride, crop, window.dilation, group)


@rule("MaxPool")
def _max_pool(
    x: Tensor,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    pads: Any = None,
    storage_order: int = 0,
    strides: Any = None,
    *,
    outputs: int,
) -> Any:
    window = Window(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    if outputs == 1 and x.dtype in (torch.uint8, torch.int8) and x.ndim <= 5:
        settings = kernel_shape, auto_pad, ceil_mode, dilations, pads, storage_order, strides
        return _max_pool(x.float(), *settings, outputs=1).to(x.dtype)
    if outputs == 1 and x.is_floating_point() and x.ndim <= 5:
        pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[x.ndim - 3]
        if window.suits_pytorch:
            return pool(x, window.size, window.stride, window.before, window.dilation, bool(ceil_mode))
        return pool(window.filled(x, -math.inf), window.size, window.stride, 0, window.dilation)
    values, positions = largest_in_windows(x, window.positions())
    area = math.prod(x.shape[2:])
    if storage_order:
        positions = torch.arange(area).view(x.shape[:1:-1]).permute(*reversed(range(x.ndim - 2))).flatten()[positions]
    return values, positions + torch.arange(math.prod(x.shape[:2])).view(*x.shape[:2], *[1] * (x.ndim - 2)) * area


def _window_means(x: Tensor, window: Window) -> Tensor:
    """With zeros outside, and every tap counted."""
    x = window.filled(x, 0)
    if max(window.dilation) == 1 and x.ndim <= 5:
        return (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[x.ndim - 3](x, window.size, window.stride)
    return windows(x, [each + early for each, early in zip(window.positions(), window.before, strict=True)]).mean(-1)


@rule("AveragePool")
def _average_pool(
    x: Tensor,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    window = Window(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    if window.suits_pytorch and max(window.dilation) == 1 and x.ndim <= 4:
        pool = (F.avg_pool1d, F.avg_pool2d)[x.ndim - 3]
        return pool(x, window.size, window.stride, window.before, bool(ceil_mode), bool(count_include_pad))
    counts = []
    for axis, each in enumerate(window.positions()):
        low, more = (-window.before[axis], window.after[axis]) if count_include_pad else (0, 0)
        counts.append(along(((each >= low) & (each < x.shape[2 + axis] + more)).sum(1), 2 + axis, x.ndim))
    return _window_means(x, window) * (math.prod(window.size) / functools.reduce(torch.mul, counts).clamp(min=1)).to(
        x.dtype
    )


@rule("LpPool")
def _norm_pool(
    x: Tensor,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    p: int = 2,
    pads: Any = None,
    strides: Any = None,
) -> Tensor:
    window = Window(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return (_window_means(x.abs() ** p, window) * math.prod(window.size)) ** (1 / p)


rule("GlobalAveragePool")(lambda x: x.mean(list(range(2, x.ndim)), True))
rule("GlobalMaxPool")(lambda x: x.amax(list(range(2, x.ndim)), True))
rule("GlobalLpPool")(lambda x, p=2: torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), True))
rule("InstanceNormalization")(lambda x, scale, shift, epsilon=1e-5: F.group_norm(x, x.shape[1], scale, shift, epsilon))


@rule("MaxUnpool")
def _max_unpool(
    x: Tensor, positions: Tensor, shape: Any = None, *, kernel_shape: Ints, pads: Any = None, strides: Any = None
) -> Any:
    window = Window(x, kernel_shape, "NOTSET", pads, strides, None)
    axes = zip(x.shape[2:], window.stride, window.size, window.before, window.after, strict=True)
    usual = [*x.shape[:2], *((length - 1) * step + size - early - late for length, step, size, early, late in axes)]
    shape = usual if shape is None else numbers(shape)
    require_indices(positions, math.prod(shape))
    return torch.zeros(math.prod(shape), dtype=x.dtype).scatter(0, positions.flatten(), x.flatten()).view(shape)


@rule("Col2Im")
def _columns_to_image(
    x: Tensor, shape: Any, block: Any, dilations: Any = None, pads: Any = None, strides: Any = None
) -> Any:
    rank = len(shape := numbers(shape))
    pads = pads or [0] * 2 * rank
    return add_blocks(
        x, shape, numbers(block), dilations or [1] * rank, (pads[:rank], pads[rank:]), strides or [1] * rank
    )


@rule("BatchNormalization")
def _batch_norm(
    x: Tensor, *given: Tensor, epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0, spatial: int = 1
) -> Any:
    chosen("spatial", spatial, {1: True})
    scale, shift, mean, variance = given
    if not training_mode:
        return aten._native_batch_norm_legit_no_training(x, *(each.to(x.dtype) for each in given), 0.0, epsilon)[0]
    new_variance, new_mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    result = _batch_norm(x, scale, shift, new_mean, new_variance, epsilon=epsilon)
    return result, torch.lerp(new_mean, mean, momentum), torch.lerp(new_variance, variance, momentum)


@rule("LayerNormalization")
def _layer_norm(
    x: Tensor, scale: Tensor, shift: Any = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    stashed = torch_type(stash_type)
    working = x.to(torch.promote_types(x.dtype, stashed))
    if all(each is None or (each.shape, each.dtype) == (x.shape[axis:], working.dtype) for each in (scale, shift)):
        result, mean, spread = aten.native_layer_norm(working, x.shape[axis:], scale, shift, epsilon)
    else:
        result, mean, spread = aten.native_layer_norm(working, x.shape[axis:], None, None, epsilon)
        result = result.to(x.dtype) * scale if shift is None else result.to(x.dtype) * scale + shift
    return result, mean.to(stashed), spread.to(stashed)


@rule("GroupNormalization")
def _group_norm(
    x: Tensor, scale: Tensor, shift: Tensor, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    """Before operator set 21, the scale and shift were by group."""
    working = torch.promote_types(x.dtype, torch_type(stash_type))
    scale, shift = (each[:, None].expand(-1, x.shape[1] // len(each)).flatten().to(working) for each in (scale, shift))
    return F.group_norm(x.to(working), num_groups, scale, shift, epsilon).to(x.dtype)


@rule("LRN")
def _response_norm(x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    squares = padded(x.square().movedim(1, -1), [(size - 1) // 2], [size // 2]).movedim(-1, 1)
    total = functools.reduce(torch.add, (squares.narrow(1, start, x.shape[1]) for start in range(size)))
    return x / (total * (alpha / size) + bias) ** beta


@rule("Dropout")
def _dropout(x: Tensor, ratio: Any = 0.5, training: Any = False, seed: int = 0) -> tuple[Tensor, Tensor]:
    if number(training) and number(0.5 if ratio is None else ratio):
        raise NotImplementedError("in training mode it draws random numbers, which cannot be checked")
    return x, torch.ones_like(x, dtype=torch.bool)
