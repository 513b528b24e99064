"""Depthwise convolution and pooling: each thread slides a window along a few pixels of a few channels."""

import math
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from workbench.compiler.kernels.access import Access, Index
from workbench.compiler.kernels.blocks import Stages
from workbench.compiler.kernels.expressions import cast
from workbench.compiler.kernels.forms import WindowForm
from workbench.compiler.kernels.gpu.kernel import LANES, GpuKernel, compute_in, in_vectors, is_aligned, thread_each
from workbench.compiler.kernels.kernel import choose, divisors
from workbench.compiler.targets.gpu import Gpu

MAX_PIXELS = 4  # of a thread's results
MAX_SPAN = 16  # the pixels of a row that it holds in registers
BUSY_THREADS = 512  # for each multiprocessor


@dataclass(frozen=True)
class Window(WindowForm, GpuKernel):
    """For `depthwise`, operand 1 holds the weights, as [y, x, channel]."""

    def workload(self) -> tirx.PrimFunc:
        stages, dtype, channels = Stages(self.operands), self.accumulator, self.channels.size
        data, weights = stages.buffers[:2]

        def term(batch: Index, y: Index, x: Index, channel: Index, i: Index, j: Index) -> Any:
            pixel = padded[batch, *self.tap(y, x, i, j), channel]
            if self.kind != "depthwise":
                return pixel
            return pixel * cast(weights[(i * self.size[1] + j) * channels + channel], dtype)

        def finish(*at: Index) -> Any:
            return self.store.statement(stages.buffers, at, (*self.output, channels), cast(sums[at], "float32"))

        axes = dict(zip(("batch", "y", "x", "channel"), (*self.output, channels), strict=True))
        spans = {"y": self.span(0, axes["y"]), "x": self.span(1, axes["x"])}
        taps = {"i": self.size[0], "j": self.size[1]}
        padded = stages.compute("padded", axes | spans, lambda *at: self.padded_pixel(data, *at), dtype)
        sums = stages.reduce("sums", axes, taps, term, self.combine, self.identity, dtype)
        stages.store("result", axes, finish)
        return stages.function()

    def schedule(self, sch: s_tir.Schedule, gpu: Gpu) -> None:
        image, channels = self.image, self.channels.size
        dims = *(pair for pair in zip(image.shape, image.strides, strict=True) if pair[0] > 1), (channels, 1)
        lanes = next((each for each in (LANES, 2) if is_aligned(Access(0, dims, image.start), each)), 1)
        vectors, widths = math.prod(self.output) * channels // lanes, divisors(self.output[2], MAX_PIXELS)
        pixels = max(width for width in widths if width == 1 or vectors // width >= BUSY_THREADS * gpu.processors)

        batch, y, x, channel = sch.get_loops(sch.get_sblock("result"))
        x, pixel = sch.split(x, [None, choose(sch, widths, pixels)])
        vector, lane = sch.split(channel, [None, lanes])
        sch.reorder(vector, pixel)
        sch.unroll(pixel)
        in_vectors(sch, lane, min(lanes, self.lanes(self.store, channels)))

        *tile, i, j = compute_in(sch, sums := sch.get_sblock("sums"), vector, "local")
        sch.reorder(i, j, *tile)
        is_short = self.span(1, widths[-1]) <= MAX_SPAN
        *_, column, lane = compute_in(sch, sch.get_sblock("padded"), i if is_short else tile[2], "local")
        for loop in (tile[2], column, *([j] if is_short else []), *([i] if self.size[0] <= 3 else [])):
            sch.unroll(loop)
        sch.vectorize(lane)
        sch.vectorize(tile[3])
        thread_each(sch, [batch, y, x, vector], vectors // pixels, gpu)
        sch.decompose_reduction(sums, i)
