"""Rules for convolution, pooling and resizing."""

import dataclasses
import functools
import math
from typing import Any, Literal

import numpy as np

from workbench.compiler.graph import primitives
from workbench.compiler.graph.nodes import Assemble, Conv, Node, Pool, Shape, WindowShape
from workbench.compiler.graph.primitives import apply, constant, reshape
from workbench.compiler.graph.rules.reductions import along, divided, mean_over
from workbench.compiler.graph.rules.registry import Call, ints, rule
from workbench.compiler.symbolic import is_fixed


def _window(attrs: Any, size: Shape) -> WindowShape:
    stride, dilation, padding = ints(attrs.strides), ints(attrs.dilation), ints(attrs.padding)
    if len(stride) == 1:
        stride, dilation, padding = (1, *stride), (1, *dilation), (0, padding[0], 0, padding[1])
    return WindowShape(size, stride, dilation, padding[: len(size)], padding[len(size) :])


def _as_image(shape: Shape) -> Shape:
    return shape if len(shape) > 3 else (*shape[:2], 1, shape[2])


@rule("nn.conv1d", "nn.conv2d", "nn.conv3d")
def _convolution(call: Call) -> Node | None:
    axes = "DHW"[5 - len(call.shape) :]
    if (call.attrs.data_layout, call.attrs.kernel_layout, call.attrs.out_layout) != (
        "NC" + axes,
        "OI" + axes,
        "NC" + axes,
    ):
        return None
    data, *border = _without_zeros(call.args[0])
    inputs = [reshape(source, _as_image(source.shape)) for source in (data, call.args[1])]
    window = _window(call.attrs, ints(inputs[1].shape)[2:])
    widths = np.add([window.before, window.after], [(0, *each)[-len(window.size) :] for each in border])
    window = dataclasses.replace(window, before=ints(widths[0]), after=ints(widths[1]))
    return reshape(Conv(inputs, _as_image(call.shape), call.dtype, window, int(call.attrs.groups)), call.shape)


def _without_zeros(image: Node) -> tuple[Node, Shape, Shape]:
    """Takes a border of zeros off an image, and returns its widths. As a window's padding, it needs no copy."""
    if isinstance(image, Assemble) and all(each.equals(0) for each in image.inputs[1:]):
        inner, before = image.inputs[0], image.corners[0]
        after = [whole - start - size for whole, start, size in zip(image.shape, before, inner.shape, strict=True)]
        if inner.shape[:2] == image.shape[:2] and is_fixed(*before, *after):
            return inner, before[2:], tuple(after[2:])
    none = (0,) * (len(image.shape) - 2)
    return image, none, none


def _pool(kind: Literal["max_pool", "sum_pool"], call: Call) -> Node | None:
    if call.attrs.layout != "NCHW" or not is_fixed(call.shape[1]):
        return None
    window = _window(call.attrs, ints(call.attrs.pool_size))
    is_global = window.size == call.args[0].shape[2:] and not any(window.before + window.after)
    if is_global and kind == "sum_pool" and math.prod(window.size) > primitives.STAGE:
        return primitives.total(call.args[0], (2, 3))
    return Pool(call.args, call.shape, call.dtype, window, kind)


rule("nn.max_pool2d")(functools.partial(_pool, "max_pool"))


@rule("nn.avg_pool2d")
def _average_pool(call: Call) -> Node | None:
    if (total := _pool("sum_pool", call)) is None:
        return None
    shape = _window(call.attrs, ints(call.attrs.pool_size))
    is_even = not call.attrs.ceil_mode and (call.attrs.count_include_pad or not any(shape.before + shape.after))
    if is_even and not is_fixed(*call.shape[2:]):
        return divided(total, math.prod(shape.size))
    window, counts = dataclasses.astuple(shape), []
    for length, outputs, size, stride, dilation, before, after in zip(
        call.args[0].shape[2:], call.shape[2:], *window, strict=True
    ):
        taps = np.arange(int(outputs))[:, None] * stride + np.arange(size) * dilation - before
        low, high = (-before, int(length) + after) if call.attrs.count_include_pad else (0, int(length))
        counts.append(((taps >= low) & (taps < high)).sum(axis=1))
    return divided(total, np.maximum(np.outer(*counts), 1))


@rule("nn.adaptive_avg_pool2d")
def _adaptive_average_pool(call: Call) -> Node | None:
    (x,) = call.args
    if (
        call.attrs.layout != "NCHW"
        or not is_fixed(x.shape[1])
        or any(a % b for a, b in zip(x.shape, call.shape, strict=True))
    ):
        return None
    if x.shape == call.shape:
        return x
    if call.shape[2:] == (1, 1):
        return mean_over(x, (2, 3))
    size = ints(a // b for a, b in zip(x.shape[2:], call.shape[2:], strict=True))
    return divided(Pool([x], call.shape, call.dtype, WindowShape(size, size), "sum_pool"), math.prod(size))


@rule("image.resize2d")
def _resize(call: Call) -> Node | None:
    """Resizes one axis at a time, with gathers at positions that are computed at compile time."""
    x, attrs = call.args[0], call.attrs
    mode, nearest = attrs.coordinate_transformation_mode, attrs.method == "nearest_neighbor"
    floored = nearest and mode == "asymmetric" and attrs.rounding_method in ("", "floor")
    is_linear = attrs.method == "linear" and mode in ("half_pixel", "align_corners")
    if attrs.layout != "NCHW" or not (floored or is_linear):
        return None
    for axis in (3, 2):
        old, new = int(x.shape[axis]), int(call.shape[axis])
        steps = np.arange(new)
        if floored:
            x = primitives.take(x, constant(steps * old // new, "int32"), axis)
            continue
        exact = steps * (old - 1) / max(new - 1, 1) if mode == "align_corners" else (steps + 0.5) * old / new - 0.5
        exact = np.clip(exact, 0, old - 1)
        low = np.floor(exact)
        first, second = (primitives.take(x, constant(at, "int32"), axis) for at in (low, np.minimum(low + 1, old - 1)))
        share = along(constant(exact - low, call.dtype), axis, 4)
        x = apply("add", apply("multiply", apply("subtract", second, first), share), first)
    return x
