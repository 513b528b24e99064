"""The kernel families: each chooses the kernel and the memory order for some nodes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from workbench.compiler.backends.cpu.packing import packed_weights
from workbench.compiler.graph.nodes import (
    Conv,
    DepthwiseConv,
    IntegerConv,
    MatMul,
    Node,
    Pool,
    Reduce,
    Sliding,
    StrassenConv,
    StrassenMatMul,
    WinogradConv,
)
from workbench.compiler.kernels.access import Dims, coalesce, extent
from workbench.compiler.kernels.blocks import Vectors
from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.cpu.range_guard import StrassenGuard, WinogradGuard, winograd_guard_weights
from workbench.compiler.kernels.cpu.reduction import Reduction
from workbench.compiler.kernels.cpu.strassen import Halves, Strassen
from workbench.compiler.kernels.cpu.window import Window
from workbench.compiler.kernels.cpu.winograd import Winograd, transformed_weights
from workbench.compiler.layout.anchors import (
    CHANNELS_LAST,
    Anchor,
    Context,
    Guard,
    channels_last,
    image_of,
    pixels_of,
    reduction_of,
)
from workbench.compiler.layout.steps import Arguments
from workbench.compiler.layout.views import Storage, View
from workbench.compiler.targets.cpu import Cpu


class CpuContext(Context, Protocol):
    cpu: Cpu


N = TypeVar("N", bound=Node)
Family = Callable[[N, CpuContext, Arguments], Anchor | None]
_FAMILIES: list[tuple[Any, Family[Any]]] = []


def family(kind: type[N]) -> Callable[[Family[N]], Family[N]]:
    """Registers a function that is offered each node of this kind. Later ones are asked first.

    It returns None to pass. Otherwise it adds its kernel's first operands to `arguments`, and returns its anchor.
    """

    def register(function: Family[N]) -> Family[N]:
        _FAMILIES.insert(0, (kind, function))
        return function

    return register


def anchor_for(node: Node, context: CpuContext, arguments: Arguments) -> Anchor | None:
    offers = (function(node, context, arguments) for kind, function in _FAMILIES if isinstance(node, kind))
    return next(filter(None, offers), None)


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


def conv_as_product(node: Conv | IntegerConv, data: View, weights: View) -> Product:
    groups, stride, dilation = node.groups, node.window.stride, node.window.dilation
    filters, channels, *size = weights.shape
    batch_stride, channel_stride, y_stride, x_stride = data.strides
    taps = [(channels, channel_stride), (size[0], y_stride * dilation[0]), (size[1], x_stride * dilation[1])]
    order = sorted(range(3), key=lambda axis: -taps[axis][1])
    grouped = replace(
        weights,
        shape=(groups, filters // groups, *weights.shape[1:]),
        strides=(weights.strides[0] * filters // groups, *weights.strides),
    )
    batch = coalesce([(groups, channels * channel_stride)])
    rows = coalesce(zip(pixels_of(node), (batch_stride, y_stride * stride[0], x_stride * stride[1]), strict=True))
    depth, weights = coalesce(taps[axis] for axis in order), grouped.permute([0, *(2 + axis for axis in order), 1])
    return Product("conv", CHANNELS_LAST, data, batch, rows, depth, weights, 3)


def _in_floats(product: Product, node: Node, context: CpuContext, arguments: Arguments) -> Anchor:
    columns, dims = Vectors(product.weights.shape[-1], context.cpu.lanes), (product.batch, product.rows, product.depth)
    arguments.add(product.data)
    arguments.add(packed_weights(product.weights, columns, product.depth_axes, node, context))
    start, dtype = product.data.start, context.precision.accumulator
    return Anchor(
        product.order, lambda operands, store: Gemm(operands, product.kind, start, *dims, columns, store, dtype)
    )


@family(MatMul)
def matmul(node: MatMul, context: CpuContext, arguments: Arguments) -> Anchor:
    return _in_floats(as_product(node, *map(context.view, node.inputs)), node, context, arguments)


@family(Conv)
def conv(node: Conv, context: CpuContext, arguments: Arguments) -> Anchor:
    # A few channels, as in a first layer, are read where they lie.
    few = node.inputs[0].shape[1] < context.cpu.lanes
    data = context.view(node.inputs[0]) if few else channels_last(node, context)
    return _in_floats(conv_as_product(node, data, context.view(node.inputs[1])), node, context, arguments)


@family(StrassenMatMul)
def strassen_matmul(node: StrassenMatMul, context: CpuContext, arguments: Arguments) -> Anchor:
    data = context.view(node.inputs[0])
    data = data if data.strides[-1] == 1 else context.rearranged(data, None, node)
    return _strassen(data, np.asarray(node.inputs[1].value), range(len(node.shape)), context, arguments)


@family(StrassenConv)
def strassen_conv(node: StrassenConv, context: CpuContext, arguments: Arguments) -> Anchor:
    data = channels_last(node, context)
    for axis, stride in enumerate(node.window.stride, start=2):
        data = data.slice(axis, range(0, data.shape[axis], stride))
    weights = np.asarray(node.inputs[1].value)[:, :, 0, 0].T
    return _strassen(data.permute(CHANNELS_LAST), weights, CHANNELS_LAST, context, arguments)


def _flat(weights: np.ndarray) -> View:
    return View(Storage(weights.size, "float32", weights.reshape(-1)), (weights.size,), (1,))


def _strassen(
    data: View, weights: np.ndarray, order: Sequence[int], context: CpuContext, arguments: Arguments
) -> Anchor:
    rows = data.dims(range(len(data.shape) - 1))
    halves = Halves.of(extent(rows), weights.shape[0], weights.shape[1], context.cpu)
    if (key := (weights.ctypes.data, weights.shape, weights.strides, halves)) not in context.packed:
        context.packed[key] = weights, _flat(halves.weights(weights))
    arguments.add(data)
    arguments.add(matrices := context.packed[key][1])
    guard = Guard(matrices, lambda operands, fast: StrassenGuard(operands, context.cpu.threads > 1, fast))
    return Anchor(order, lambda operands, store: Strassen(operands, data.start, rows, halves, store), guard)


@family(WinogradConv)
def winograd(node: WinogradConv, context: CpuContext, arguments: Arguments) -> Anchor:
    data, transforms = channels_last(node, context), node.transforms
    channels, filters = (Vectors(shape[1], context.cpu.lanes) for shape in (data.shape, node.shape))
    weights = np.asarray(node.inputs[1].value)
    arguments.add(data)
    transformed = View.of_constant(transformed_weights(weights, transforms, channels))
    arguments.add(packed_weights(transformed, filters, 1, node, context))
    direct, used = winograd_guard_weights(weights, filters), weights.any(1).reshape(filters.size, -1)
    is_masked = bool((used.any(1) != used.all(1)).any())
    return Anchor(
        CHANNELS_LAST,
        lambda operands, store: Winograd(
            operands, image_of(data, node), pixels_of(node), channels, filters, transforms, store
        ),
        Guard(_flat(direct), lambda operands, fast: WinogradGuard(operands, context.cpu.threads > 1, fast, is_masked)),
    )


@family(Sliding)
def window(node: Sliding, context: CpuContext, arguments: Arguments) -> Anchor | None:
    if not isinstance(node, Pool | DepthwiseConv):
        return None
    accumulator = node.dtype  # the largest of bytes is a byte
    data = channels_last(node, context)
    channels = Vectors(node.shape[1], context.cpu.lanes * 4 // np.dtype(accumulator).itemsize)
    arguments.add(data)
    if isinstance(node, DepthwiseConv):
        arguments.add(packed_weights(context.view(node.inputs[1]).permute((1, 2, 3, 0)), channels, 3, node, context))
        accumulator = context.precision.accumulator
    kind: Literal["depthwise", "max_pool", "sum_pool"] = node.kind if isinstance(node, Pool) else "depthwise"
    size, stride, dilation = node.window.size, node.window.stride, node.window.dilation
    return Anchor(
        CHANNELS_LAST,
        lambda operands, store: Window(
            operands,
            kind,
            image_of(data, node),
            pixels_of(node),
            channels,
            size,
            stride,
            dilation,
            store,
            accumulator,
            node.zero,
        ),
    )


@family(Reduce)
def reduce(node: Reduce, context: CpuContext, arguments: Arguments) -> Anchor:
    order, source, (rows, depth, columns) = reduction_of(node, context, arguments)
    vectors = Vectors(columns, context.cpu.lanes)
    return Anchor(order, lambda operands, store: Reduction(operands, node.kind, source, rows, depth, vectors, store))
