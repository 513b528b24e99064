"""Keeps a NaN, an infinity or an outlier from spreading through Winograd's and Strassen's algorithms.

Both add up several rows of their data (the pixels of a tile, or two rows of a matrix) before they multiply, so every
output of a tile gets the rounding error of its largest row. A guard runs after such a kernel. It compares the sizes
of each tile's rows, and where they differ too much, it replaces the tile's outputs with the direct sum.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from workbench.compiler.kernels.access import Index, coalesce, extent, offset
from workbench.compiler.kernels.blocks import Stages, Vectors
from workbench.compiler.kernels.cpu.kernel import CpuKernel
from workbench.compiler.kernels.cpu.strassen import PRODUCTS, Strassen
from workbench.compiler.kernels.cpu.winograd import Winograd
from workbench.compiler.kernels.kernel import Kernel, ceil_div
from workbench.compiler.kernels.nests import loop, loops, register_tile, tiles, when, with_buffer

# A row's size is its largest magnitude. Sizes are compared by their bits, which are ordered as the numbers are, put
# infinity and NaN last, and grow by a fixed step with each doubling.
MAGNITUDE_BITS, DOUBLING = 2**31 - 1, 2**23
# A tile's largest group of rows may be 2**5 times its smallest, whose outputs then have an error of about 1e-4 at most.
# Winograd's larger transforms start from a larger error, and get one doubling less.
MAX_DOUBLINGS, LARGE_TRANSFORM = 5, 7
LARGEST_SIZE = int(np.float32(2.0**80).view("int32"))  # larger values could overflow in a transform
LEAST_INFLUENCE = 2.0**-20  # keeps that true for a channel whose weights are zero


@dataclass(frozen=True)
class RangeGuard(CpuKernel):
    """Checks a fast kernel's inputs. It takes that kernel's operands, and corrects its result in place."""

    parallel: bool
    fast: Kernel  # the one that it guards

    family = "range_guard"

    @property
    def signature(self) -> str:
        return self.fast.signature

    @property
    def doublings(self) -> int:
        return MAX_DOUBLINGS

    @property
    @abstractmethod
    def counts(self) -> tuple[int, int]:
        """The numbers of rows and of tiles."""

    @property
    @abstractmethod
    def depth(self) -> Vectors:
        """The length of a row."""

    @abstractmethod
    def element(self, buffers: Sequence[Any], row: Index, place: Index) -> Any: ...

    @property
    @abstractmethod
    def groups(self) -> tuple[dict[str, int], dict[str, int]]:
        """The axes over a tile's groups of rows, and within one. Every output depends on all of some group."""

    @abstractmethod
    def member(self, tile: Index, *at: Index) -> Index:
        """Returns the number of a tile's row, given its indices along the axes of `groups`."""

    @abstractmethod
    def direct_sum(self, buffers: Sequence[Any], tile: Index) -> Any:
        """The statement that computes and stores a tile's outputs."""

    def workload(self) -> tirx.PrimFunc:
        stages, (rows, tile_count) = Stages(self.operands), self.counts
        kind = tirx.ForKind.PARALLEL if self.parallel else tirx.ForKind.SERIAL

        def test(sizes: Any, tile: Index) -> Any:
            body = functools.partial(self._test, stages.buffers, sizes, tile)
            return with_buffer("extremes", (3,), "local", body, "int32")

        def both(sizes: Any) -> list[Any]:
            return [
                loop("row", rows, lambda row: self._measure(stages.buffers, sizes, row), kind),
                loop("tile", tile_count, lambda tile: test(sizes, tile), kind),
            ]

        stages.add(with_buffer("sizes", (rows,), "global", both, "int32"))
        return stages.function()

    def _test(self, buffers: Sequence[Any], sizes: Any, tile: Index, extremes: Any) -> list[Any]:
        (over, within), (largest, smallest, current) = self.groups, range(3)

        def keep(place: int, extreme: Callable[..., Any], value: Any) -> Any:
            return tirx.BufferStore(extremes, extreme(extremes[place], value), [place])

        def group(*outer: Index) -> list[Any]:
            return [
                tirx.BufferStore(extremes, 0, [current]),
                loops(within, lambda *inner: keep(current, tirx.max, sizes[self.member(tile, *outer, *inner)])),
                keep(largest, tirx.max, extremes[current]),
                keep(smallest, tirx.min, extremes[current]),
            ]

        is_uneven = extremes[largest] - extremes[smallest] > self.doublings * DOUBLING
        return [
            tirx.BufferStore(extremes, 0, [largest]),
            tirx.BufferStore(extremes, MAGNITUDE_BITS, [smallest]),
            loops(over, group),
            when(tirx.any(is_uneven, extremes[largest] > LARGEST_SIZE), self.direct_sum(buffers, tile)),
        ]

    def _measure(self, buffers: Sequence[Any], sizes: Any, row: Index) -> Any:
        depth = self.depth

        def body(peaks: Any) -> list[Any]:
            def grow(lanes: int, value: Callable[[Index], Any]) -> Any:
                return register_tile(
                    {"lane": lanes}, lambda lane: tirx.BufferStore(peaks, tirx.max(peaks[lane], value(lane)), [lane])
                )

            def magnitude(vector: Index, lane: Index) -> Any:
                value = self.element(buffers, row, depth.element(vector, lane))
                return tirx.reinterpret("int32", value) & MAGNITUDE_BITS

            halves = [depth.lanes >> step for step in range(1, depth.lanes.bit_length())]
            return [
                register_tile({"lane": depth.lanes}, lambda lane: tirx.BufferStore(peaks, 0, [lane])),
                loop("vector", depth.count, lambda vector: grow(depth.lanes, lambda lane: magnitude(vector, lane))),
                *(grow(half, lambda lane, half=half: peaks[half + lane]) for half in halves),  # type: ignore[misc]
                tirx.BufferStore(sizes, peaks[0], [row]),
            ]

        return with_buffer("peaks", (depth.lanes,), "local", body, "int32")


