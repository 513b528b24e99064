"""Helps the kernel families of CPUs and GPUs to lay out their operands."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.compiler.graph.nodes import DepthwiseConv, Node, Pool, Reduce, Sliding
from workbench.compiler.kernels.access import Dims, Image
from workbench.compiler.kernels.blocks import Vectors
from workbench.compiler.kernels.expressions import Apply
from workbench.compiler.kernels.kernel import Kernel
from workbench.compiler.layout.planner import Planner
from workbench.compiler.layout.steps import Anchor, Arguments
from workbench.compiler.layout.views import View, last_channels

CHANNELS_LAST = last_channels(4)


def channels_last(node: Node, planner: Planner) -> View:
    data = planner.view(node.inputs[0])
    if data.strides[1] == 1 or data.shape[1] == 1:
        return data
    if (key := (data, "channels last")) not in planner.packed:
        planner.packed[key] = None, planner.rearranged(data, last_channels(len(data.shape)), node)
    return planner.packed[key][1]


def once(weights: View, form: Hashable, planner: Planner, pack: Callable[[], View]) -> View:
    """Weights that several layers share, as the steps of a recurrent one do, are packed once for each form."""

    def key(data: Any) -> tuple[Any, ...]:
        return data.ctypes.data, data.shape, data.strides, weights.shape, weights.strides, weights.start, form

    if not weights.is_constant:
        return pack()
    if key(data := weights.storage.data) not in planner.packed:
        packed = pack()
        for each in (data, weights.storage.data):  # packing flattens it. Holding each keeps its address its own
            planner.packed[key(each)] = each, packed
    return planner.packed[key(data)][1]


def image_of(data: View, node: Sliding) -> Image:
    pixels = data.permute((0, 2, 3))
    return Image(pixels.shape, pixels.strides, data.start, node.window.before)


def pixels_of(node: Node) -> tuple[int, ...]:
    return (node.shape[0], *node.shape[2:])


def window_anchor(
    kernel: Callable[..., Kernel], node: Pool | DepthwiseConv, data: View, channels: Vectors, accumulator: str
) -> Anchor:
    kind, window = node.kind if isinstance(node, Pool) else "depthwise", node.window
    shapes = image_of(data, node), pixels_of(node), channels, window.size, window.stride, window.dilation
    return Anchor(CHANNELS_LAST, lambda operands, store: kernel(operands, kind, *shapes, store, accumulator, node.zero))


def reduction_anchor(kernel: Callable[..., Kernel], node: Reduce, planner: Planner, arguments: Arguments) -> Anchor:
    data, axes = planner.view(node.inputs[0]), node.axes
    last = max((place for place, axis in enumerate(data.order) if axis in axes), default=-1)
    outer = [axis for axis in data.order[: last + 1] if axis not in axes]
    reduced, inner = [axis for axis in data.order if axis in axes], data.order[last + 1 :]
    order = [*outer, *reduced, *inner]
    sizes = [math.prod(data.shape[axis] for axis in group) for group in (outer, reduced, inner)]
    source = planner.reduced_source(node, order, sizes, arguments)
    for centre in node.inputs[1:]:
        mean = arguments.load(planner.view(centre).broadcast(data.shape), order, node.dtype)
        distance = Apply("subtract", (source, mean), node.dtype)
        source = Apply("multiply", (distance, distance), node.dtype)
    return Anchor(order, lambda operands, store: kernel(operands, node.kind, source, *sizes, store))


class Product(NamedTuple):
    """A matrix product's data, as `Gemm` walks it, and its weights as [batch..., depth..., column]."""

    kind: str
    order: Sequence[int]  # of the result
    data: View
    batch: Dims
    rows: Dims
    depth: Dims
    weights: View
    depth_axes: int


def as_product(node: Node, left: View, right: View) -> Product:
    rank, batch = len(node.shape), node.shape[:-2]
    left, right = left.broadcast(batch + left.shape[-2:]), right.broadcast(batch + right.shape[-2:])
    # Trailing batch axes that share their weights are just more rows.
    batched = max((axis + 1 for axis in range(rank - 2) if right.strides[axis]), default=0)
    dims = left.dims(range(batched)), left.dims(range(batched, rank - 1)), left.dims([rank - 1])
    weights = right.permute([*range(batched), rank - 2, rank - 1])
    return Product("batch_matmul" if batched else "dense", range(rank), left, *dims, weights, 1)


def grouped_filters(filters: View, groups: int, order: Sequence[int]) -> View:
    """Views [filter, channel, y, x] as [group, taps..., filter], with the axes of the taps in `order`."""
    count, *taps = filters.shape
    strides = filters.strides[0] * count // groups, *filters.strides
    grouped = replace(filters, shape=(groups, count // groups, *taps), strides=strides)
    return grouped.permute([0, *(2 + axis for axis in order), 1])
