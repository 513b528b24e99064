"""The families of products with 8-bit weights. The integer ones read their data in words of four adjacent bytes."""

import math
from dataclasses import replace

import numpy as np

from workbench.compiler.backends.cpu.families import CpuContext, Product, as_product, conv_as_product, family
from workbench.compiler.backends.cpu.packing import pack
from workbench.compiler.graph.nodes import GroupedMatMul, IntegerConv, IntegerMatMul, IntegerWinogradConv, Node
from workbench.compiler.kernels.access import Dims, extent
from workbench.compiler.kernels.blocks import Vectors
from workbench.compiler.kernels.cpu.dots import WORD, dot_for
from workbench.compiler.kernels.cpu.grouped_gemm import GROUP, GroupedGemm, in_groups
from workbench.compiler.kernels.cpu.integer_gemm import IntegerGemm
from workbench.compiler.kernels.cpu.integer_winograd import IntegerWinograd
from workbench.compiler.kernels.cpu.winograd import transformed_weights
from workbench.compiler.kernels.kernel import ceil_div, divisors
from workbench.compiler.layout.anchors import CHANNELS_LAST, Anchor, channels_last, image_of, pixels_of
from workbench.compiler.layout.steps import Arguments
from workbench.compiler.layout.views import View
from workbench.compiler.targets.cpu import Cpu


@family(IntegerMatMul)
def integer_matmul(node: IntegerMatMul, context: CpuContext, arguments: Arguments) -> Anchor:
    left, right = map(context.view, node.inputs)
    if _run(left.dims([len(left.shape) - 1])) % WORD:
        left = _with_room(left, None, node, context)
    return _anchor(as_product(node, left, right), node, context, arguments)


@family(IntegerConv)
def integer_conv(node: IntegerConv, context: CpuContext, arguments: Arguments) -> Anchor:
    (data, weights), merged = map(context.view, node.inputs), _groups_to_merge(node, context.cpu)
    wide = replace(node, groups=node.groups // merged)
    if merged > 1:
        own = np.eye(merged, dtype="int8").reshape(merged, 1, merged, 1)
        blocks = weights.array().reshape(wide.groups, merged, -1, 1, math.prod(weights.shape[1:])) * own
        weights = View.of_constant(blocks.reshape(node.shape[1], -1, *node.window.size))
    run = _run(conv_as_product(wide, data, weights).depth)
    # A first layer's few channels stay apart, and a word is four pixels of one.
    is_planar = data.shape[1] < WORD and data.strides[3] == 1 and run > 1
    if run % WORD or not (is_planar or data.strides[1] == 1):
        data = _with_room(data, None if is_planar else CHANNELS_LAST, node, context)
    return _anchor(conv_as_product(wide, data, weights), node, context, arguments, merged)


def _groups_to_merge(node: IntegerConv, cpu: Cpu) -> int:
    """The dot products need a whole vector of filters, so narrow groups share one, with zero weights for each other."""
    wide_enough = (
        count for count in divisors(node.groups, cpu.lanes) if count * node.shape[1] >= cpu.lanes * node.groups
    )
    return next(wide_enough, 1) if cpu.integer_products else 1


@family(IntegerWinogradConv)
def integer_winograd(node: IntegerWinogradConv, context: CpuContext, arguments: Arguments) -> Anchor:
    data, lanes, step = channels_last(node, context), context.cpu.lanes, IntegerWinograd.step
    channels, filters = Vectors(data.shape[1], step * lanes), Vectors(node.shape[1], lanes)
    weights = transformed_weights(np.asarray(node.inputs[1].value), node.transforms, channels).astype("int16")
    pairs = View.of_constant(weights.reshape(len(weights), -1, step, filters.size))
    arguments.add(data)
    arguments.add(pack(pairs, filters, 2, ("int16", (1, 0)), node, context))
    parts = image_of(data, node), pixels_of(node), channels, filters, node.transforms
    return Anchor(CHANNELS_LAST, lambda operands, store: IntegerWinograd(operands, *parts, store, node.zero))


def _run(depth: Dims) -> int:
    """How many of a sum's terms are adjacent."""
    return depth[-1][0] if depth and depth[-1][1] == 1 else 1


def _with_room(data: View, order: tuple[int, ...] | None, node: Node, context: CpuContext) -> View:
    """A copy, after which there is room to read the whole of the last word."""
    copy = View.allocate(data.shape, data.storage.dtype, order)
    copy.storage.size += WORD
    context.copy([(data, copy)], node)
    return copy


def _anchor(product: Product, node: Node, context: CpuContext, arguments: Arguments, merged: int = 1) -> Anchor:
    weights, terms, run = product.weights, extent(product.depth) // merged, _run(product.depth)
    batch, columns = weights.shape[: -product.depth_axes - 1], Vectors(weights.shape[-1], context.cpu.lanes)
    depth = (*(product.depth[:-1] if run > 1 else product.depth), (ceil_div(run, WORD), WORD))
    shape, words = (*batch, extent(depth), 2, 2, columns.size), None
    if weights.storage.data is None:
        *outer, step, across = weights.strides
        weights = replace(weights, shape=shape, strides=(*outer, WORD * step, 2 * step, step, across))
    else:
        runs = weights.array().reshape(math.prod(batch), -1, run, columns.size)
        words = np.pad(runs, [(0, 0), (0, 0), (0, -run % WORD), (0, 0)]).reshape(shape)
        weights = View.of_constant(words)
    dot = dot_for(context.cpu, words, columns.lanes)
    arguments.add(product.data)
    arguments.add(pack(weights, columns, 3, (dot.weights, dot.order), node, context))
    dims, start = (product.batch, product.rows, depth), product.data.start
    return Anchor(
        product.order,
        lambda operands, store: IntegerGemm(
            operands, product.kind, start, *dims, columns, store, "int32", dot=dot, terms=terms
        ),
    )


@family(GroupedMatMul)
def grouped_matmul(node: GroupedMatMul, context: CpuContext, arguments: Arguments) -> Anchor:
    product, columns = as_product(node, *map(context.view, node.inputs)), Vectors(node.shape[-1], context.cpu.lanes)
    arguments.add(product.data)
    for part in in_groups(np.asarray(node.inputs[1].value)):
        arguments.add(pack(View.of_constant(part), columns, 2, (part.dtype.name, (0,)), node, context))
    ((depth, stride),) = product.depth
    dims = product.batch, product.rows, ((depth // GROUP, GROUP * stride), (GROUP, stride))
    return Anchor(
        product.order, lambda operands, store: GroupedGemm(operands, "dense", product.data.start, *dims, columns, store)
    )
