"""Depthwise convolution and pooling: each thread slides a window along a few pixels of a few channels."""

import math
from dataclasses import dataclass, replace

from tvm import s_tir, tirx

from workbench.compiler.kernels.access import Access
from workbench.compiler.kernels.blocks import Vectors
from workbench.compiler.kernels.forms import WindowForm
from workbench.compiler.kernels.gpu.kernel import LANES, GpuKernel, is_aligned, thread_each
from workbench.compiler.kernels.kernel import as_register_tile, choose, compute_in, divisors
from workbench.compiler.symbolic import usual
from workbench.compiler.targets.gpu import Gpu

MAX_PIXELS = 4  # of a thread's results
MAX_SPAN = 16  # the pixels of a row that it holds in registers
BUSY_THREADS = 512  # for each multiprocessor


@dataclass(frozen=True)
class Window(WindowForm, GpuKernel):
    def workload(self) -> tirx.PrimFunc:
        """The channels are laid out as one vector, and the schedule picks the width of a thread's share."""
        channels = self.channels.size
        return replace(self, channels=Vectors(channels, channels)).workload_over({"channel": channels})

    def schedule(self, sch: s_tir.Schedule, gpu: Gpu) -> None:
        image, channels = self.image, self.channels.size
        dims = *(pair for pair in zip(image.shape, image.strides, strict=True) if pair[0] != 1), (channels, 1)
        lanes = next((each for each in (LANES, 2) if is_aligned(Access(0, dims, image.start), each)), 1)
        vectors, widths = math.prod(self.output) * channels // lanes, divisors(self.output[2], MAX_PIXELS)
        pixels = max(
            width for width in widths if width == 1 or usual(vectors) // width >= BUSY_THREADS * gpu.processors
        )

        batch, y, x, channel = sch.get_loops(sch.get_sblock("result"))
        x, pixel = sch.split(x, [None, choose(sch, widths, pixels)])
        vector, lane = sch.split(channel, [None, lanes])
        sch.reorder(vector, pixel)
        sch.unroll(pixel)
        as_register_tile(sch, sch.split(lane, [None, min(lanes, self.lanes(self.store, channels))]))

        *tile, i, j = compute_in(sch, sums := sch.get_sblock("sums"), vector, "local")
        sch.reorder(i, j, *tile)
        is_short = self.span(1, widths[-1]) <= MAX_SPAN
        *_, column, lane = compute_in(sch, sch.get_sblock("padded"), i if is_short else tile[2], "local")
        as_register_tile(sch, [tile[2], column, *([j] if is_short else []), *([i] if self.size[0] <= 3 else []), lane])
        sch.vectorize(tile[3])
        thread_each(sch, [batch, y, x, vector], vectors // pixels, gpu)
        sch.decompose_reduction(sums, i)
