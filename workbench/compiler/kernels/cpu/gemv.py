"""One row times weights that come from memory, read in as many streams as suit the core."""

from dataclasses import dataclass

from tvm import tirx

from workbench.compiler.kernels.access import Index, extent
from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.cpu.grouped_gemm import GROUP, GroupedGemm
from workbench.compiler.kernels.cpu.kernel import CpuKernel
from workbench.compiler.kernels.cpu.tiles import PREFETCH_STREAM, STREAM
from workbench.compiler.kernels.expressions import add_all, cast
from workbench.compiler.kernels.forms import ProductForm
from workbench.compiler.kernels.kernel import ceil_div, divisors
from workbench.compiler.kernels.loop_writer import LoopWriter

AHEAD = 4096  # bytes to prefetch, over all streams. Only for 8-bit weights, since it slows float32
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

    def workload(self) -> tirx.PrimFunc:
        code, gemm, is_grouped = LoopWriter(self.operands), self.product, isinstance(self.product, GroupedGemm)
        (data, weights, scales), depth, lanes = code.buffers[:3], extent(gemm.depth), gemm.columns.lanes
        size = divisors(depth, GROUP)[-1]
        streams = min(self.streams, gemm.columns.count)
        turns = ceil_div(gemm.columns.count, streams)
        ways, groups = divisors(size, ceil_div(WAYS, streams))[-1], depth // size
        across = {STREAM: streams, "lane": lanes}

        def vector(stream: Index) -> Index:
            """Each stream has a run of the columns. The last run may overlap its neighbour."""
            return tirx.min(stream * turns, gemm.columns.count - turns) + turn

        with code.jobs("turn", turns, self.parallel) as turn:
            totals, sums = code.allocate("totals", (streams, lanes)), code.allocate("sums", (ways, streams, lanes))
            code.fill(totals, across)
            with code.loop("group", groups, notes={PREFETCH_STREAM: AHEAD // streams if is_grouped else 0}) as group:
                code.fill(sums, {"way": ways} | across)
                with code.register_tile({"step": size // ways, "way": ways} | across) as (step, way, stream, lane):
                    at = group * size + step * ways + way
                    weight = cast(weights[(vector(stream) * depth + at) * lanes + lane], "float32")
                    code.accumulate(sums, (way, stream, lane), data[gemm.start + at * gemm.depth[-1][1]] * weight)
                with code.register_tile(across) as (stream, lane):
                    part = add_all(sums[way, stream, lane] for way in range(ways))
                    if is_grouped:
                        part *= cast(scales[(vector(stream) * groups + group) * lanes + lane], "float32")
                    code.accumulate(totals, (stream, lane), part)
            with code.register_tile(across) as (stream, lane):
                column = gemm.columns.element(vector(stream), lane)
                code.emit(gemm.store.statement(code.buffers, [column], [gemm.columns.size], totals[stream, lane]))
        return code.function()
