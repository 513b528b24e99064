"""A convolution, the sliding window over its result and a pointwise convolution after that, row by row.

What lies between them never leaves the cache. The window reads a ring of the last few rows, so that only the first
rows of a band are computed twice.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from workbench.compiler.kernels.access import Access, Index
from workbench.compiler.kernels.cpu.gemm import Gemm, prefix_of
from workbench.compiler.kernels.cpu.kernel import CpuKernel
from workbench.compiler.kernels.cpu.tiles import Tile
from workbench.compiler.kernels.cpu.window import Window
from workbench.compiler.kernels.expressions import cast, evaluate
from workbench.compiler.kernels.kernel import ceil_div
from workbench.compiler.kernels.loop_writer import LoopWriter
from workbench.compiler.symbolic import larger, least


@dataclass(frozen=True)
class Chain(CpuKernel):
    """Three layers in one kernel. Its loops are written out with the sizes below, so its schedule decides nothing."""

    head: Gemm
    window: Window
    tail: Gemm | None
    numbers: tuple[tuple[int, ...], ...]  # of each part's inputs among the chain's operands; the rest lie between
    head_tile: Tile  # its vectors are the group of channels that goes through the window together
    tail_tile: Tile | None
    bands: int  # of each image, for the threads
    parallel: bool

    @property
    def family(self) -> str:
        return prefix_of([self.head, self.tail]) + "chain"

    @property
    def signature(self) -> str:
        widths = [self.head.sizes[-1], self.window.channels.size, *([self.tail.columns.size] if self.tail else [])]
        return "x".join(map(str, [math.prod(self.window.output), *widths]))

    @property
    def flops(self) -> int:
        return sum(part.flops for part in (self.head, self.window, self.tail) if part)

    def workload(self) -> tirx.PrimFunc:
        return _ChainWriter(self).write()


class _ChainWriter(LoopWriter):
    def __init__(self, chain: Chain) -> None:
        super().__init__(chain.operands)
        self._chain, self._window = chain, chain.window
        known: list[Any] = [*self.buffers, None, None]
        self._operands = [[known[n] for n in numbers] + [self.buffers[-1]] for numbers in chain.numbers]
        self._span, self._group = chain.window.span(0, 1), chain.head_tile.vectors
        image, self._lanes = chain.window.image, chain.window.channels.lanes
        self._groups = ceil_div(chain.window.channels.count, self._group)
        self._ring_width = larger(chain.window.span(1, chain.window.output[2]), image.padding[1] + image.shape[2])

    def write(self) -> tirx.PrimFunc:
        chain, (batches, height, width) = self._chain, self._window.output
        band_rows = ceil_div(height, chain.bands)
        bands = ceil_div(height, band_rows)
        with self.jobs("band", batches * bands, chain.parallel) as job:
            batch, first = job // bands, job % bands * band_rows
            shape = (self._groups, self._span, self._ring_width, self._group, self._lanes)
            self._ring = self.allocate("ring", shape, scope="global")
            if chain.tail:
                dtype = chain.tail.operands[0].dtype
                self._line = self.allocate("line", (width, self._window.channels.size), dtype, "global")
            self._pad_sides()
            with self.loop("y", tirx.min(band_rows, height - first)) as number:
                self._row(batch, first, number)
        return self.function()

    def _row(self, batch: Index, first: Index, number: Index) -> None:
        window, y = self._window, first + number
        new = self._span - tirx.min(number, 1) * max(self._span - window.stride[0], 0)  # the rows that the ring lacks
        with self.loop("group", self._groups) as group:
            vector = tirx.min(group * self._group, window.channels.count - self._group)
            with self.loop("new", new) as each:
                self._head_row(batch, y * window.stride[0] + self._span - new + each, vector, group)
            self._window_row(batch, y, vector, group)
        if self._chain.tail and self._chain.tail_tile:
            self._tail_row(batch, y, self._chain.tail, self._chain.tail_tile)

    def _pad(self, group: Index, slot: Index, start: int, count: int) -> None:
        with self.loop("x", count) as x, self.register_tile({"vector": self._group, "lane": self._lanes}) as at:
            self.assign(self._ring, [group, slot, start + x, *at], self._window.identity)

    def _pad_sides(self) -> None:
        left, width = self._window.image.padding[1], self._window.image.shape[2]
        if sides := [side for side in ((0, left), (left + width, self._ring_width - left - width)) if side[1]]:
            with self.loop("slot", self._groups * self._span) as row:
                for side in sides:
                    self._pad(row // self._span, row % self._span, *side)

    def _head_row(self, batch: Index, padded_y: Index, first: Index, group: Index) -> None:
        head, tile, image, buffers = self._chain.head, self._chain.head_tile, self._window.image, self._operands[0]
        y, slot = padded_y - image.padding[0], tirx.truncmod(padded_y, self._span)

        def data(x: Index, taps: Sequence[Index], part: int) -> Any:
            pixel = Access(0, head.rows, head.start + part).address((batch, y, x), image.shape)
            return buffers[0][pixel + sum(head.offsets(taps))]

        with (
            self.when(tirx.all(y >= 0, y < image.shape[1])),
            self.tiles("tile", image.shape[2], tile.rows) as left,
            head.write_tile(self, buffers, tile, left, first, data) as (x, vector, lane, result),
        ):
            at = (batch, y, x, head.columns.element(vector, lane))
            value = evaluate(head.store.formula, buffers, at, (*image.shape, head.columns.size), result)
            self.assign(self._ring, [group, slot, image.padding[1] + x, vector - first, lane], value)
        with self.otherwise():
            self._pad(group, slot, 0, self._ring_width)

    def _window_row(self, batch: Index, y: Index, first: Index, group: Index) -> None:
        window, buffers = self._window, self._operands[1]
        pixels = min(window.tile_pixels, least(window.output[2]))
        axes, shape = {"x": pixels, "lane": self._lanes}, (*window.output, window.channels.size)
        down = tirx.ForKind.UNROLLED if window.size[0] <= 3 else tirx.ForKind.SERIAL
        with self.tiles("tile", shape[2], pixels) as left, self.loop("vector", self._group) as vector:
            sums = self.allocate("sums", tuple(axes.values()))
            self.fill(sums, axes, window.identity)
            taps = {"j": window.size[1]} | axes
            with self.loop("i", window.size[0], down) as i, self.register_tile(taps) as (j, x, lane):
                row, column = window.tap(y, left + x, i, j)
                pixel = self._ring[group, tirx.truncmod(row, self._span), column, vector, lane]
                term = window.weighted(pixel, buffers[1], first + vector, i, j, lane)
                self.accumulate(sums, (x, lane), term, window.combine)
            with self.register_tile(axes) as (x, lane):
                at = (batch, y, left + x, window.channels.element(first + vector, lane))
                if self._chain.tail:
                    value = evaluate(window.store.formula, buffers, at, shape, sums[x, lane])
                    self.assign(self._line, at[2:], cast(value, str(self._line.dtype)))
                else:
                    self.emit(window.store.statement(buffers, at, shape, sums[x, lane]))

    def _tail_row(self, batch: Index, y: Index, tail: Gemm, tile: Tile) -> None:
        buffers, shape = self._operands[2], (*self._window.output, tail.columns.size)

        def data(x: Index, taps: Sequence[Index], part: int) -> Any:
            return self._line[x, sum(tail.offsets(taps)) + part]

        with (
            self.tiles("panel", tail.columns.count, tile.vectors) as first,
            self.tiles("tile", shape[2], tile.rows) as left,
            tail.write_tile(self, buffers, tile, left, first, data) as sums,
        ):
            x, vector, lane, result = sums
            self.emit(tail.store.statement(buffers, (batch, y, x, tail.columns.element(vector, lane)), shape, result))
