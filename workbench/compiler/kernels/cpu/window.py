"""Depthwise convolution and pooling: a sliding window over each channel on its own."""

from dataclasses import dataclass

from tvm import s_tir, tirx

from workbench.compiler.graph.nodes import BYTES
from workbench.compiler.kernels.cpu.kernel import PARALLEL_WORK, CpuKernel, choose_block, compute_locally, even_block
from workbench.compiler.kernels.cpu.tiles import TILE
from workbench.compiler.kernels.forms import WindowForm
from workbench.compiler.kernels.kernel import as_register_tile, ceil_div, choose, compute_in
from workbench.compiler.symbolic import most, typical
from workbench.compiler.targets.cpu import Cpu

MAX_ROWS, MAX_PIXELS = 3, 10


@dataclass(frozen=True)
class Window(WindowForm, CpuKernel):
    @property
    def _typical(self) -> "Window":
        return typical(self, self.output[2], 2 * MAX_PIXELS)

    @property
    def tile_pixels(self) -> int:
        width = self._typical.output[2]
        return min(range(1, min(width, 8) + 1), key=lambda size: ceil_div(width, size) * (size + 2))

    def workload(self) -> tirx.PrimFunc:
        return self.workload_over(self.channels.axes, MAX_ROWS, MAX_PIXELS)  # so that an edge tile needs no branch

    def schedule(self, sch: s_tir.Schedule, cpu: Cpu) -> None:
        _, height, width = self._typical.output
        vectors = self.channels.count
        widths, pixels = range(1, min(width, MAX_PIXELS) + 1), self.tile_pixels
        tiles = ceil_div(width, pixels)
        # A block's padded input stays in the first two cache levels.
        vector_block, x_block, room = even_block(vectors, 8), tiles, 2 * cpu.l1_bytes
        if self.operands[0].dtype in BYTES and self.accumulator not in BYTES:  # widened, they are worth keeping in L1
            x_block, room = 1, 2 * cpu.l1_bytes // 3
        span = self.span(1, min(width, x_block * pixels))
        row_bytes = span * vector_block * min(self.channels.lanes, cpu.lanes) * 4 * self.stride[0]
        row_block = even_block(height, max(room // row_bytes, 2), cpu.threads if height > 14 else 1)
        if row_block == height:
            vector_block = even_block(vectors, 8, cpu.threads)

        batch, y, x, vector, lane = sch.get_loops(sch.get_sblock("result"))
        tile_rows = choose(sch, range(1, min(height, MAX_ROWS) + 1), 1)
        y_blocks, y_tile, y = sch.split(y, [None, choose_block(sch, height, row_block), tile_rows])
        x_blocks, x_tile, x = sch.split(x, [None, choose_block(sch, tiles, x_block), choose(sch, widths, pixels)])
        vector_blocks, vector = sch.split(vector, [None, choose_block(sch, vectors, vector_block)])
        sch.reorder(y_blocks, x_blocks, vector_blocks, y_tile, x_tile, vector, y, x)
        as_register_tile(sch, [y, x, lane])

        y, x, unit, lane, i, j = compute_locally(sch, "sums", vector, 6)
        sch.reorder(unit, i, j, y, x, lane)
        as_register_tile(sch, [*([i] if self.size[0] <= 3 else []), *([j] if self.size[1] <= 7 else []), y, x, lane])
        sch.vectorize(compute_in(sch, sch.get_sblock("padded"), vector_blocks)[-1])
        if cpu.threads > 1 and most(self.work) > PARALLEL_WORK:
            sch.parallel(sch.fuse(batch, y_blocks, x_blocks, vector_blocks))
        sch.decompose_reduction(sch.get_sblock("sums"), i)
        sch.annotate(vector, TILE, 1)
