"""The families of products with 8-bit weights. The integer ones read their data in words of four adjacent bytes."""

import math
from dataclasses import replace

import numpy as np

from workbench.compiler.backends.cpu.backend import CpuPlanner, family
from workbench.compiler.backends.cpu.families import conv_as_product, pack
from workbench.compiler.graph.nodes import GroupedMatMul, IntegerConv, IntegerMatMul, IntegerWinogradConv, Node
from workbench.compiler.kernels.access import Dims, extent
from workbench.compiler.kernels.blocks import Vectors
from workbench.compiler.kernels.cpu.dots import WORD, dot_for
from workbench.compiler.kernels.cpu.grouped_gemm import GROUP, GroupedGemm
from workbench.compiler.kernels.cpu.integer_gemm import IntegerGemm
from workbench.compiler.kernels.cpu.integer_winograd import IntegerWinograd
from workbench.compiler.kernels.cpu.winograd import transformed_weights
from workbench.compiler.kernels.kernel import ceil_div, divisors
from workbench.compiler.layout.anchors import CHANNELS_LAST, Product, as_product, channels_last, image_of, pixels_of
from workbench.compiler.layout.steps import Anchor, Arguments
from workbench.compiler.layout.views import View
from workbench.compiler.targets.cpu import Cpu


@family(IntegerMatMul)
def integer_matmul(node: IntegerMatMul, planner: CpuPlanner, arguments: Arguments) -> Anchor:
    left, right = map(planner.view, node.inputs)
    if _run(left.dims([len(left.shape) - 1])) % WORD:
        left = _with_room(left, None, node, planner)
    return _anchor(as_product(node, left, right), node, planner, arguments)


@family(IntegerConv)
def integer_conv(node: IntegerConv, planner: CpuPlanner, arguments: Arguments) -> Anchor:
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
    return _anchor(conv_as_product(wide, data, weights), node, planner, arguments, merged)


def _groups_to_merge(node: IntegerConv, cpu: Cpu) -> int:
    """Returns how many narrow groups must share a vector of filters. Each gets zero weights for the others."""
    counts = divisors(node.groups, cpu.lanes) if cpu.integer_products else []
    return next((count for count in counts if count * node.shape[1] >= cpu.lanes * node.groups), 1)


@family(IntegerWinogradConv)
def integer_winograd(node: IntegerWinogradConv, planner: CpuPlanner, arguments: Arguments) -> Anchor:
    data, lanes, step = channels_last(node, planner), planner.cpu.lanes, IntegerWinograd.step
    channels, filters = Vectors(data.shape[1], step * lanes), Vectors(node.shape[1], lanes)
    weights = transformed_weights(np.asarray(node.inputs[1].value), node.transforms, channels).astype("int16")
    pairs = View.of_constant(weights.reshape(len(weights), -1, step, filters.size))
    arguments.add(data, pack(pairs, filters, 2, ("int16", (1, 0)), node, planner))
    parts = image_of(data, node), pixels_of(node), channels, filters, node.transforms
    return Anchor(CHANNELS_LAST, lambda operands, store: IntegerWinograd(operands, *parts, store, node.zero))


def _run(depth: Dims) -> int:
    """Returns how many of a sum's terms are adjacent in memory."""
    return depth[-1][0] if depth and depth[-1][1] == 1 else 1


def _with_room(data: View, order: tuple[int, ...] | None, node: Node, planner: CpuPlanner) -> View:
    """Copies the data into storage with spare bytes at its end, so that the last word can be read whole."""
    copy = View.allocate(data.shape, data.storage.dtype, order)
    copy.storage.size += WORD
    planner.copy([(data, copy)], node)
    return copy


def _anchor(product: Product, node: Node, planner: CpuPlanner, arguments: Arguments, merged: int = 1) -> Anchor:
    weights, terms, run = product.weights, extent(product.depth) // merged, _run(product.depth)
    batch, columns = weights.shape[: -product.depth_axes - 1], Vectors(weights.shape[-1], planner.cpu.lanes)
    depth = (*(product.depth[:-1] if run > 1 else product.depth), (ceil_div(run, WORD), WORD))
    shape, words = (*batch, extent(depth), 2, 2, columns.size), None
    if weights.storage.data is None:
        *outer, step, across = weights.strides
        weights = replace(weights, shape=shape, strides=(*outer, WORD * step, 2 * step, step, across))
    else:
        runs = weights.array().reshape(math.prod(batch), -1, run, columns.size)
        words = np.pad(runs, [(0, 0), (0, 0), (0, -run % WORD), (0, 0)]).reshape(shape)
        weights = View.of_constant(words)
    dot = dot_for(planner.cpu, words, columns.lanes)
    arguments.add(product.data, pack(weights, columns, 3, (dot.weights, dot.order), node, planner))
    form = product.kind, product.data.start, product.batch, product.rows, depth, columns
    return Anchor(product.order, lambda operands, store: IntegerGemm(operands, *form, store, "int32", dot, terms))


@family(GroupedMatMul)
def grouped_matmul(node: GroupedMatMul, planner: CpuPlanner, arguments: Arguments) -> Anchor:
    product, columns = as_product(node, *map(planner.view, node.inputs)), Vectors(node.shape[-1], planner.cpu.lanes)
    arguments.add(product.data)
    for part in (node.steps, node.scales):
        arguments.add(pack(View.of_constant(part), columns, 2, (part.dtype.name, (0,)), node, planner))
    ((depth, stride),) = product.depth
    groups = (depth // GROUP, GROUP * stride), (GROUP, stride)
    form = "dense", product.data.start, product.batch, product.rows, groups, columns
    return Anchor(product.order, lambda operands, store: GroupedGemm(operands, *form, store, "float32"))
