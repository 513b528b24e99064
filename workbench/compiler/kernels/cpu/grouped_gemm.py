"""A product whose weights are stored in 8 bits, with a scale for each group of the depth. It sums in float32."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.compiler.kernels.access import Index
from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.expressions import cast
from workbench.compiler.targets.cpu import Cpu

GROUP = 32


def in_groups(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Quantise a [depth, column] matrix to int8 [group, depth, column], with float16 scales [group, 1, column]."""
    groups = weights.reshape(-1, GROUP, weights.shape[1])
    scales = (np.abs(groups).max(axis=1, keepdims=True) / 127).astype("float16")
    steps = groups / np.where(scales > 0, scales, 1).astype("float32")
    return np.rint(steps, out=steps).clip(-127, 127).astype("int8"), scales


@dataclass(frozen=True)
class GroupedGemm(Gemm):
    """Operand 2 holds the scales, packed as [vector, group, lane]."""

    @property
    def family(self) -> str:
        return "grouped_dense"

    def spare_registers(self, cpu: Cpu) -> int:
        """Keep some registers free for the scales."""
        return cpu.registers // 8

    def product(self, buffers: list[Any], source: Index, packed: Index, lane: Index) -> Any:
        (data, weights, scales), lanes = buffers[:3], self.columns.lanes
        scale = cast(scales[packed // GROUP * lanes + lane], "float32")
        return data[source] * (cast(weights[packed * lanes + lane], "float32") * scale)
