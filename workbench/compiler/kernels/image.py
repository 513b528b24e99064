"""Where a sliding window reads: a channels-last image with virtual padding."""

from dataclasses import dataclass
from typing import Any

from tvm import tirx

from workbench.compiler.kernels.access import Index


@dataclass(frozen=True)
class Image:
    shape: tuple[int, ...]  # batch, height, width
    strides: tuple[int, ...]  # the same axes; channels are adjacent
    start: int
    padding: tuple[int, ...]  # top, left

    def inside(self, y: Index, x: Index) -> Any:
        y, x = y - self.padding[0], x - self.padding[1]
        return tirx.all(y >= 0, y < self.shape[1], x >= 0, x < self.shape[2])

    def address(self, batch: Index, y: Index, x: Index) -> Index:
        """The first channel of a pixel, given in padded coordinates."""
        return self._address(batch, y - self.padding[0], x - self.padding[1])

    def pixel_or_zero(self, data: Any, batch: Index, y: Index, x: Index, channel: Index, zero: int = 0) -> Any:
        """Loads the nearest pixel and masks it, which is cheaper than a branch."""
        row = tirx.max(tirx.min(y - self.padding[0], self.shape[1] - 1), 0)
        column = tirx.max(tirx.min(x - self.padding[1], self.shape[2] - 1), 0)
        # Inside the Select, TVM would drop the clamps as redundant and then read out of bounds.
        load = data[self._address(batch, row, column) + channel]
        pixel = tirx.Var("pixel", load.ty.dtype)
        return tirx.Let(pixel, load, tirx.Select(self.inside(y, x), pixel, tirx.const(zero, load.ty.dtype)))

    def _address(self, batch: Index, row: Index, column: Index) -> Index:
        return self.start + batch * self.strides[0] + row * self.strides[1] + column * self.strides[2]
