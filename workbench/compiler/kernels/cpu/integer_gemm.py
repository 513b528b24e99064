"""Products with 8-bit weights: exact ones of 8-bit data, and ones in float32. Both are tiled as `Gemm` is."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from workbench.compiler.kernels.access import Index, extent
from workbench.compiler.kernels.cpu.dots import DOT, WORD, Dot
from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.expressions import add_all, cast
from workbench.compiler.targets.cpu import Cpu

INTEGER = "int8_"  # before the names of `IntegerGemm`'s families
GROUP = 32  # the weights along the depth that share a scale in a `GroupedGemm`


@dataclass(frozen=True)
class IntegerGemm(Gemm):
    """Sums products of bytes exactly, in 32 bits.

    Its depth counts words of four bytes. Where a run of data ends within a word, the other weights are zero.
    """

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
        return add_all(
            cast(data[source + byte], "int32")
            * cast(weights[packed * lanes * WORD + self.dot.offset(byte, lane, lanes)], "int32")
            for byte in range(WORD)
        )

    def spare_registers(self, cpu: Cpu) -> int:
        return self.dot.spare_registers


def in_groups(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Quantises a [depth, column] matrix to int8 [group, depth, column], with float16 scales [group, 1, column]."""
    groups = weights.reshape(-1, GROUP, weights.shape[1])
    scales = (np.abs(groups).max(axis=1, keepdims=True) / 127).astype("float16")
    steps = groups / np.where(scales > 0, scales, 1).astype("float32")
    return np.rint(steps, out=steps).clip(-127, 127).astype("int8"), scales


@dataclass(frozen=True)
class GroupedGemm(Gemm):
    """Sums in float32. Operand 2 holds a scale for each group of weights, packed as [vector, group, lane]."""

    family = "grouped_dense"

    def spare_registers(self, cpu: Cpu) -> int:
        """Keeps some registers free for the scales."""
        return cpu.registers // 8

    def product(self, buffers: list[Any], source: Index, packed: Index, lane: Index) -> Any:
        (data, weights, scales), lanes = buffers[:3], self.columns.lanes
        scale = cast(scales[packed // GROUP * lanes + lane], "float32")
        return data[source] * (cast(weights[packed * lanes + lane], "float32") * scale)
