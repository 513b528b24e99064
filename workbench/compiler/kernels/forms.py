"""The kernels that CPUs and GPUs both have. Each target's subclass adds the workload and the schedule."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from tvm import tirx

from workbench.compiler.kernels.access import Access, Image, Index
from workbench.compiler.kernels.blocks import Vectors
from workbench.compiler.kernels.expressions import Apply, Formula, Store, accesses, cast
from workbench.compiler.kernels.kernel import Kernel

COPY = "copy"


@dataclass(frozen=True)
class MapForm(Kernel):
    """Fills one or more parts of the output, each from an element-wise formula."""

    parts: tuple[tuple[Store, int], ...]  # each with its number of elements

    @property
    def family(self) -> str:
        return "elementwise" if any(isinstance(store.formula, Apply) for store, _ in self.parts) else COPY

    @property
    def signature(self) -> str:
        return str(self.result_size)

    @property
    def result_size(self) -> int:
        return sum(size for _, size in self.parts)

    @property
    def store(self) -> Store:
        """The store of a map that has only one part."""
        return self.parts[0][0]


@dataclass(frozen=True)
class ReductionForm(Kernel):
    """Reduces `source`, over (row, depth, column), to (row, column)."""

    kind: Literal["sum", "max"]
    source: Formula
    rows: int
    depth: int
    columns: int
    store: Store

    family = "reduction"

    @property
    def signature(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}"

    @property
    def result_size(self) -> int:
        return self.rows * self.columns


def reads_of(kernel: Any) -> list[tuple[Access, int]]:
    """Returns what a kernel's formulas read, each access with the number of points at which it is made."""
    reads = [(each, kernel.result_size) for each in accesses(kernel.store.formula)]
    if isinstance(kernel, ReductionForm):
        reads += [(each, kernel.result_size * kernel.depth) for each in accesses(kernel.source)]
    return reads


@dataclass(frozen=True)
class ProductForm(Kernel):
    """A matrix product or a convolution, by any algorithm."""

    @property
    @abstractmethod
    def sizes(self) -> tuple[int, int, int, int]:
        """The batch, rows, columns and depth of the direct algorithm."""

    @property
    def signature(self) -> str:
        return "x".join(map(str, self.sizes if self.sizes[0] > 1 else self.sizes[1:]))

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.sizes)

    @property
    def result_size(self) -> int:
        return math.prod(self.sizes[:3])


@dataclass(frozen=True)
class WindowForm(Kernel):
    """Depthwise convolution or pooling: a window slides over each channel on its own."""

    kind: Literal["depthwise", "max_pool", "sum_pool"]
    image: Image
    output: tuple[int, ...]  # batch, height, width
    channels: Vectors
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    store: Store
    accumulator: str
    zero: int  # of quantised data

    @property
    def family(self) -> str:
        return self.kind

    @property
    def signature(self) -> str:
        return f"{math.prod(self.output)}x{self.channels.size}x{math.prod(self.size)}"

    @property
    def flops(self) -> int:
        return 2 * self.work if self.kind == "depthwise" else 0

    @property
    def work(self) -> int:
        return math.prod(self.output) * self.channels.size * math.prod(self.size)

    @property
    def identity(self) -> float:
        if self.kind != "max_pool":
            return 0.0
        return int(np.iinfo(self.accumulator).min) if "int" in self.accumulator else -math.inf

    def combine(self, total: Any, term: Any) -> Any:
        return tirx.max(total, term) if self.kind == "max_pool" else tirx.Add(total, term)

    def span(self, axis: int, outputs: int) -> int:
        """Returns how many pixels this many outputs read along an axis."""
        return (outputs - 1) * self.stride[axis] + (self.size[axis] - 1) * self.dilation[axis] + 1

    def tap(self, y: Index, x: Index, i: Index, j: Index) -> tuple[Index, Index]:
        """Returns the row and column of the padded image that the output at (y, x) reads for its tap (i, j)."""
        return y * self.stride[0] + i * self.dilation[0], x * self.stride[1] + j * self.dilation[1]

    def padded_pixel(self, data: Any, batch: Index, y: Index, x: Index, channel: Index) -> Any:
        value = cast(data[self.image.address(batch, y, x) + channel], self.accumulator)
        value = value - tirx.const(self.zero, self.accumulator) if self.zero else value
        return tirx.if_then_else(self.image.inside(y, x), value, tirx.const(self.identity, self.accumulator))
