"""The kernel families: each chooses the kernel and the memory order for some nodes.

The ones for bytes and bfloat16 read their data in words of four adjacent bytes.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.common.precisions import BFLOAT16, FLOAT32
from workbench.compiler.backends.cpu.backend import CpuPlanner, family
from workbench.compiler.graph import nodes
from workbench.compiler.graph.nodes import Node
from workbench.compiler.kernels.access import Dims, coalesce, extent
from workbench.compiler.kernels.blocks import Vectors
from workbench.compiler.kernels.cpu.dots import BYTES, FMA, PAIRS, SHORTS, Dot, dots_for, integer_dots
from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.cpu.instructions import WORD
from workbench.compiler.kernels.cpu.integer_winograd import IntegerWinograd
from workbench.compiler.kernels.cpu.planar import PlanarConv
from workbench.compiler.kernels.cpu.range_guard import StrassenGuard, WinogradGuard, winograd_guard_weights
from workbench.compiler.kernels.cpu.reduction import Reduction
from workbench.compiler.kernels.cpu.strassen import Halves, Strassen, may_have_few
from workbench.compiler.kernels.cpu.window import Window
from workbench.compiler.kernels.cpu.winograd import Winograd, transformed_weights
from workbench.compiler.kernels.kernel import ceil_div, divisors
from workbench.compiler.layout import anchors
from workbench.compiler.layout.anchors import CHANNELS_LAST, Product, channels_last
from workbench.compiler.layout.steps import Anchor, Arguments, Follower
from workbench.compiler.layout.views import Storage, View, last_channels
from workbench.compiler.passes.bfloat16 import dot_of, pairs_pixels
from workbench.compiler.symbolic import is_fixed, larger, magnitude, smaller
from workbench.compiler.targets.cpu import Cpu


def packed_weights(
    weights: View, columns: Vectors, depth_axes: int, node: Node, planner: CpuPlanner, dtype: str = ""
) -> View:
    form = depth_axes, (dtype or planner.precision.storage, (0,))
    return anchors.once(weights, form, planner, lambda: pack(weights, columns, *form, node, planner))


def pack(
    weights: View, columns: Vectors, depth_axes: int, layout: tuple[str, Sequence[int]], node: Node, planner: CpuPlanner
) -> View:
    """Packs [batch..., depth..., column] as [batch..., vector, depth..., lane], at compile time if it is constant.

    `layout` gives the type, and the order in memory of the last few axes.
    """
    (dtype, inner), batch, depth = layout, weights.shape[: -depth_axes - 1], weights.shape[-depth_axes - 1 : -1]
    outer = len(weights.shape) + 1 - len(inner)
    order = [*range(outer), *(outer + axis for axis in inner)]
    packed = View.allocate((*batch, columns.count, *depth, columns.lanes), dtype, order)
    axis, whole = len(batch), columns.size // columns.lanes
    pieces = [(0, whole, 0, columns.lanes)]  # each with its first vector, its vectors, its first column and its lanes
    if spare := columns.count - whole:  # the last vector overlaps the one before it
        pieces.append((whole, spare, larger(columns.size - columns.lanes, 0), smaller(columns.size, columns.lanes)))
    parts = []
    for vector, count, first, lanes in pieces:
        target, step = packed.slice(axis, vector, count).slice(len(order) - 1, 0, lanes), weights.strides[-1]
        strides = (*weights.strides[:axis], columns.lanes * step, *weights.strides[axis:])
        parts.append((View(weights.storage, target.shape, strides, weights.start + first * step), target))
    if columns.may_be_short:  # whatever else the lanes without a column held could be slow to multiply
        unused = packed.slice(axis, whole, spare).slice(len(order) - 1, lanes, columns.lanes - lanes)
        parts.append((View.of_constant(np.zeros((), weights.storage.dtype)).broadcast(unused.shape), unused))
    # Vectors along the lanes interleave two rows faster than vectors of one pair would.
    planner.copy(parts, node, range(len(order)) if dtype == BFLOAT16 else ())
    return packed


def conv_as_product(node: nodes.Conv | nodes.IntegerConv, data: View, weights: View) -> Product:
    (_, channels, *size), (batch_stride, channel_stride, *strides) = weights.shape, data.strides
    taps = [(channels, channel_stride), *zip(size, map(operator.mul, strides, node.window.dilation), strict=True)]
    order = sorted(range(len(taps)), key=lambda axis: magnitude(taps[axis][1]), reverse=True)
    batch = coalesce([(node.groups, channels * channel_stride)])
    steps = batch_stride, *map(operator.mul, strides, node.window.stride)
    rows, depth = coalesce(zip(anchors.pixels_of(node), steps, strict=True)), coalesce(taps[axis] for axis in order)
    filters = anchors.grouped_filters(weights, node.groups, order)
    return Product("conv", last_channels(len(node.shape)), data, batch, rows, depth, filters, len(taps))


def in_floats(product: Product, node: Node, planner: CpuPlanner, arguments: Arguments) -> Anchor:
    columns, dims = Vectors(product.weights.shape[-1], planner.cpu.lanes), (product.batch, product.rows, product.depth)
    # A CPU that cannot multiply bfloat16 still gains from weights of half the size, which it widens as it loads them.
    is_widened = product.weights.is_constant and (product.kind == "experts" or not dots_for(planner.cpu, PAIRS))
    stored = BFLOAT16 if is_widened and planner.options.precision_of(node).factors == BFLOAT16 else ""
    arguments.add(product.data, packed_weights(product.weights, columns, product.depth_axes, node, planner, stored))
    form, dtype = (product.kind, product.data.start, *dims, columns), planner.precision.accumulator
    return Anchor(product.order, lambda operands, store: Gemm(operands, *form, store, dtype))


def _for_pairs(node: Node, order: Sequence[int], dot: Dot, planner: CpuPlanner) -> View:
    """Returns the node's data in the micro-kernel's type, and contiguous along the last axis of `order`."""
    data = planner.view(node.inputs[0])
    is_forward = all(magnitude(stride) > (0, 0) for _, stride in data.dims())
    if data.storage.dtype == dot.weights and data.strides[order[-1]] == 1 and is_forward:
        return data
    if (key := (data, *order)) not in planner.packed:
        planner.packed[key] = None, planner.rearranged(data, order, node, dot.weights)
    return planner.packed[key][1]


@family(nodes.MatMul)
def matmul(node: nodes.MatMul, planner: CpuPlanner, arguments: Arguments) -> Anchor:
    if dot := dot_of(node, planner.options):
        data = _for_pairs(node, range(len(node.inputs[0].shape)), dot, planner)
        return _in_words(anchors.as_product(node, data, planner.view(node.inputs[1])), node, planner, arguments, dot)
    return in_floats(anchors.as_product(node, *map(planner.view, node.inputs)), node, planner, arguments)


@family(nodes.Conv)
def conv(node: nodes.Conv, planner: CpuPlanner, arguments: Arguments) -> Anchor:
    if dot := dot_of(node, planner.options):
        rank = len(node.shape)
        data = _for_pairs(node, range(rank) if pairs_pixels(node, planner.cpu) else last_channels(rank), dot, planner)
        return _in_words(conv_as_product(node, data, planner.view(node.inputs[1])), node, planner, arguments, dot)
    data = channels_last(node, planner) if planner.reads_channels_last(node) else planner.view(node.inputs[0])
    return in_floats(conv_as_product(node, data, planner.view(node.inputs[1])), node, planner, arguments)


@family(nodes.Conv)
def planar_conv(node: nodes.Conv, planner: CpuPlanner, arguments: Arguments) -> Anchor | None:
    """Serves a convolution of a few channels whose result leaves the program, and would have to be transposed."""
    (image, filters), window, lanes = map(planner.view, node.inputs), node.window, planner.cpu.lanes
    if planner.reads_channels_last(node) or node.groups > 1 or planner.options.precision_of(node) != FLOAT32:
        return None
    is_planar = is_fixed(*image.shape) and image.strides[-1] == window.stride[-1] == 1 and node.shape[-1] >= lanes
    if not (is_planar and filters.is_constant and planner.ends_as_output(node) and planner.fuses_widely):
        return None
    filters, rank = planner.rearranged(filters, None, node, "float32"), len(node.shape)
    arguments.add(filters, image)
    steps = (1, 1, *window.stride), (1, 1, *window.dilation)
    outputs, taps = (tuple(map(operator.mul, image.strides, each)) for each in steps)
    lines = [0, *range(2, rank - 1)]
    batch = coalesce((node.shape[axis], outputs[axis]) for axis in lines)
    own, walked = (tuple(zip(filters.shape[1:], each[1:], strict=True)) for each in (filters.strides, taps))
    form = "conv", image.start, batch, filters.dims([0]), own, Vectors(node.shape[-1], lanes)
    return Anchor([*lines, 1, rank - 1], lambda operands, store: PlanarConv(operands, *form, store, "float32", walked))


@family(nodes.StrassenMatMul)
def strassen_matmul(node: nodes.StrassenMatMul, planner: CpuPlanner, arguments: Arguments) -> Anchor:
    data = planner.view(node.inputs[0])
    data = data if data.strides[-1] == 1 else planner.rearranged(data, None, node)
    return _strassen(data, np.asarray(node.inputs[1].value), range(len(node.shape)), planner, arguments)


@family(nodes.StrassenConv)
def strassen_conv(node: nodes.StrassenConv, planner: CpuPlanner, arguments: Arguments) -> Anchor:
    data = channels_last(node, planner)
    for axis, stride in enumerate(node.window.stride, start=2):
        data = data.slice(axis, 0, ceil_div(data.shape[axis], stride), stride)
    weights = np.asarray(node.inputs[1].value)[:, :, 0, 0].T
    return _strassen(data.permute(CHANNELS_LAST), weights, CHANNELS_LAST, planner, arguments)


def _flat(weights: np.ndarray) -> View:
    return View(Storage(weights.size, "float32", weights.reshape(-1)), (weights.size,), (1,))


def _strassen(
    data: View, weights: np.ndarray, order: Sequence[int], planner: CpuPlanner, arguments: Arguments
) -> Anchor:
    rows = data.dims(range(len(data.shape) - 1))
    halves = Halves.of(extent(rows), weights.shape[0], weights.shape[1], planner.cpu)
    if (key := (weights.ctypes.data, weights.shape, weights.strides, halves)) not in planner.packed:
        planner.packed[key] = weights, _flat(halves.weights(weights))
    matrices = planner.packed[key][1]
    arguments.add(data, matrices)
    few = Follower(matrices, lambda _, fast: replace(fast, for_few_rows=True))
    guard = Follower(matrices, lambda operands, fast: StrassenGuard(operands, planner.cpu.threads > 1, fast))
    followers = [few, guard] if may_have_few(extent(rows)) else [guard]
    return Anchor(order, lambda operands, store: Strassen(operands, data.start, rows, halves, store), followers)


def _winograd_weights(weights: np.ndarray, filters: Vectors, dot: Dot, node: Node, planner: CpuPlanner) -> View:
    words = View.of_constant(weights.reshape(len(weights), -1, dot.terms, filters.size))
    return pack(words, filters, 2, (dot.weights, (1, 0)), node, planner)


@family(nodes.WinogradConv)
def winograd(node: nodes.WinogradConv, planner: CpuPlanner, arguments: Arguments) -> Anchor:
    data, transforms = channels_last(node, planner), node.transforms
    dot, lanes = dots_for(planner.cpu, PAIRS)[0] if node.in_pairs else FMA, planner.cpu.lanes
    channels, filters = Vectors(data.shape[1], lanes * dot.terms), Vectors(node.shape[1], lanes)
    weights = np.asarray(node.inputs[1].value)
    arguments.add(
        data, _winograd_weights(transformed_weights(weights, transforms, channels), filters, dot, node, planner)
    )
    direct, used = winograd_guard_weights(weights, filters), weights.any(1).reshape(filters.size, -1)
    is_masked = bool((used.any(1) != used.all(1)).any())
    guard = Follower(
        _flat(direct), lambda operands, fast: WinogradGuard(operands, planner.cpu.threads > 1, fast, is_masked)
    )
    form = anchors.image_of(data, node), anchors.pixels_of(node), channels, filters, transforms
    return Anchor(CHANNELS_LAST, lambda operands, store: Winograd(operands, *form, store, dot=dot), [guard])


@family(nodes.Pool)
@family(nodes.DepthwiseConv)
def window(node: nodes.Pool | nodes.DepthwiseConv, planner: CpuPlanner, arguments: Arguments) -> Anchor:
    accumulator = node.dtype  # the largest of bytes is a byte
    data = channels_last(node, planner)
    channels = Vectors(node.shape[1], planner.cpu.lanes * 4 // np.dtype(accumulator).itemsize)
    arguments.add(data)
    if isinstance(node, nodes.DepthwiseConv):
        arguments.add(packed_weights(planner.view(node.inputs[1]).permute((1, 2, 3, 0)), channels, 3, node, planner))
        accumulator = planner.precision.accumulator
    return anchors.window_anchor(Window, node, data, channels, accumulator)


@family(nodes.Reduce)
def reduce(node: nodes.Reduce, planner: CpuPlanner, arguments: Arguments) -> Anchor:
    kernel = functools.partial(Reduction, lanes=planner.cpu.lanes, is_product=node.is_product)
    return anchors.reduction_anchor(kernel, node, planner, arguments)


@family(nodes.IntegerMatMul)
def integer_matmul(node: nodes.IntegerMatMul, planner: CpuPlanner, arguments: Arguments) -> Anchor:
    left, right = map(planner.view, node.inputs)
    if _run(left.dims([len(left.shape) - 1])) % WORD:
        left = _with_room(left, None, node, planner)
    return _in_words(anchors.as_product(node, left, right), node, planner, arguments)


@family(nodes.IntegerConv)
def integer_conv(node: nodes.IntegerConv, planner: CpuPlanner, arguments: Arguments) -> Anchor:
    (data, weights), merged = map(planner.view, node.inputs), _groups_to_merge(node, planner.cpu)
    wide = replace(node, groups=node.groups // merged)
    if merged > 1:
        own = np.eye(merged, dtype="int8").reshape(merged, 1, merged, 1)
        blocks = weights.array().reshape(wide.groups, merged, -1, 1, math.prod(weights.shape[1:])) * own
        weights = View.of_constant(blocks.reshape(node.shape[1], -1, *node.window.size))
    run = _run(conv_as_product(wide, data, weights).depth)
    # A first layer's few channels stay apart, and a word is four pixels of one.
    is_planar = data.shape[1] < WORD and data.strides[3] == 1 and run > 1
    if run % WORD or not (is_planar or data.strides[1] == 1):
        data = _with_room(data, None if is_planar else CHANNELS_LAST, node, planner)
    return _in_words(conv_as_product(wide, data, weights), node, planner, arguments, merged=merged)


def _groups_to_merge(node: nodes.IntegerConv, cpu: Cpu) -> int:
    """Returns how many narrow groups must share a vector of filters. Each gets zero weights for the others."""
    counts = divisors(node.groups, cpu.lanes) if dots_for(cpu, BYTES)[0].emit else []
    return next((count for count in counts if count * node.shape[1] >= cpu.lanes * node.groups), 1)


@family(nodes.IntegerWinogradConv)
def integer_winograd(node: nodes.IntegerWinogradConv, planner: CpuPlanner, arguments: Arguments) -> Anchor:
    data, lanes, dot = channels_last(node, planner), planner.cpu.lanes, dots_for(planner.cpu, SHORTS)[0]
    channels, filters = Vectors(data.shape[1], dot.terms * lanes), Vectors(node.shape[1], lanes)
    weights = transformed_weights(np.asarray(node.inputs[1].value), node.transforms, channels)
    arguments.add(data, _winograd_weights(weights, filters, dot, node, planner))
    parts = anchors.image_of(data, node), anchors.pixels_of(node), channels, filters, node.transforms
    return Anchor(CHANNELS_LAST, lambda operands, store: IntegerWinograd(operands, *parts, store, node.zero, dot))


def _run(depth: Dims) -> int:
    """Returns how many of a sum's terms are adjacent in memory."""
    return depth[-1][0] if depth and depth[-1][1] == 1 else 1


