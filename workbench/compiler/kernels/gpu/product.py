"""The operands and the default tiles of a GPU's matrix product.

The tiles come from a rough model of a multiprocessor, and a search measures the others.
"""

import itertools
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from workbench.compiler.kernels.access import Access, Dims, Index, extent, offset
from workbench.compiler.kernels.expressions import cast
from workbench.compiler.kernels.gpu.kernel import is_aligned, power_of_two, powers_of_two
from workbench.compiler.kernels.kernel import ceil_div, divisors
from workbench.compiler.symbolic import is_fixed, typical
from workbench.compiler.targets.gpu import Gpu

MAX_SIDE, MAX_STEP = 128, 32  # of a block's tile, and of the depth that it stages at once
MIN_SIDE = 32  # below this, a tile saves too little traffic
FRAGMENT = 16  # the side of a tensor core's tile
# In a cycle: multiply-adds without and with tensor cores, and bytes from L2. Then cycles of a fetch and of a launch.
PRODUCTS, TENSOR_PRODUCTS, BYTES = 96, 512, 32
FETCH_CYCLES, LAUNCH_CYCLES = 600, 4000
RESIDENT_BLOCKS = 4


@dataclass(frozen=True)
class Product:
    batch: int
    rows: int
    columns: int
    depth: int
    is_half: bool

    @property
    def largest(self) -> tuple[int, ...]:
        """The rows, columns and depth of the largest tile. Each smaller one divides it."""
        sizes = zip((self.rows, self.columns, self.depth), (1, 4, 4), (MAX_SIDE, MAX_SIDE, MAX_STEP), strict=True)
        return tuple(min(max(power_of_two(size), least), most) for size, least, most in sizes)

    @property
    def padded(self) -> tuple[int, ...]:
        """Whole tiles. Rows and columns that vary get a spare one, or TVM cannot prove that they suffice."""
        sizes = list(zip((self.rows, self.columns, self.depth), self.largest, strict=True))
        whole = [ceil_div(size, step) * step for size, step in sizes]
        return *(
            each if is_fixed(size) else size + step for each, (size, step) in zip(whole, sizes[:2], strict=False)
        ), whole[2]

    def fits_tensor_cores(self, gpu: Gpu) -> bool:
        return gpu.has_tensor_cores and self.is_half and min(self.largest) >= FRAGMENT

    def ranked_parts(self, gpu: Gpu) -> list[int]:
        """Returns the numbers of parts into which the depth may be split, the most promising first."""
        if not is_fixed(self.batch, self.rows, self.columns, self.depth):
            return [1]  # the partial sums would need memory of their own for each size
        counts = divisors(self.padded[2] // self.largest[2], 64)
        return sorted(counts, key=lambda parts: self._cycles(self.best_tile(parts, gpu), parts, gpu))

    def best_tile(self, parts: int, gpu: Gpu) -> tuple[int, int]:
        """Returns the rows and columns of the fastest tile for a block."""
        # A thread's share of a wider tile would not fit its registers.
        most = 64 if self.fits_tensor_cores(gpu) or gpu.shared_bytes < 2 * MAX_SIDE * MAX_STEP * 4 else MAX_SIDE, 64
        heights, widths = (powers_of_two(MIN_SIDE, size) for size in map(min, self.largest, most))
        return min(itertools.product(heights, widths), key=lambda tile: self._cycles(tile, parts, gpu))

    def _cycles(self, tile: tuple[int, int], parts: int, gpu: Gpu) -> float:
        if (like := typical(self)) is not self:
            return like._cycles(tile, parts, gpu)
        rows, columns = tile
        blocks = self.batch * ceil_div(self.rows, rows) * ceil_div(self.columns, columns) * parts
        turns, depth = ceil_div(blocks, gpu.processors), self.padded[2] // parts
        products = rows * columns / (TENSOR_PRODUCTS if self.fits_tensor_cores(gpu) else PRODUCTS)
        busy = turns * depth * (products + (rows + columns) * (2 if self.is_half else 4) / BYTES)
        waiting = ceil_div(turns, RESIDENT_BLOCKS) * depth / self.largest[2] * FETCH_CYCLES
        partial_bytes = 8 * parts * self.batch * self.rows * self.columns
        return busy + waiting + (parts > 1) * (LAUNCH_CYCLES + partial_bytes / (BYTES * gpu.processors))


@dataclass(frozen=True)
class Coordinate:
    """Where an element lies along one axis of an image. Outside `size` is the padding."""

    start: int
    rows: Dims
    columns: Dims
    size: int


@dataclass(frozen=True)
class Matrix:
    """An operand that is read in place. A convolution's image is such a matrix, of pixels by taps."""

    start: int
    batch: Dims
    rows: Dims
    columns: Dims
    coordinates: tuple[Coordinate, ...] = ()

    @property
    def shape(self) -> tuple[int, int]:
        return extent(self.rows), extent(self.columns)

    @property
    def is_transposed(self) -> bool:
        """Whether neighbours in memory are in one column."""
        return [bool(dims) and dims[-1][1] == 1 for dims in (self.rows, self.columns)] == [True, False]

    def lanes(self, most: int) -> int:
        """The widest vectors in which a row can be read."""
        walk = Access(0, (*self.batch, *self.rows, *(self.columns or [(1, 1)])), self.start)
        # A vector lies wholly in the padding, or wholly outside it.
        runs = [size if stride == 0 else 1 for each in self.coordinates for size, stride in each.columns[-1:]]
        fitting = (lanes for lanes in (8, 4, 2) if is_aligned(walk, lanes) and not any(run % lanes for run in runs))
        return next((lanes for lanes in fitting if lanes <= most), 1)

    def element(self, buffer: Any, dtype: str, batch: Index, row: Index, column: Index) -> Any:
        """Loads an element, or gives zero in the padding and past the matrix's edges, so that every tile is whole."""
        lanes = self.lanes(8)
        first = column // lanes * lanes  # the tests must not depend on the lane
        inside = [row < self.shape[0], first < self.shape[1]]
        for each in self.coordinates:
            at = each.start + offset(each.rows, row) + offset(each.columns, first)
            inside += [at >= 0, at < each.size]
        address = self.start + offset(self.batch, batch) + offset(self.rows, row) + offset(self.columns, first)
        return tirx.if_then_else(tirx.all(*inside), cast(buffer[address + column % lanes], dtype), tirx.const(0, dtype))
