"""The back ends for GPUs: one for CUDA, OpenCL, ROCm and Metal, and one that keeps images in Adreno's textures."""

from collections.abc import Sequence
from dataclasses import replace

import tvm

from workbench.common.precisions import BFLOAT16
from workbench.compiler import pipelines
from workbench.compiler.backends.base import LaidOutBackend, WholeModuleBackend, register
from workbench.compiler.graph.nodes import Conv, DepthwiseConv, MatMul, Node, Pool, Reduce
from workbench.compiler.ir import expressions_in, op_name
from workbench.compiler.kernels.access import Dims, coalesce
from workbench.compiler.kernels.blocks import Operand, Vectors
from workbench.compiler.kernels.expressions import Store
from workbench.compiler.kernels.gpu.dlight import DlightFallback, DlightKernel
from workbench.compiler.kernels.gpu.elementwise import Map
from workbench.compiler.kernels.gpu.gemm import Gemm
from workbench.compiler.kernels.gpu.kernel import LANES
from workbench.compiler.kernels.gpu.product import Coordinate, Matrix
from workbench.compiler.kernels.gpu.reduction import Reduction
from workbench.compiler.kernels.gpu.window import Window
from workbench.compiler.kernels.texture.texels import AdrenoKernel
from workbench.compiler.layout import anchors
from workbench.compiler.layout.anchors import CHANNELS_LAST, channels_last
from workbench.compiler.layout.planner import Planner
from workbench.compiler.layout.steps import Anchor, Arguments
from workbench.compiler.layout.views import View
from workbench.compiler.options import Options
from workbench.compiler.plan import Plan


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
                return anchors.reduction_anchor(Reduction, node, self, arguments)
        return None

    def map(self, operands: tuple[Operand, ...], parts: Sequence[tuple[Store, int]]) -> Map:
        return Map(operands, tuple(parts))

    def _packed(self, weights: View, node: Node) -> View:
        """Constants are put in row-major order, in the type that the kernel stages. Others are read where they lie."""
        if weights.storage.data is None:
            return weights
        dtype = BFLOAT16 if self.precision.factors == BFLOAT16 else self.precision.storage
        return anchors.once(weights, "rows", self, lambda: self.rearranged(weights, None, node, dtype))

    def _matmul(self, node: MatMul, arguments: Arguments) -> Anchor:
        product = anchors.as_product(node, self.view(node.inputs[0]), self._packed(self.view(node.inputs[1]), node))
        arguments.add(product.data, product.weights)
        data = Matrix(product.data.start, product.batch, product.rows, product.depth)
        return self._gemm(product.kind, product.order, data, product.weights, depth_axes=1)

    def _gemm(self, kind: str, order: Sequence[int], data: Matrix, weights: View, depth_axes: int) -> Anchor:
        """The weights are given as [batch..., depth..., column]."""
        *axes, column = range(len(weights.shape))
        batch, depth = weights.dims(axes[:-depth_axes]), weights.dims(axes[-depth_axes:])
        matrix = Matrix(weights.start, batch, depth, weights.dims([column]))
        return Anchor(order, lambda operands, store: Gemm(operands, kind, data, matrix, store, self.precision))

    def _conv(self, node: Conv, arguments: Arguments) -> Anchor:
        # A few channels, as in a first layer, are read where they lie.
        image = self.view(node.inputs[0]) if node.inputs[0].shape[1] < LANES else channels_last(node, self)
        filters, window, groups = self.view(node.inputs[1]), node.window, node.groups
        taps = filters.shape[1:]
        order = (1, 2, 0) if image.strides[1] == 1 else (0, 1, 2)
        filters = self._packed(anchors.grouped_filters(filters, groups, order), node)
        arguments.add(image, filters)

        def walk(batch: int, channel: int, y: int, x: int) -> tuple[int, Dims, Dims]:
            """Returns the first offset, and the steps over pixels and over taps, for an image of these strides."""
            pixels = zip(anchors.pixels_of(node), (batch, y * window.stride[0], x * window.stride[1]), strict=True)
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
        return self._gemm("conv", CHANNELS_LAST, data, filters, depth_axes=3)

    def _window(self, node: DepthwiseConv | Pool, arguments: Arguments) -> Anchor:
        data, accumulator = channels_last(node, self), "float32"
        arguments.add(data)
        if isinstance(node, DepthwiseConv):
            filters, accumulator = self.view(node.inputs[1]).permute((1, 2, 3, 0)), self.precision.accumulator
            arguments.add(self.rearranged(filters, None, node, self.precision.storage))
        channels = Vectors(node.shape[1], 1)  # the schedule picks their width
        return anchors.window_anchor(Window, node, data, channels, accumulator)


@register
class GpuBackend(LaidOutBackend):
    passes, planner, function_kernel = pipelines.GPU, GpuPlanner, DlightFallback
    kinds = "cuda", "opencl", "rocm", "metal"

    def plan(self, options: Options) -> Plan:
        if options.precision.factors != BFLOAT16 and options.choices.takes_route("dlight"):
            return DlightBackend().plan(options)
        return super().plan(options)


class DlightBackend(WholeModuleBackend):
    """Compiles with TVM's fusion and dlight's schedules, where the algorithms in `DLIGHT_ROUTE` are asked for."""

    passes, function_kernel = pipelines.DLIGHT, DlightKernel


@register
class TextureBackend(WholeModuleBackend):
    passes, function_kernel = pipelines.TEXTURE, AdrenoKernel

    def accepts(self, target: tvm.target.Target) -> bool:
        return "adreno" in target.keys

    def plan(self, options: Options) -> Plan:
        if options.choices.takes_route("dlight"):
            options = replace(options, disabled=(*options.disabled, "weight_folding", "whole_texels"))
        elif "relax.nn.conv2d" not in map(op_name, expressions_in(options.network.module["main"])):
            return GpuBackend().plan(options)  # there are no images to keep in textures
        return super().plan(options)
