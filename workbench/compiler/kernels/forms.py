"""The kernels that CPUs and GPUs both have. Each target's subclass adds its layout and its schedule."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from tvm import tirx

from workbench.compiler.kernels.access import Access, Image, Index
from workbench.compiler.kernels.blocks import Stages, Vectors
from workbench.compiler.kernels.expressions import Apply, Formula, Store, accesses, cast, widened
from workbench.compiler.kernels.kernel import Kernel

COPY = "copy"
# How each kind combines terms, and where it starts.
REDUCERS = {"sum": (tirx.Add, 0.0), "max": (tirx.max, -math.inf), "prod": (tirx.Mul, 1.0)}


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

    def add_part(self, stages: Stages, name: str, store: Store, size: int) -> None:
        """Adds the stage that fills one part. A subclass overrides this, or else `workload`."""
        raise NotImplementedError

    def workload(self) -> tirx.PrimFunc:
        stages = Stages(self.operands)
        for number, (store, size) in enumerate(self.parts):
            self.add_part(stages, f"part{number}", store, size)
        return stages.function()


@dataclass(frozen=True)
class ReductionForm(Kernel):
    """Reduces `source`, over (row, depth, column), to (row, column)."""

    kind: str  # a key of `REDUCERS`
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
        return "x".join(map(str, self.sizes if self.sizes[0] != 1 else self.sizes[1:]))

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.sizes)

    @property
    def result_size(self) -> int:
        return math.prod(self.sizes[:3])


@dataclass(frozen=True)
class WindowForm(Kernel):
    """Depthwise convolution or pooling: a window slides over each channel on its own.

    For `depthwise`, operand 1 holds the weights, packed as [vector, y, x, lane].
    """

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

    def weighted(self, value: Any, weights: Any, vector: Index, i: Index, j: Index, lane: Index) -> Any:
        if self.kind != "depthwise":
            return value
        address = ((vector * self.size[0] + i) * self.size[1] + j) * self.channels.lanes + lane
        return value * cast(weights[address], self.accumulator)

    def workload_over(self, channel_axes: dict[str, int], spare_rows: int = 0, spare_pixels: int = 0) -> tirx.PrimFunc:
        """The channels have axes for the vector and the lane, or just one if they are all in a single vector."""
        stages, channels, dtype = Stages(self.operands), self.channels, self.accumulator
        data, weights = stages.buffers[:2]
        batches, height, width = self.output

        def vector_and_lane(place: Sequence[Index]) -> Sequence[Index]:
            return place if len(place) == 2 else (0, *place)

        def pixel(batch: Index, y: Index, x: Index, *place: Index) -> Any:
            value = cast(data[self.image.address(batch, y, x) + channels.element(*vector_and_lane(place))], dtype)
            value = value - tirx.const(self.zero, dtype) if self.zero else value
            return tirx.if_then_else(self.image.inside(y, x), value, tirx.const(self.identity, dtype))

        def term(*at: Index) -> Any:
            batch, y, x, *place, i, j = at
            vector, lane = vector_and_lane(place)
            return self.weighted(padded[batch, *self.tap(y, x, i, j), *place], weights, vector, i, j, lane)

        def finish(*at: Index) -> Any:
            place = (*at[:3], channels.element(*vector_and_lane(at[3:])))
            return self.store.statement(stages.buffers, place, (*self.output, channels.size), widened(sums[at]))

        axes = {"batch": batches, "y": height, "x": width} | channel_axes
        rows, pixels = height + spare_rows, width + spare_pixels
        padded = stages.compute("padded", axes | {"y": self.span(0, rows), "x": self.span(1, pixels)}, pixel, dtype)
        over = {"i": self.size[0], "j": self.size[1]}
        sums = stages.reduce("sums", axes | {"y": rows, "x": pixels}, over, term, self.combine, self.identity, dtype)
        stages.store("result", axes, finish)
        return stages.function()
