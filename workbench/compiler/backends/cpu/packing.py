"""Packs weights so that a kernel reads whole vectors, in order."""

from typing import Any

from workbench.compiler.graph.nodes import Node
from workbench.compiler.layout.anchors import Context
from workbench.compiler.layout.views import View
from workbench.schedules.blocks import Vectors


def packed_weights(weights: View, columns: Vectors, depth_axes: int, node: Node, context: Context) -> View:
    """Weights that several layers share, as the steps of a recurrent one do, are packed once."""

    def key(data: Any) -> tuple[Any, ...]:
        return data.ctypes.data, data.shape, data.strides, weights.shape, weights.strides, weights.start, depth_axes

    if (data := weights.storage.data) is None:
        return _pack(weights, columns, depth_axes, node, context)
    if key(data) not in context.packed:
        packed = _pack(weights, columns, depth_axes, node, context)
        for form in (data, weights.storage.data):  # packing flattens it. Holding each keeps its address its own
            context.packed[key(form)] = form, packed
    return context.packed[key(data)][1]


def _pack(weights: View, columns: Vectors, depth_axes: int, node: Node, context: Context) -> View:
    """From [batch..., depth..., column] to [batch..., vector, depth..., lane], at compile time if constant."""
    batch, depth = weights.shape[: -depth_axes - 1], weights.shape[-depth_axes - 1 : -1]
    packed = View.allocate((*batch, columns.count, *depth, columns.lanes), context.precision.storage)
    axis, whole = len(batch), columns.size // columns.lanes
    pieces = [(range(whole), 0)] + ([(range(whole, whole + 1), columns.size - columns.lanes)] * (whole < columns.count))
    parts = []
    for vectors, first in pieces:
        target, step = packed.slice(axis, vectors), weights.strides[-1]
        strides = (*weights.strides[:axis], columns.lanes * step, *weights.strides[axis:])
        parts.append((View(weights.storage, target.shape, strides, weights.start + first * step), target))
    context.copy(parts, node)
    return packed