def _with_room(data: View, order: tuple[int, ...] | None, node: Node, planner: CpuPlanner) -> View:
    """Copies the data into storage with spare bytes at its end, so that the last word can be read whole."""
    copy = View.allocate(data.shape, data.storage.dtype, order)
    copy.storage.size += WORD
    planner.copy([(data, copy)], node)
    return copy


def _in_whole_words(runs: np.ndarray, size: int) -> np.ndarray:
    """Extends each run of weights, given as [..., run, column], to a whole number of words.

    Bytes are padded with zeros. For bfloat16, the last two pairs share one value of data, so its weight is halved.
    """
    if not (missing := -runs.shape[-2] % size):
        return runs
    if runs.dtype.kind != "f":
        return np.pad(runs, [(0, 0), (0, 0), (0, missing), (0, 0)])
    half = runs[..., -2:-1, :] / 2
    return np.concatenate([runs[..., :-2, :], half, half, runs[..., -1:, :]], axis=-2)


def _in_words(
    product: Product, node: Node, planner: CpuPlanner, arguments: Arguments, dot: Dot | None = None, merged: int = 1
) -> Anchor:
    """Lays out a product that takes a word of data at a time. For bytes, the weights decide which `dot` it gets."""
    weights, run = product.weights, _run(product.depth)
    batch, columns = weights.shape[: -product.depth_axes - 1], Vectors(weights.shape[-1], planner.cpu.lanes)

    def steps(size: int) -> Dims:
        return *(product.depth[:-1] if run > 1 else product.depth), (ceil_div(run, size), size)

    @functools.cache
    def words(size: int) -> View:
        shape = (*batch, extent(steps(size)), size // 2, 2, columns.size)
        if not weights.is_constant:
            *outer, step, across = weights.strides
            return replace(weights, shape=shape, strides=(*outer, size * step, 2 * step, step, across))
        runs = weights.array().reshape(math.prod(batch), -1, run, columns.size)
        return View.of_constant(_in_whole_words(runs, size).reshape(shape))

    if not dot:
        known = words(WORD).array() if weights.is_constant else None
        dot = _integer_dot(integer_dots(planner.cpu, known, columns.lanes, run), product, node, planner)
    layout, size = (dot.weights, dot.order), dot.terms
    packed = anchors.once(weights, (dot, run), planner, lambda: pack(words(size), columns, 3, layout, node, planner))
    arguments.add(product.data, packed)
    form = product.kind, product.data.start, product.batch, product.rows, steps(size), columns
    terms = extent(product.depth) // merged
    return Anchor(product.order, lambda operands, store: Gemm(operands, *form, store, dot.sums, dot=dot, terms=terms))


def _integer_dot(fitting: Sequence[Dot], product: Product, node: Node, planner: CpuPlanner) -> Dot:
    """An instruction for two rows at once is a choice of algorithm, since it needs another packing of the weights."""
    if not fitting[0].emit_pair:
        return fitting[0]
    shapes = f"{extent(product.rows)}x{product.weights.shape[-1]}x{extent(product.depth)}"
    offers = {"two rows": fitting[0], "one row": fitting[1]}
    return planner.options.choices.choose("instruction", shapes, offers, node.layers[:1])
