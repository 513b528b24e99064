"""A product with 8-bit weights that have a scale for each group. It is tiled as `Gemm` is, and sums in float32."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.compiler.kernels.access import Index
from workbench.compiler.kernels.cpu.gemm import Gemm, Word
from workbench.compiler.kernels.expressions import cast
from workbench.compiler.targets.cpu import Cpu

GROUP = 32  # the weights along the depth that share a scale


def in_groups(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Quantises a [depth, column] matrix to int8 [group, depth, column], with float16 scales [group, 1, column]."""
    groups = weights.reshape(-1, GROUP, weights.shape[1])
    scales = (np.abs(groups).max(axis=1, keepdims=True) / 127).astype("float16")
    steps = groups / np.where(scales > 0, scales, 1).astype("float32")
    return np.rint(steps, out=steps).clip(-127, 127).astype("int8"), scales


@dataclass(frozen=True)
class GroupedGemm(Gemm):
    """Operand 2 holds a scale for each group of weights, packed as [vector, group, lane]."""

    family = "grouped_dense"

    def spare_registers(self, cpu: Cpu) -> int:
        """Keeps some registers free for the scales."""
        return cpu.registers // 8

    def product(self, word: Word, buffers: Sequence[Any], packed: Index, lane: Index) -> Any:
        (weights, scales), lanes = buffers[1:3], self.columns.lanes
        scale = cast(scales[packed // GROUP * lanes + lane], "float32")
        return word(0) * (cast(weights[packed * lanes + lane], "float32") * scale)
