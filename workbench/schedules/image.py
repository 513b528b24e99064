"""Where a sliding window reads: a channels-last image with virtual padding."""

from dataclasses import dataclass
from typing import Any

from tvm import tirx

from workbench.schedules.access import Index


@dataclass(frozen=True)
class Image:
    shape: tuple[int, ...]  # batch, height, width
    strides: tuple[int, ...]  # the same axes; channels are adjacent
    start: int
    padding: tuple[int, ...]  # top, left

    def inside(self, y: Index, x: Index) -> Any:
        y, x = y - self.padding[0], x - self.padding[1]
        return tirx.all(y >= 0, y < self.shape[1], x >= 0, x < self.shape[2])

    def address(self, batch: Index, y: Index, x: Index, clamp: bool = False) -> Index:
        """The first channel of a pixel, given in padded coordinates."""
        y, x = y - self.padding[0], x - self.padding[1]
        if clamp:
            y, x = tirx.max(tirx.min(y, self.shape[1] - 1), 0), tirx.max(tirx.min(x, self.shape[2] - 1), 0)
        return self.start + batch * self.strides[0] + y * self.strides[1] + x * self.strides[2]