def _summed(axes: dict[str, int], steps: Sequence[int], term: Callable[..., Any], finish: Callable[..., Any]) -> Any:
    """A register tile over `axes`. `term` takes the steps' indices and then the axes'; `finish`, the axes' and a sum.

    Only the tile is unrolled, which keeps this rarely used code short.
    """
    rows, columns, lanes = axes.values()

    def body(sums: Any) -> list[Any]:
        def add(*taps: Index) -> Any:
            return register_tile(axes, lambda *at: tirx.BufferStore(sums, sums[at] + term(*taps, *at), list(at)))

        def store(row: Index, column: Index) -> Any:
            return register_tile({"lane": lanes}, lambda lane: finish(row, column, lane, sums[row, column, lane]))

        return [
            register_tile(axes, lambda *at: tirx.BufferStore(sums, tirx.const(0, "float32"), list(at))),
            loops({f"k{number}": size for number, size in enumerate(steps)}, add),
            loops({"row": rows, "column": columns}, store),
        ]

    return with_buffer("sums", (rows, columns, lanes), "local", body)


@dataclass(frozen=True)
class StrassenGuard(RangeGuard):
    """A tile is a pair of rows. The direct sum takes its weights from four of Strassen's seven matrices."""

    fast: Strassen

    @property
    def counts(self) -> tuple[int, int]:
        return extent(self.fast.rows), self.fast.pairs

    @property
    def depth(self) -> Vectors:
        return Vectors(self.fast.depth, self.fast.halves.lanes)

    def element(self, buffers: Sequence[Any], row: Index, place: Index) -> Any:
        return buffers[0][self.fast.start + offset(self.fast.rows, row) + place]

    @property
    def groups(self) -> tuple[dict[str, int], dict[str, int]]:
        return {"odd": 2}, {}

    def member(self, tile: Index, *at: Index) -> Index:
        return tirx.min(2 * tile + at[0], extent(self.fast.rows) - 1)

    def direct_sum(self, buffers: Sequence[Any], tile: Index) -> Any:
        halves, shape = self.fast.halves, (extent(self.fast.rows), self.fast.columns)

        def panel(strip: Index, vector: Index) -> Any:
            def term(block: Index, k: Index, odd: Index, half: Index, lane: Index) -> Any:
                def matrix(product: int) -> Any:
                    start = ((strip * halves.blocks + block) * PRODUCTS + product) * halves.vectors + vector
                    return buffers[1][(start * halves.depth + k) * halves.lanes + lane]

                # Undoes rows 1 to 4 of `strassen.WEIGHTS`.
                upper = tirx.Select(half == 0, matrix(1), matrix(2) + matrix(4))
                lower = tirx.Select(half == 0, matrix(3) + matrix(1), matrix(4))
                row, place = self.member(tile, odd), 2 * block * halves.depth + k
                first, second = (self.element(buffers, row, at) for at in (place, place + halves.depth))
                return first * upper + second * lower

            def finish(odd: Index, half: Index, lane: Index, total: Any) -> Any:
                column = ((2 * strip + half) * halves.vectors + vector) * halves.lanes + lane
                return self.fast.store.statement(buffers, (self.member(tile, odd), column), shape, total)

            return _summed({"odd": 2, "half": 2, "lane": halves.lanes}, (halves.blocks, halves.depth), term, finish)

        return loops({"strip": halves.strips, "vector": halves.vectors}, panel)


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

    @property
    def doublings(self) -> int:
        return MAX_DOUBLINGS - any(each.size >= LARGE_TRANSFORM for each in self.fast.transforms)

    @property
    def counts(self) -> tuple[int, int]:
        return math.prod(self.fast.image.shape), math.prod(self.fast.grid)

    @property
    def depth(self) -> Vectors:
        return self.fast.channels

    def element(self, buffers: Sequence[Any], row: Index, place: Index) -> Any:
        image = self.fast.image
        pixel = image.start + offset(coalesce(zip(image.shape, image.strides, strict=True)), row)
        return buffers[0][pixel + place] * buffers[1][place]

    @property
    def _runs(self) -> list[int]:
        """A group is half a window along each axis, so that each window holds a whole one."""
        return [1 if self.is_masked else ceil_div(each.taps, 2) for each in self.fast.transforms]

    @property
    def groups(self) -> tuple[dict[str, int], dict[str, int]]:
        (down, across), (height, width) = self.fast.transforms, self._runs
        return {"down": ceil_div(down.size, height), "across": ceil_div(across.size, width)}, {"y": height, "x": width}

    def member(self, tile: Index, *at: Index) -> Index:
        (row, *corner), image = self.fast.corner(tile), self.fast.image
        for axis, size in enumerate(image.shape[1:]):
            step = tirx.min(at[axis] * self._runs[axis] + at[2 + axis], self.fast.transforms[axis].size - 1)
            # The nearest pixel stands in for the padding, whose zeros are no sign of an outlier.
            row = row * size + tirx.max(tirx.min(corner[axis] + step - image.padding[axis], size - 1), 0)
        return row

    def direct_sum(self, buffers: Sequence[Any], tile: Index) -> Any:
        fast, (down, across), (batch, top, left) = self.fast, self.fast.transforms, self.fast.corner(tile)
        filters, channels, (_, height, width) = fast.filters, fast.channels.size, fast.output
        axes = {"x": across.outputs, "vector": min(filters.count, 2), "lane": filters.lanes}

        def gather(patch: Any, y: Index, x: Index, vector: Index) -> Any:
            def store(lane: Index) -> Any:
                channel = fast.channels.element(vector, lane)
                pixel = fast.pixel(buffers[0], batch, top + y, left + x, channel)
                return tirx.BufferStore(patch, pixel, [y, x, channel])

            return register_tile({"lane": fast.channels.lanes}, store)

        def line(patch: Any, first: Index, y: Index) -> Any:
            def term(i: Index, j: Index, channel: Index, x: Index, vector: Index, lane: Index) -> Any:
                step = (((first + vector) * down.taps + i) * across.taps + j) * channels + channel
                return patch[y + i, x + j, channel] * buffers[1][channels + step * filters.lanes + lane]

            def finish(x: Index, vector: Index, lane: Index, total: Any) -> Any:
                at = (batch, top + y, tirx.min(left + x, width - 1), filters.element(first + vector, lane))
                return when(left + x < width, fast.store.statement(buffers, at, (*fast.output, filters.size), total))

            return _summed(axes, (down.taps, across.taps, channels), term, finish)

        def body(patch: Any) -> list[Any]:
            pixels, rows = {"y": down.size, "x": across.size}, tirx.min(down.outputs, height - top)
            return [
                loops(pixels | {"vector": fast.channels.count}, functools.partial(gather, patch)),
                tiles("panel", filters.count, axes["vector"], lambda n: loop("y", rows, lambda y: line(patch, n, y))),
            ]

        return with_buffer("patch", (down.size, across.size, channels), "global", body)
