"""A convolution whose vectors run along the rows of its image, so that it reads and writes PyTorch's own layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from workbench.compiler.kernels.access import Dims, Index, extent, offset
from workbench.compiler.kernels.blocks import Stages
from workbench.compiler.kernels.cpu import tiles
from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.kernel import Sketch
from workbench.compiler.targets.cpu import Cpu


@dataclass(frozen=True)
class PlanarConv(Gemm):
    """The product's rows are the filters, its columns are a row's pixels, and its batch is the rows of all images.

    Operand 0 holds the filters in row-major order. Operand 1 is the image, which `start`, `batch` and `taps` walk.
    """

    taps: Dims

    is_packed = False

    def workload(self) -> tirx.PrimFunc:
        stages, columns, filters = Stages(self.operands), self.columns, extent(self.rows)
        weights, image = stages.buffers[:2]

        def term(line: Index, row: Index, vector: Index, lane: Index, *taps: Index) -> Any:
            pixel = self.start + offset(self.batch, line) + columns.element(vector, lane)
            pixel += sum(tap * stride for tap, (_, stride) in zip(taps, self.taps, strict=True))
            return weights[offset(self.rows, tirx.min(row, filters - 1)) + sum(self.offsets(taps))] * image[pixel]

        def finish(line: Index, row: Index, vector: Index, lane: Index) -> Any:
            at, extents = (line, row, columns.element(vector, lane)), (extent(self.batch), filters, columns.size)
            return self.store.statement(stages.buffers, at, extents, sums[line, row, vector, lane])

        axes = {"batch": extent(self.batch), "row": filters} | columns.axes
        padded = axes | {"row": filters + tiles.MAX_ROWS, "vector": columns.count + tiles.MAX_VECTORS}
        sums = stages.reduce("sums", padded, {f"k{n}": size for n, (size, _) in enumerate(self.taps)}, term)
        stages.store("result", axes, finish)
        return stages.function()

    def sketches(self, cpu: Cpu) -> Sequence[Sketch]:
        return self.whole_sketches(cpu)
