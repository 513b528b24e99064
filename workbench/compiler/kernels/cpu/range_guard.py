"""Keeps a NaN, an infinity or an outlier from spreading through Winograd's and Strassen's algorithms.

Both add up several rows of their data (the pixels of a tile, or two rows of a matrix) before they multiply, so every
output of a tile gets the rounding error of its largest row. A guard runs after such a kernel. It compares the sizes
of each tile's rows, and where they differ too much, it replaces the tile's outputs with the direct sum.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from tvm import tirx

from workbench.compiler.kernels.access import Index, coalesce, extent, offset
from workbench.compiler.kernels.blocks import Vectors
from workbench.compiler.kernels.cpu.kernel import CpuKernel
from workbench.compiler.kernels.cpu.strassen import PRODUCTS, Strassen, may_have_few
from workbench.compiler.kernels.cpu.winograd import Winograd
from workbench.compiler.kernels.expressions import cast
from workbench.compiler.kernels.kernel import Kernel, ceil_div
from workbench.compiler.kernels.loop_writer import INTO_L1, LoopWriter, prefetch
from workbench.compiler.symbolic import as_tir

# A row's size is its largest magnitude. Sizes are compared by their bits, which are ordered as the numbers are, put
# infinity and NaN last, and grow by a fixed step with each doubling.
MAGNITUDE_BITS, DOUBLING = 2**31 - 1, 2**23
# A tile's largest group of rows may be 2**5 times its smallest, whose outputs then have an error of about 1e-4 at most.
# Winograd's larger transforms start from a larger error, and get one doubling less.
MAX_DOUBLINGS, LARGE_TRANSFORM = 5, 7
BFLOAT16_DOUBLINGS = 3  # bfloat16 starts from a far larger error, and this keeps it within the tolerance
LARGEST_SIZE = int(np.float32(2.0**80).view("int32"))  # larger values could overflow in a transform
AHEAD = 320  # weights to prefetch along each stream
LEAST_INFLUENCE = 2.0**-20  # keeps that true for a channel whose weights are zero


class Survey(NamedTuple):
    """What a guard measures and compares. Every output of a tile depends on all the rows of some group."""

    rows: int
    length: Vectors  # of a row
    tiles: int
    groups: dict[str, int]  # the axes over a tile's groups of rows
    within: dict[str, int]  # the axes over a group's rows
    doublings: int  # by which the groups' sizes may differ
    shares: int = 1  # of a tile's outputs, for the threads


@dataclass(frozen=True)
class RangeGuard(CpuKernel):
    """Checks a fast kernel's inputs. It takes that kernel's operands, and corrects its result in place."""

    parallel: bool
    fast: Kernel  # the one that it guards

    family = "range_guard"

    @property
    def signature(self) -> str:
        return self.fast.signature

    @abstractmethod
    def survey(self) -> Survey: ...

    @abstractmethod
    def element(self, buffers: Sequence[Any], row: Index, place: Index) -> Any: ...

    @abstractmethod
    def member(self, tile: Index, *at: Index) -> Index:
        """Returns the number of a tile's row, given its indices along the survey's axes."""

    @abstractmethod
    def direct_sum(self, code: LoopWriter, tile: Index, share: Index) -> None:
        """Writes the loops that compute and store a tile's outputs."""

    def workload(self) -> tirx.PrimFunc:
        code, survey = LoopWriter(self.operands), self.survey()
        sizes = code.allocate("sizes", (survey.rows,), "int32", "global")
        with code.jobs("row", survey.rows, self.parallel) as row:
            code.assign(sizes, [row], self._measure(code, row, survey.length))
        with code.jobs("tile", survey.tiles * survey.shares, self.parallel) as job:
            tile, share = (job, 0) if survey.shares == 1 else (job // survey.shares, job % survey.shares)
            with code.when(self._is_spoilt(code, sizes, tile)):
                self.direct_sum(code, tile, share)
        return code.function()

    def _measure(self, code: LoopWriter, row: Index, depth: Vectors) -> Any:
        """Writes the loops that measure a row, and returns its size."""
        peaks = code.allocate("peaks", (depth.lanes,), "int32")
        code.fill(peaks, {"lane": depth.lanes})
        with code.loop("vector", depth.count) as vector, code.lanes(depth.lanes) as lane:
            value = self.element(code.buffers, row, depth.element(vector, lane))
            code.accumulate(peaks, [lane], tirx.reinterpret("int32", value) & MAGNITUDE_BITS, tirx.max)
        code.combine_lanes(peaks, depth.lanes, tirx.max)
        return peaks[0]

    def _is_spoilt(self, code: LoopWriter, sizes: Any, tile: Index) -> Any:
        """Writes the loops that compare a tile's rows, and returns the condition under which it needs a direct sum."""
        survey, (largest, smallest, current) = self.survey(), range(3)
        extremes = code.allocate("extremes", (3,), "int32")
        code.assign(extremes, [largest], 0)
        code.assign(extremes, [smallest], MAGNITUDE_BITS)
        with code.loops(survey.groups) as outer:
            code.assign(extremes, [current], 0)
            with code.loops(survey.within) as inner:
                code.accumulate(extremes, [current], sizes[self.member(tile, *outer, *inner)], tirx.max)
            code.accumulate(extremes, [largest], extremes[current], tirx.max)
            code.accumulate(extremes, [smallest], extremes[current], tirx.min)
        is_uneven = extremes[largest] - extremes[smallest] > survey.doublings * DOUBLING
        return tirx.any(is_uneven, extremes[largest] > LARGEST_SIZE)


@contextmanager
def _summed(
    code: LoopWriter,
    axes: dict[str, int],
    steps: Sequence[int],
    term: Callable[..., Any],
    before: Callable[..., None] = lambda *_: None,
) -> Iterator[Any]:
    """Sums `term(*steps, *axes)` in a register tile. The `with` block gets the indices and the value of each sum.

    Only the tile is unrolled, which keeps this rarely used code short.
    """
    rows, columns, lanes = axes.values()
    sums = code.allocate("sums", (rows, columns, lanes))
    code.fill(sums, axes)
    with code.loops({f"k{number}": size for number, size in enumerate(steps)}) as taps:
        before(*taps)
        with code.register_tile(axes) as at:
            code.accumulate(sums, at, term(*taps, *at))
    with code.loops({"row": rows, "column": columns}) as at, code.lanes(lanes) as lane:
        yield *at, lane, sums[*at, lane]


@dataclass(frozen=True)
class StrassenGuard(RangeGuard):
    """A tile is a pair of rows. The direct sum takes its weights from four of Strassen's seven matrices."""

    fast: Strassen

    @property
    def _takes_one_pair(self) -> bool:
        """Whether a call may have just one pair of rows, which it then computes by itself."""
        return may_have_few(extent(self.fast.rows))

    def survey(self) -> Survey:
        length = Vectors(self.fast.depth, self.fast.halves.lanes)
        shares = self.fast.halves.strips if self._takes_one_pair else 1
        return Survey(rows := extent(self.fast.rows), length, ceil_div(rows, 2), {"odd": 2}, {}, MAX_DOUBLINGS, shares)

    def element(self, buffers: Sequence[Any], row: Index, place: Index) -> Any:
        return buffers[0][self.fast.start + offset(self.fast.rows, row) + place]

    def member(self, tile: Index, *at: Index) -> Index:
        return tirx.min(2 * tile + at[0], extent(self.fast.rows) - 1)

    @property
    def flops(self) -> int:
        left = extent(self.fast.rows) - self.fast.own_rows - replace(self.fast, for_few_rows=True).own_rows
        return 2 * left * self.fast.columns * self.fast.depth if self._takes_one_pair else 0

    def _is_spoilt(self, code: LoopWriter, sizes: Any, tile: Index) -> Any:
        is_spoilt, rows = super()._is_spoilt(code, sizes, tile), extent(self.fast.rows)
        return tirx.any(is_spoilt, as_tir(rows) <= 2) if self._takes_one_pair else is_spoilt

    def direct_sum(self, code: LoopWriter, tile: Index, share: Index) -> None:
        halves, shape = self.fast.halves, (extent(self.fast.rows), self.fast.columns)

        def address(product: int, block: Index, k: Index) -> Index:
            start = (((share + strip) * halves.blocks + block) * PRODUCTS + product) * halves.vectors + vector
            return (start * halves.depth + k) * halves.lanes

        def fetch(block: Index, k: Index) -> None:
            for product in range(1, 5) if self._takes_one_pair else ():
                code.emit(prefetch(code.buffers[1], address(product, block, k) + AHEAD, INTO_L1))

        def term(block: Index, k: Index, odd: Index, half: Index, lane: Index) -> Any:
            def matrix(product: int) -> Any:
                return code.buffers[1][address(product, block, k) + lane]

            # Undoes rows 1 to 4 of `strassen.WEIGHTS`.
            upper = tirx.Select(half == 0, matrix(1), matrix(2) + matrix(4))
            lower = tirx.Select(half == 0, matrix(3) + matrix(1), matrix(4))
            row, place = self.member(tile, odd), 2 * block * halves.depth + k
            first, second = (self.element(code.buffers, row, at) for at in (place, place + halves.depth))
            return first * upper + second * lower

        with (
            code.loops({"strip": halves.strips // self.survey().shares, "vector": halves.vectors}) as (strip, vector),
            _summed(
                code, {"odd": 2, "half": 2, "lane": halves.lanes}, (halves.blocks, halves.depth), term, fetch
            ) as sums,
        ):
            odd, half, lane, total = sums
            at = self.member(tile, odd), ((2 * (share + strip) + half) * halves.vectors + vector) * halves.lanes + lane
            code.emit(self.fast.store.statement(code.buffers, at, shape, total))


def winograd_guard_weights(weights: np.ndarray, filters: Vectors) -> np.ndarray:
    """Operand 1 of a `WinogradGuard`: each channel's influence on the outputs, and then the weights.

    Those lie as [vector, y, x, channel, lane]. The influence weighs the channels when a pixel is measured: a channel
    of large values that has small weights must not hide an outlier in another channel.
    """
    norms = np.sqrt(np.einsum("fcyx,fcyx->c", weights, weights, dtype="float64"))
    influence = np.maximum(norms / (norms.max() or 1), LEAST_INFLUENCE)
    starts = np.minimum(np.arange(filters.count) * filters.lanes, filters.size - filters.lanes)
    packed = weights[starts[:, None] + np.arange(filters.lanes)].transpose(0, 3, 4, 2, 1)
    return np.concatenate([influence, packed], axis=None, dtype="float32")


@dataclass(frozen=True)
class WinogradGuard(RangeGuard):
    """A row is a pixel. Operand 1 is from `winograd_guard_weights`."""

    fast: Winograd
    is_masked: bool  # whether some filter leaves out a pixel of its window

    def survey(self) -> Survey:
        fast, (down, across), (height, width) = self.fast, self.fast.transforms, self._runs
        groups = {"down": ceil_div(down.size, height), "across": ceil_div(across.size, width)}
        doublings = MAX_DOUBLINGS - (max(down.size, across.size) >= LARGE_TRANSFORM)
        doublings = BFLOAT16_DOUBLINGS if fast.dot.terms > 1 else doublings
        pixels, tiles = math.prod(fast.image.shape), math.prod(fast.grid)
        return Survey(pixels, fast.channels, tiles, groups, {"y": height, "x": width}, doublings)

    def element(self, buffers: Sequence[Any], row: Index, place: Index) -> Any:
        image = self.fast.image
        pixel = image.start + offset(coalesce(zip(image.shape, image.strides, strict=True)), row)
        return cast(buffers[0][pixel + place], "float32") * buffers[1][place]

    @property
    def _runs(self) -> list[int]:
        """A group is half a window along each axis, so that each window holds a whole one."""
        return [1 if self.is_masked else ceil_div(each.taps, 2) for each in self.fast.transforms]

    def member(self, tile: Index, *at: Index) -> Index:
        (row, *corner), image = self.fast.corner(tile), self.fast.image
        for axis, size in enumerate(image.shape[1:]):
            step = tirx.min(at[axis] * self._runs[axis] + at[2 + axis], self.fast.transforms[axis].size - 1)
            # The nearest pixel stands in for the padding, whose zeros are no sign of an outlier.
            row = row * size + tirx.max(tirx.min(corner[axis] + step - image.padding[axis], size - 1), 0)
        return row

    def direct_sum(self, code: LoopWriter, tile: Index, share: Index) -> None:
        fast, (down, across), (batch, top, left) = self.fast, self.fast.transforms, self.fast.corner(tile)
        filters, channels, (_, height, width) = fast.filters, fast.channels.size, fast.output
        axes = {"x": across.outputs, "vector": min(filters.count, 2), "lane": filters.lanes}

        patch = code.allocate("patch", (down.size, across.size, channels), scope="global")
        pixels = {"y": down.size, "x": across.size, "vector": fast.channels.count}
        with code.loops(pixels) as (y, x, vector), code.lanes(fast.channels.lanes) as lane:
            channel = fast.channels.element(vector, lane)
            code.assign(patch, [y, x, channel], fast.pixel(code.buffers[0], batch, top + y, left + x, channel))

        def term(i: Index, j: Index, channel: Index, x: Index, vector: Index, lane: Index) -> Any:
            step = (((first + vector) * down.taps + i) * across.taps + j) * channels + channel
            return patch[y + i, x + j, channel] * code.buffers[1][channels + step * filters.lanes + lane]

        with (
            code.tiles("panel", filters.count, axes["vector"]) as first,
            code.loop("y", tirx.min(down.outputs, height - top)) as y,
            _summed(code, axes, (down.taps, across.taps, channels), term) as (x, vector, lane, total),
            code.when(left + x < width),
        ):
            at = (batch, top + y, tirx.min(left + x, width - 1), filters.element(first + vector, lane))
            code.emit(fast.store.statement(code.buffers, at, (*fast.output, filters.size), total))
