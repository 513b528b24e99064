"""One row times weights that come from memory. A core reads one stream faster than the several of a wide tile."""

from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from workbench.schedules.access import Index, extent
from workbench.schedules.blocks import Stages
from workbench.schedules.cpu.gemm import Gemm
from workbench.schedules.cpu.grouped_gemm import GROUP, GroupedGemm
from workbench.schedules.cpu.kernel import CpuKernel
from workbench.schedules.cpu.tiles import PREFETCH_STREAM
from workbench.schedules.expressions import cast
from workbench.schedules.kernel import divisors
from workbench.schedules.nests import loop, register_tile, with_buffer
from workbench.targets import Cpu

AHEAD = 4096  # bytes. For 8-bit weights alone: with float32 the hardware keeps up, and fetching ahead slows it
WAYS = 4  # sums in flight, each over every fourth step of the depth


@dataclass(frozen=True)
class Gemv(CpuKernel):
    """It takes the operands of `product` as they are packed. Its loops are written out."""

    product: Gemm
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
        ways, groups = divisors(size, WAYS)[-1], depth // size
        tile, zero = {"way": ways, "lane": lanes}, tirx.const(0, "float32")

        def column(vector: Index, totals: Any, sums: Any) -> list[Any]:
            def add(group: Index, step: Index, way: Index, lane: Index) -> Any:
                at = group * size + step * ways + way
                weight = cast(weights[(vector * depth + at) * lanes + lane], "float32")
                return tirx.BufferStore(
                    sums, sums[way, lane] + data[gemm.start + at * gemm.depth[-1][1]] * weight, [way, lane]
                )

            def gather(group: Index, lane: Index) -> Any:
                first, *others = (sums[way, lane] for way in range(ways))
                part = sum(others, first)
                part = part * cast(scales[(vector * groups + group) * lanes + lane], "float32") if is_grouped else part
                return tirx.BufferStore(totals, totals[lane] + part, [lane])

            def group(number: Index) -> list[Any]:
                return [
                    register_tile(tile, lambda *at: tirx.BufferStore(sums, zero, list(at))),
                    register_tile({"step": size // ways} | tile, add, number),
                    register_tile({"lane": lanes}, gather, number),
                ]

            def finish(lane: Index) -> Any:
                at, extents = [gemm.columns.element(vector, lane)], [gemm.columns.size]
                return gemm.store.statement(stages.buffers, at, extents, totals[lane])

            return [
                register_tile({"lane": lanes}, lambda lane: tirx.BufferStore(totals, zero, [lane])),
                loop("group", groups, group, notes={PREFETCH_STREAM: AHEAD * is_grouped}),
                register_tile({"lane": lanes}, finish),
            ]

        def with_sums(vector: Index) -> Any:
            return with_buffer(
                "totals",
                (lanes,),
                "local",
                lambda totals: with_buffer("sums", (ways, lanes), "local", lambda sums: column(vector, totals, sums)),
            )

        kind = tirx.ForKind.PARALLEL if self.parallel else tirx.ForKind.SERIAL
        stages.add(loop("vector", gemm.columns.count, with_sums, kind))
        return stages.function()

    def schedule(self, sch: s_tir.Schedule, cpu: Cpu) -> None:
        return
