"""Strided addressing. Kernels take flat buffers, so reshapes, transposes and slices cost nothing."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from workbench.common.precisions import BFLOAT16
from workbench.compiler.symbolic import as_tir, is_fixed, magnitude

Dims = tuple[tuple[int, int], ...]  # (size, stride) pairs, outermost first
Index = Any  # an int or a TIR integer expression


def coalesce(dims: Iterable[tuple[int, int]]) -> Dims:
    """Returns the fewest dimensions that visit the same addresses in the same order."""
    merged: list[tuple[int, int]] = []
    for size, stride in dims:
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        else:
            merged.append((size, stride))
    return tuple(merged)


def extent(dims: Dims) -> int:
    return math.prod(size for size, _ in dims)


def regroup(dims: Dims, extents: Sequence[int]) -> list[Dims] | None:
    """Cuts `dims` into one group per extent. Returns None where an extent straddles a dimension unevenly."""
    remaining, groups = list(dims), []
    for wanted in reversed(extents):
        group: Dims = ()
        while wanted != 1:
            if not remaining:
                return None
            size, stride = remaining.pop()
            taken = min(size, wanted, key=magnitude)
            if size % taken or wanted % taken:
                return None
            if taken != size:
                remaining.append((size // taken, stride * taken))
            group, wanted = ((taken, stride), *group), wanted // taken
        groups.append(group)
    return None if remaining and not is_fixed(*extents, extent(dims)) else groups[::-1]


def offset(dims: Dims, index: Index) -> Index:
    """The address of the `index`th element."""
    total = 0
    for position, (size, stride) in enumerate(dims):
        step = index // extent(dims[position + 1 :])
        total += (step % size if position else step) * stride
    return total


def from_bfloat16(value: Any) -> Any:
    """Widens a number or a vector to float32, whose upper half it is."""
    suffix = str(value.ty.dtype).removeprefix(BFLOAT16)
    bits = tirx.Cast("uint32" + suffix, tirx.reinterpret("uint16" + suffix, value))
    return tirx.reinterpret("float32" + suffix, bits << tirx.const(16, "uint32"))


@dataclass(frozen=True)
class Access:
    """A walk over one of a kernel's operands, in the order of the kernel's own iteration space."""

    operand: int
    dims: Dims
    start: int = 0

    def address(self, indices: Sequence[Index], extents: Sequence[int]) -> Index:
        if (groups := regroup(self.dims, extents)) is not None:
            return as_tir(self.start + sum(offset(*pair) for pair in zip(groups, indices, strict=True)))
        flat = 0
        for index, size in zip(indices, extents, strict=True):
            flat = flat * size + index
        return as_tir(self.start + offset(self.dims, flat))


@dataclass(frozen=True)
class Image:
    """A channels-last image with virtual padding, as a sliding window reads it."""

    shape: tuple[int, ...]  # batch, height, width
    strides: tuple[int, ...]  # the same axes; channels are adjacent
    start: int
    padding: tuple[int, ...]  # top, left

    def inside(self, y: Index, x: Index) -> Any:
        y, x = y - self.padding[0], x - self.padding[1]
        return tirx.all(y >= 0, y < self.shape[1], x >= 0, x < self.shape[2])

    def address(self, batch: Index, y: Index, x: Index) -> Index:
        """Returns the address of a pixel's first channel. The coordinates include the padding."""
        return self._address(batch, y - self.padding[0], x - self.padding[1])

    def pixel_or_zero(self, data: Any, batch: Index, y: Index, x: Index, channel: Index, zero: int) -> Any:
        """Loads the nearest pixel and masks it, which is cheaper than a branch."""
        row = tirx.max(tirx.min(y - self.padding[0], self.shape[1] - 1), 0)
        column = tirx.max(tirx.min(x - self.padding[1], self.shape[2] - 1), 0)
        # Inside the Select, TVM would drop the clamps as redundant and then read out of bounds.
        load = data[self._address(batch, row, column) + channel]
        # Stock TVM, which builds the tuner's reference, would take a cast inside a Let for one from an integer.
        load = from_bfloat16(load) if str(load.ty.dtype) == BFLOAT16 else load
        pixel = tirx.Var("pixel", load.ty.dtype)
        return tirx.Let(pixel, load, tirx.Select(self.inside(y, x), pixel, tirx.const(zero, load.ty.dtype)))

    def _address(self, batch: Index, row: Index, column: Index) -> Index:
        return self.start + batch * self.strides[0] + row * self.strides[1] + column * self.strides[2]
