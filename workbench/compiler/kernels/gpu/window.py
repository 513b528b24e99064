"""Depthwise convolution and pooling: each thread slides a window along a few pixels of a few channels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tvm import s_tir, tirx

from workbench.compiler.kernels.access import Access, Index
from workbench.compiler.kernels.blocks import Stages
from workbench.compiler.kernels.expressions import Store, cast
from workbench.compiler.kernels.gpu.kernel import (
    LANES,
    GpuKernel,
    Sketch,
    compute_in,
    in_vectors,
    is_aligned,
    thread_each,
)
from workbench.compiler.kernels.image import Image
from workbench.compiler.kernels.kernel import choose, divisors
from workbench.compiler.targets.gpu import Gpu

MAX_PIXELS = 4  # of a thread's results
MAX_SPAN = 16  # the pixels of a row that it holds in registers
BUSY_THREADS = 512  # for each multiprocessor


@dataclass(frozen=True)
class Window(GpuKernel):
    """For `depthwise`, operand 1 holds the weights, as [y, x, channel]."""

    kind: Literal["depthwise", "max_pool", "sum_pool"]
    image: Image
    output: tuple[int, ...]  # batch, height, width, channels
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    store: Store
    accumulator: str

    @property
    def family(self) -> str:
        return self.kind

    @property
    def signature(self) -> str:
        return f"{math.prod(self.output[:3])}x{self.output[3]}x{math.prod(self.size)}"

    @property
    def flops(self) -> int:
        return 2 * math.prod((*self.output, *self.size)) * (self.kind == "depthwise")

    def workload(self) -> tirx.PrimFunc:
        stages, dtype, channels = Stages(self.operands), self.accumulator, self.output[3]
        identity, combine = (-math.inf, tirx.max) if self.kind == "max_pool" else (0.0, tirx.Add)
        data, weights = stages.buffers[:2]

        def pixel(batch: Index, y: Index, x: Index, channel: Index) -> Any:
            value = cast(data[self.image.address(batch, y, x) + channel], dtype)
            return tirx.if_then_else(self.image.inside(y, x), value, tirx.const(identity, dtype))

        def term(batch: Index, y: Index, x: Index, channel: Index, i: Index, j: Index) -> Any:
            row, column = y * self.stride[0] + i * self.dilation[0], x * self.stride[1] + j * self.dilation[1]
            if self.kind != "depthwise":
                return padded[batch, row, column, channel]
            return padded[batch, row, column, channel] * cast(
                weights[(i * self.size[1] + j) * channels + channel], dtype
            )

        def finish(*at: Index) -> Any:
            return self.store.statement(stages.buffers, at, self.output, cast(sums[at], "float32"))

        axes = dict(zip(("batch", "y", "x", "channel"), self.output, strict=True))
        spans = {"y": self._span(0, axes["y"]), "x": self._span(1, axes["x"])}
        padded = stages.compute("padded", axes | spans, pixel, dtype)
        sums = stages.reduce("sums", axes, {"i": self.size[0], "j": self.size[1]}, term, combine, identity, dtype)
        stages.store("result", axes, finish)
        return stages.function()

    def sketches(self, gpu: Gpu) -> Sequence[Sketch]:
        return [self._schedule]

    def _span(self, axis: int, outputs: int) -> int:
        """The pixels that this many outputs read."""
        return (outputs - 1) * self.stride[axis] + (self.size[axis] - 1) * self.dilation[axis] + 1

    def _schedule(self, sch: s_tir.Schedule, gpu: Gpu) -> None:
        image = self.image
        dims = *(pair for pair in zip(image.shape, image.strides, strict=True) if pair[0] > 1), (self.output[3], 1)
        lanes = next((each for each in (LANES, 2) if is_aligned(Access(0, dims, image.start), each)), 1)
        vectors, widths = math.prod(self.output) // lanes, divisors(self.output[2], MAX_PIXELS)
        pixels = max(width for width in widths if width == 1 or vectors // width >= BUSY_THREADS * gpu.processors)

        batch, y, x, channel = sch.get_loops(sch.get_sblock("result"))
        x, pixel = sch.split(x, [None, choose(sch, widths, pixels)])
        vector, lane = sch.split(channel, [None, lanes])
        sch.reorder(vector, pixel)
        sch.unroll(pixel)
        in_vectors(sch, lane, min(lanes, self.lanes(self.store, self.output[3])))

        *tile, i, j = compute_in(sch, sums := sch.get_sblock("sums"), vector, "local")
        sch.reorder(i, j, *tile)
        is_short = self._span(1, widths[-1]) <= MAX_SPAN
        *_, column, lane = compute_in(sch, sch.get_sblock("padded"), i if is_short else tile[2], "local")
        for loop in (tile[2], column, *[j] * is_short, *[i] * (self.size[0] <= 3)):
            sch.unroll(loop)
        sch.vectorize(lane)
        sch.vectorize(tile[3])
        thread_each(sch, [batch, y, x, vector], vectors // pixels, gpu)
        sch.decompose_reduction(sums, i)
