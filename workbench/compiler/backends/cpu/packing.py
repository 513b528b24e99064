"""Packs weights so that a kernel reads whole vectors, in order."""

from collections.abc import Sequence

from workbench.compiler.graph.nodes import Node
from workbench.compiler.kernels.blocks import Vectors
from workbench.compiler.layout.anchors import Context, once
from workbench.compiler.layout.views import View


def packed_weights(weights: View, columns: Vectors, depth_axes: int, node: Node, context: Context) -> View:
    layout = context.precision.storage, (0,)
    return once(weights, depth_axes, context, lambda: pack(weights, columns, depth_axes, layout, node, context))


def pack(
    weights: View, columns: Vectors, depth_axes: int, layout: tuple[str, Sequence[int]], node: Node, context: Context
) -> View:
    """From [batch..., depth..., column] to [batch..., vector, depth..., lane], at compile time if constant.

    `layout` gives the type, and the order in memory of the last few axes.
    """
    (dtype, inner), batch, depth = layout, weights.shape[: -depth_axes - 1], weights.shape[-depth_axes - 1 : -1]
    outer = len(weights.shape) + 1 - len(inner)
    order = [*range(outer), *(outer + axis for axis in inner)]
    packed = View.allocate((*batch, columns.count, *depth, columns.lanes), dtype, order)
    axis, whole = len(batch), columns.size // columns.lanes
    pieces = [(range(whole), 0)] + ([(range(whole, whole + 1), columns.size - columns.lanes)] * (whole < columns.count))
    parts = []
    for vectors, first in pieces:
        target, step = packed.slice(axis, vectors), weights.strides[-1]
        strides = (*weights.strides[:axis], columns.lanes * step, *weights.strides[axis:])
        parts.append((View(weights.storage, target.shape, strides, weights.start + first * step), target))
    context.copy(parts, node)
    return packed
