"""An operand of a product, read where it lies. A convolution's image is such a matrix, of pixels by taps."""

from dataclasses import dataclass
from typing import Any

from tvm import tirx

from workbench.compiler.kernels.access import Access, Dims, Index, extent, offset
from workbench.compiler.kernels.expressions import cast
from workbench.compiler.kernels.gpu.kernel import is_aligned


@dataclass(frozen=True)
class Coordinate:
    """Where an element lies along one axis of an image. Outside `size` is the padding."""

    start: int
    rows: Dims
    columns: Dims
    size: int


@dataclass(frozen=True)
class Matrix:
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
        """Zero in the padding, and past the matrix's edges, so that every tile is whole."""
        lanes = self.lanes(8)
        first = column // lanes * lanes  # the tests must not depend on the lane
        inside = [row < self.shape[0], first < self.shape[1]]
        for each in self.coordinates:
            at = each.start + offset(each.rows, row) + offset(each.columns, first)
            inside += [at >= 0, at < each.size]
        address = self.start + offset(self.batch, batch) + offset(self.rows, row) + offset(self.columns, first)
        return tirx.if_then_else(tirx.all(*inside), cast(buffer[address + column % lanes], dtype), tirx.const(0, dtype))
