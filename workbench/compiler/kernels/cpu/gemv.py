"""One row times weights that come from memory, read in as many streams as suit the core."""

from dataclasses import dataclass
from typing import Any

from tvm import tirx

from workbench.compiler.kernels.access import Index, extent
from workbench.compiler.kernels.blocks import Stages
from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.cpu.grouped_gemm import GROUP, GroupedGemm
from workbench.compiler.kernels.cpu.kernel import CpuKernel
from workbench.compiler.kernels.cpu.tiles import PREFETCH_STREAM, STREAM
from workbench.compiler.kernels.expressions import cast
from workbench.compiler.kernels.kernel import ceil_div, divisors
from workbench.compiler.kernels.nests import loop, register_tile, with_buffer

AHEAD = 4096  # bytes to prefetch, over all streams. Only for 8-bit weights, since it slows float32
WAYS = 4  # independent partial sums, shared among the streams


@dataclass(frozen=True)
class Gemv(CpuKernel):
    """It computes `product` from the same packed operands. Its loops are written by hand, and need no schedule."""

    product: Gemm
    streams: int  # vectors of columns that are summed at once
    parallel: bool

    @property
    def family(self) -> str:
        return self.product.family

    @property
    def signature(self) -> str:
        return self.product.signature

    @property
    def flops(self) -> int:
        return self.product.flops

    def workload(self) -> tirx.PrimFunc:
        stages, gemm, is_grouped = Stages(self.operands), self.product, isinstance(self.product, GroupedGemm)
        (data, weights, scales), depth, lanes = stages.buffers[:3], extent(gemm.depth), gemm.columns.lanes
        size = divisors(depth, GROUP)[-1]
        streams = min(self.streams, gemm.columns.count)
        turns = ceil_div(gemm.columns.count, streams)
        ways, groups = divisors(size, ceil_div(WAYS, streams))[-1], depth // size
        across, zero = {STREAM: streams, "lane": lanes}, tirx.const(0, "float32")
        tile = {"way": ways} | across

        def columns(turn: Index, totals: Any, sums: Any) -> list[Any]:
            def vector(stream: Index) -> Index:
                """Each stream has a run of the columns. The last run may overlap its neighbour."""
                return tirx.min(stream * turns, gemm.columns.count - turns) + turn

            def add(group: Index, step: Index, way: Index, stream: Index, lane: Index) -> Any:
                at, own = group * size + step * ways + way, (way, stream, lane)
                weight = cast(weights[(vector(stream) * depth + at) * lanes + lane], "float32")
                return tirx.BufferStore(sums, sums[own] + data[gemm.start + at * gemm.depth[-1][1]] * weight, list(own))

            def gather(group: Index, stream: Index, lane: Index) -> Any:
                part, *others = (sums[way, stream, lane] for way in range(ways))
                part = sum(others, part)
                if is_grouped:
                    part *= cast(scales[(vector(stream) * groups + group) * lanes + lane], "float32")
                return tirx.BufferStore(totals, totals[stream, lane] + part, [stream, lane])

            def group(number: Index) -> list[Any]:
                return [
                    register_tile(tile, lambda *at: tirx.BufferStore(sums, zero, list(at))),
                    register_tile({"step": size // ways} | tile, add, number),
                    register_tile(across, gather, number),
                ]

            def finish(stream: Index, lane: Index) -> Any:
                at, extents = [gemm.columns.element(vector(stream), lane)], [gemm.columns.size]
                return gemm.store.statement(stages.buffers, at, extents, totals[stream, lane])

            return [
                register_tile(across, lambda *at: tirx.BufferStore(totals, zero, list(at))),
                loop("group", groups, group, notes={PREFETCH_STREAM: AHEAD // streams if is_grouped else 0}),
                register_tile(across, finish),
            ]

        def with_sums(turn: Index) -> Any:
            def with_totals(totals: Any) -> Any:
                return with_buffer("sums", (ways, streams, lanes), "local", lambda sums: columns(turn, totals, sums))

            return with_buffer("totals", (streams, lanes), "local", with_totals)

        kind = tirx.ForKind.PARALLEL if self.parallel else tirx.ForKind.SERIAL
        stages.add(loop("turn", turns, with_sums, kind))
        return stages.function()
