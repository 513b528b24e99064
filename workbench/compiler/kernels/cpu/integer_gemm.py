"""The product of 8-bit data and weights, with exact 32-bit sums. It is tiled as a float32 product is."""

from dataclasses import dataclass
from typing import Any

from tvm import tirx

from workbench.compiler.kernels.access import Index, extent
from workbench.compiler.kernels.cpu.dots import DOT, WORD, Dot
from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.expressions import cast
from workbench.compiler.targets.cpu import Cpu

INTEGER = "int8_"  # before the names of its families


@dataclass(frozen=True)
class IntegerGemm(Gemm):
    """Its depth counts words of four bytes. Where a run of data ends within a word, the other weights are zero."""

    dot: Dot
    terms: int  # in each sum

    @property
    def family(self) -> str:
        return INTEGER + self.kind

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return extent(self.batch), extent(self.rows), self.columns.size, self.terms

    @property
    def executed_flops(self) -> int:
        return 2 * self.result_size * extent(self.depth) * WORD

    def workload(self) -> tirx.PrimFunc:
        return super().workload().with_attr(DOT, self.dot.name)

    def product(self, buffers: list[Any], source: Index, packed: Index, lane: Index) -> Any:
        (data, weights), lanes = buffers[:2], self.columns.lanes
        first, *others = (
            cast(data[source + byte], "int32")
            * cast(weights[packed * lanes * WORD + self.dot.offset(byte, lane, lanes)], "int32")
            for byte in range(WORD)
        )
        return sum(others, first)

    def spare_registers(self, cpu: Cpu) -> int:
        return self.dot.spare_registers
