"""The planner, with the GPU's kernels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from workbench.compiler.graph.nodes import Conv, DepthwiseConv, MatMul, Node, Pool, Reduce
from workbench.compiler.kernels.access import Dims, coalesce
from workbench.compiler.kernels.blocks import Operand
from workbench.compiler.kernels.expressions import Store
from workbench.compiler.kernels.gpu.elementwise import Map
from workbench.compiler.kernels.gpu.gemm import Gemm
from workbench.compiler.kernels.gpu.kernel import LANES
from workbench.compiler.kernels.gpu.matrix import Coordinate, Matrix
from workbench.compiler.kernels.gpu.reduction import Reduction
from workbench.compiler.kernels.gpu.window import Window
from workbench.compiler.layout.anchors import (
    CHANNELS_LAST,
    Anchor,
    channels_last,
    image_of,
    once,
    pixels_of,
    reduction_of,
)
from workbench.compiler.layout.planner import Planner
from workbench.compiler.layout.steps import Arguments
from workbench.compiler.layout.views import View


class GpuPlanner(Planner):
    def anchor(self, node: Node, arguments: Arguments) -> Anchor | None:
        match node:
            case MatMul():
                return self._matmul(node, arguments)
            case Conv():
                return self._conv(node, arguments)
            case DepthwiseConv() | Pool():
                return self._window(node, arguments)
            case Reduce():
                order, source, sizes = reduction_of(node, self, arguments)
                return Anchor(order, lambda operands, store: Reduction(operands, node.kind, source, *sizes, store))
        return None

    def map(self, operands: tuple[Operand, ...], parts: Sequence[tuple[Store, int]]) -> Map:
        return Map(operands, tuple(parts))

    def _packed(self, weights: View, node: Node) -> View:
        """Constants are put in row-major order, in the type that the kernel stages. Others are read where they lie."""
        if weights.storage.data is None:
            return weights
        return once(weights, "rows", self, lambda: self.rearranged(weights, None, node, self.precision.storage))

    def _matmul(self, node: MatMul, arguments: Arguments) -> Anchor:
        rank, batch = len(node.shape), node.shape[:-2]
        left, right = self.view(node.inputs[0]), self._packed(self.view(node.inputs[1]), node)
        left, right = left.broadcast(batch + left.shape[-2:]), right.broadcast(batch + right.shape[-2:])
        # Trailing batch axes that share their weights are just more rows.
        batched = max((axis + 1 for axis in range(rank - 2) if right.strides[axis]), default=0)
        arguments.add(left)
        arguments.add(right)
        data = Matrix(left.start, left.dims(range(batched)), left.dims(range(batched, rank - 1)), left.dims([rank - 1]))
        weights = Matrix(right.start, right.dims(range(batched)), right.dims([rank - 2]), right.dims([rank - 1]))
        kind = "batch_matmul" if batched else "dense"
        return Anchor(range(rank), lambda operands, store: Gemm(operands, kind, data, weights, store, self.precision))

    def _conv(self, node: Conv, arguments: Arguments) -> Anchor:
        # A few channels, as in a first layer, are read where they lie.
        image = self.view(node.inputs[0]) if node.inputs[0].shape[1] < LANES else channels_last(node, self)
        filters, window, groups = self.view(node.inputs[1]), node.window, node.groups
        taps = filters.shape[1:]
        order = (1, 2, 0) if image.strides[1] == 1 else (0, 1, 2)
        grouped = replace(
            filters,
            shape=(groups, node.shape[1] // groups, *taps),
            strides=(filters.strides[0] * node.shape[1] // groups, *filters.strides),
        )
        filters = self._packed(grouped.permute([0, *(2 + axis for axis in order), 1]), node)
        arguments.add(image)
        arguments.add(filters)

        def walk(batch: int, channel: int, y: int, x: int) -> tuple[int, Dims, Dims]:
            """From the strides of an image: the first tap's offset, and the steps over pixels and over taps."""
            pixels = zip(pixels_of(node), (batch, y * window.stride[0], x * window.stride[1]), strict=True)
            steps = channel, y * window.dilation[0], x * window.dilation[1]
            start = -y * window.before[0] - x * window.before[1]
            return start, coalesce(pixels), coalesce((taps[axis], steps[axis]) for axis in order)

        coordinates = tuple(
            Coordinate(*walk(0, 0, 1 - axis, axis), image.shape[2 + axis])
            for axis in range(2)
            if window.before[axis] or window.after[axis]
        )
        start, rows, depth = walk(*image.strides)
        data = Matrix(image.start + start, coalesce([(groups, taps[0] * image.strides[1])]), rows, depth, coordinates)
        weights = Matrix(filters.start, filters.dims([0]), filters.dims([1, 2, 3]), filters.dims([4]))
        return Anchor(
            CHANNELS_LAST, lambda operands, store: Gemm(operands, "conv", data, weights, store, self.precision)
        )

    def _window(self, node: DepthwiseConv | Pool, arguments: Arguments) -> Anchor:
        arguments.add(data := channels_last(node, self))
        kind: Literal["depthwise", "max_pool", "sum_pool"] = node.kind if isinstance(node, Pool) else "depthwise"
        if kind == "depthwise":
            filters = self.view(node.inputs[1]).permute((1, 2, 3, 0))
            arguments.add(self.rearranged(filters, None, node, self.precision.storage))
        shapes = (*pixels_of(node), node.shape[1]), node.window.size, node.window.stride, node.window.dilation
        dtype = self.precision.accumulator if kind == "depthwise" else "float32"
        return Anchor(
            CHANNELS_LAST, lambda operands, store: Window(operands, kind, image_of(data, node), *shapes, store, dtype)
        )
