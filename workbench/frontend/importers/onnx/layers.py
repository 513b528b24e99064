"""Convolution, pooling and normalisation."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.frontend.importers.decompositions import windows
from workbench.frontend.importers.decompositions.indexing import along
from workbench.frontend.importers.decompositions.windows import Ints, padded
from workbench.frontend.importers.onnx.rules import chosen, number, numbers, rule, torch_type
from workbench.frontend.importers.operands import require_indices
from workbench.frontend.importers.tracer import aten


class Window:
    """A sliding window over the spatial axes of `x`, made from the attributes that convolution and pooling share."""

    def __init__(
        self,
        x: Tensor,
        kernel_shape: Ints,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        dilations: Any = None,
        pads: Any = None,
        strides: Any = None,
    ) -> None:
        rank, self.size = x.ndim - 2, list(kernel_shape)
        self.stride, self.dilation, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
        self.spans = [(size - 1) * gap + 1 for size, gap in zip(self.size, self.dilation, strict=True)]
        self.lengths, self.ceil_mode = x.shape[2:], bool(ceil_mode)
        self.before, self.after = list(pads[:rank]), list(pads[rank:])
        if chosen("auto_pad", auto_pad, {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}):
            axes = zip(self.lengths, self.stride, self.spans, strict=True)
            totals = [max((-(-n // step) - 1) * step + span - n, 0) for n, step, span in axes]
            self.before, self.after = _halves(totals, auto_pad)

    def positions(self) -> list[Tensor]:
        """Return, for each axis, the positions that each output reads."""
        found = []
        for axis, (length, step) in enumerate(zip(self.lengths, self.stride, strict=True)):
            room = length + self.before[axis] + self.after[axis] - self.spans[axis]
            # With ceil_mode, the last window must still start inside the image or its leading padding.
            count = min(-(-room // step), (length + self.before[axis] - 1) // step) if self.ceil_mode else room // step
            found.append(windows.taps(count + 1, self.size[axis], step, self.dilation[axis], self.before[axis]))
        return found

    def filled(self, x: Tensor, fill: float) -> Tensor:
        """Pad `x` so that every window lies inside it."""
        after = [int(each.max()) + 1 - length for each, length in zip(self.positions(), self.lengths, strict=True)]
        return padded(x, self.before, after, fill)

    @property
    def suits_pytorch(self) -> bool:
        is_small = all(2 * width <= size for width, size in zip(self.before, self.size, strict=True))
        return self.before == self.after and is_small


def _halves(totals: Ints, auto_pad: str) -> tuple[list[int], list[int]]:
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


@rule("Conv")
def convolution(x: Tensor, weights: Tensor, bias: Any = None, group: int = 1, **attributes: Any) -> Tensor:
    window = Window(x, attributes.pop("kernel_shape", weights.shape[2:]), **attributes)
    if window.before != window.after:
        x, window.before = padded(x, window.before, window.after), [0] * len(window.size)
    return aten.convolution(x, weights, bias, window.stride, window.before, window.dilation, False, [0], group)


@rule("ConvTranspose")
def _transposed(x: Tensor, weights: Tensor, bias: Any = None, group: int = 1, **attributes: Any) -> Tensor:
    auto_pad, output_shape = attributes.pop("auto_pad", "NOTSET"), attributes.pop("output_shape", None)
    extra = attributes.pop("output_padding", None) or [0] * (x.ndim - 2)
    window = Window(x, attributes.pop("kernel_shape", weights.shape[2:]), **attributes)
    before, after = window.before, window.after
    if output_shape or auto_pad.startswith("SAME"):
        axes = list(zip(window.lengths, window.stride, window.spans, extra, strict=True))
        wanted = output_shape[2 - x.ndim :] if output_shape else [length * step for length, step, *_ in axes]
        full = [(length - 1) * step + span + more for length, step, span, more in axes]
        before = _halves([max(have - want, 0) for have, want in zip(full, wanted, strict=True)], auto_pad)[0]
        after = [have - want - early for have, want, early in zip(full, wanted, before, strict=True)]
    crop = before, [late - more for late, more in zip(after, extra, strict=True)]
    return windows.transposed_convolution(x, weights, bias, window.stride, crop, window.dilation, group)


@rule("MaxPool")
def _max_pool(x: Tensor, storage_order: int = 0, *, outputs: int, **attributes: Any) -> Any:
    window = Window(x, **attributes)
    if outputs == 1 and x.dtype in (torch.uint8, torch.int8) and x.ndim <= 5:
        return _max_pool(x.float(), outputs=1, **attributes).to(x.dtype)
    if outputs == 1 and x.is_floating_point() and x.ndim <= 5:
        pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[x.ndim - 3]
        if window.suits_pytorch:
            return pool(x, window.size, window.stride, window.before, window.dilation, window.ceil_mode)
        return pool(window.filled(x, -math.inf), window.size, window.stride, 0, window.dilation)
    values, positions = windows.largest_in_windows(x, window.positions())
    area = math.prod(x.shape[2:])
    if storage_order:
        positions = torch.arange(area).view(x.shape[:1:-1]).permute(*reversed(range(x.ndim - 2))).flatten()[positions]
    return values, positions + torch.arange(math.prod(x.shape[:2])).view(*x.shape[:2], *[1] * (x.ndim - 2)) * area


def _window_means(x: Tensor, window: Window) -> Tensor:
    """Average each window, counting the padding as zeros."""
    x = window.filled(x, 0)
    if max(window.dilation) == 1 and x.ndim <= 5:
        return (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[x.ndim - 3](x, window.size, window.stride)
    return windows.gather_windows(x, list(map(torch.add, window.positions(), window.before))).mean(-1)


@rule("AveragePool")
def average_pool(x: Tensor, count_include_pad: int = 0, **attributes: Any) -> Tensor:
    window = Window(x, **attributes)
    if window.suits_pytorch and max(window.dilation) == 1 and x.ndim <= 4:
        pool = (F.avg_pool1d, F.avg_pool2d)[x.ndim - 3]
        return pool(x, window.size, window.stride, window.before, window.ceil_mode, bool(count_include_pad))
    counts = []
    for axis, each in enumerate(window.positions()):
        low, more = (-window.before[axis], window.after[axis]) if count_include_pad else (0, 0)
        counts.append(along(((each >= low) & (each < x.shape[2 + axis] + more)).sum(1), 2 + axis, x.ndim))
    correction = math.prod(window.size) / functools.reduce(torch.mul, counts).clamp(min=1)
    return _window_means(x, window) * correction.to(x.dtype)


@rule("LpPool")
def _norm_pool(x: Tensor, p: int = 2, **attributes: Any) -> Tensor:
    window = Window(x, **attributes)
    return (_window_means(x.abs() ** p, window) * math.prod(window.size)) ** (1 / p)


rule("GlobalAveragePool")(lambda x: x.mean(list(range(2, x.ndim)), True))
rule("GlobalMaxPool")(lambda x: x.amax(list(range(2, x.ndim)), True))
rule("GlobalLpPool")(lambda x, p=2: torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), True))
rule("InstanceNormalization")(lambda x, scale, shift, epsilon=1e-5: F.group_norm(x, x.shape[1], scale, shift, epsilon))


@rule("MaxUnpool")
def _max_unpool(x: Tensor, positions: Tensor, shape: Any = None, **attributes: Any) -> Tensor:
    window = Window(x, **attributes)
    axes = zip(x.shape[2:], window.stride, window.size, window.before, window.after, strict=True)
    usual = [*x.shape[:2], *((length - 1) * step + size - early - late for length, step, size, early, late in axes)]
    shape = usual if shape is None else numbers(shape)
    require_indices(positions, math.prod(shape))
    return torch.zeros(math.prod(shape), dtype=x.dtype).scatter(0, positions.flatten(), x.flatten()).view(shape)


@rule("Col2Im")
def _columns_to_image(x: Tensor, shape: Any, block: Any, **attributes: Any) -> Tensor:
    window = Window(torch.empty(0, 0, *numbers(shape)), numbers(block), **attributes)
    settings = window.size, window.dilation, window.before, window.stride, window.after
    return windows.add_blocks(x, window.lengths, *settings)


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
    """Before operator set 21, the scale and shift had one value for each group."""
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
