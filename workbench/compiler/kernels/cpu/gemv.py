"""One row times weights that come from memory, read in as many streams as suit the core."""

from dataclasses import dataclass

from tvm import tirx

from workbench.common.precisions import GROUP
from workbench.compiler.kernels.access import Index, extent, offset
from workbench.compiler.kernels.cpu.dots import DOT, GroupDot
from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.cpu.kernel import CpuKernel
from workbench.compiler.kernels.cpu.tiles import PREFETCH_STREAM, STREAM
from workbench.compiler.kernels.expressions import add_all
from workbench.compiler.kernels.forms import ProductForm
from workbench.compiler.kernels.kernel import ceil_div, divisors
from workbench.compiler.kernels.loop_writer import LoopWriter

AHEAD = 8192  # bytes to prefetch, over all streams. Only for weights in groups, since it slows float32
WAYS = 4  # independent partial sums, shared among the streams


@dataclass(frozen=True)
class Gemv(ProductForm, CpuKernel):
    """It computes `product` from the same packed operands. Its loops are written by hand, and need no schedule."""

    product: Gemm
    streams: int  # vectors of columns that are summed at once
    parallel: bool

    @property
    def family(self) -> str:
        return self.product.family

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return self.product.sizes

    @property
    def operand_bytes(self) -> list[int]:
        return self.product.operand_bytes

    def workload(self) -> tirx.PrimFunc:
        code, gemm, dot = LoopWriter(self.operands), self.product, self.product.dot
        depth, lanes, streams = extent(gemm.depth), gemm.columns.lanes, min(self.streams, gemm.columns.count)
        size, turns = divisors(depth, GROUP // dot.terms)[-1], ceil_div(gemm.columns.count, streams)
        ways, across = divisors(size, ceil_div(WAYS, streams))[-1], {STREAM: streams, "lane": lanes}
        ahead, marks = AHEAD // streams * isinstance(dot, GroupDot), {DOT: dot.name} if dot.emit else None

        batches, columns = extent(gemm.batch), gemm.columns

        def vector(stream: Index) -> Index:
            """Each stream has a run of the columns. The last run may overlap its neighbour."""
            return tirx.min(stream * turns, columns.count - turns) + job % turns

        with code.jobs("job", batches * turns, self.parallel) as job:
            batch = job // turns if batches > 1 else 0
            row, first = gemm.start + offset(gemm.batch, batch), gemm.matrix(code.buffers, batch) * columns.count
            sums, tile = code.allocate("sums", (ways, streams, lanes)), {"way": ways} | across
            code.fill(sums, tile)
            with (
                code.loop("part", depth // size, notes={PREFETCH_STREAM: ahead}) as part,
                code.register_tile({"step": size // ways} | tile, marks) as (step, way, stream, lane),
            ):
                at = part * size + step * ways + way
                start, packed = row + offset(gemm.depth, at), (first + vector(stream)) * depth + at
                term = gemm.product(lambda each: code.buffers[0][start + each], code.buffers, packed, lane)
                code.accumulate(sums, (way, stream, lane), term)
            with code.register_tile(across) as (stream, lane):
                place = batch, columns.element(vector(stream), lane)
                total = add_all(sums[way, stream, lane] for way in range(ways))
                code.emit(gemm.store.statement(code.buffers, place, (batches, columns.size), total))
        return code.function()
