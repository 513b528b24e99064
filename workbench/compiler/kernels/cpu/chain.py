"""A convolution, the sliding window over its result and a pointwise convolution after that, row by row.

What lies between them never leaves the cache. The window reads a ring of the last few rows, so that only the first
rows of a band are computed twice.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from workbench.compiler.kernels.access import Access, Index, extent
from workbench.compiler.kernels.blocks import Stages
from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.cpu.kernel import CpuKernel
from workbench.compiler.kernels.cpu.product_tile import product_tile, product_tiles
from workbench.compiler.kernels.cpu.tiles import Tile
from workbench.compiler.kernels.cpu.window import Window
from workbench.compiler.kernels.expressions import evaluate
from workbench.compiler.kernels.kernel import ceil_div
from workbench.compiler.kernels.nests import loop, register_tile, tiles, when, with_buffer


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

    family = "chain"

    @property
    def signature(self) -> str:
        widths = [extent(self.head.depth), self.window.channels.size, *([self.tail.columns.size] if self.tail else [])]
        return "x".join(map(str, [math.prod(self.window.output), *widths]))

    @property
    def flops(self) -> int:
        return sum(part.flops for part in (self.head, self.window, self.tail) if part)

    def workload(self) -> tirx.PrimFunc:
        stages = Stages(self.operands)
        stages.add(_Nest(self, stages.buffers).whole())
        return stages.function()


class _Nest:
    def __init__(self, chain: Chain, buffers: Sequence[Any]) -> None:
        self._chain, self._window = chain, chain.window
        known: list[Any] = [*buffers, None, None]
        self._buffers = [[known[n] for n in numbers] + [buffers[-1]] for numbers in chain.numbers]
        self._span, self._group = chain.window.span(0, 1), chain.head_tile.vectors
        self._band_rows = ceil_div(chain.window.output[1], chain.bands)
        image, self._lanes = chain.window.image, chain.window.channels.lanes
        self._ring_width = max(chain.window.span(1, chain.window.output[2]), image.padding[1] + image.shape[2])
        self._identity = tirx.const(chain.window.identity, "float32")

    def whole(self) -> Any:
        (batches, height, width), channels = self._window.output, self._window.channels
        bands, groups = ceil_div(height, self._band_rows), ceil_div(channels.count, self._group)

        def band(job: Index) -> Any:
            batch, first = job // bands, job % bands * self._band_rows

            def rows(ring: Any, line: Any = None) -> list[Any]:
                count = tirx.min(self._band_rows, height - first)
                return [self._pad_sides(ring), loop("y", count, lambda y: self._row(batch, first, y, ring, line))]

            def with_line(ring: Any) -> Any:
                return with_buffer("line", (width, channels.size), "global", lambda line: rows(ring, line))

            shape = (groups, self._span, self._ring_width, self._group, self._lanes)
            return with_buffer("ring", shape, "global", with_line if self._chain.tail else rows)

        kind = tirx.ForKind.PARALLEL if self._chain.parallel else tirx.ForKind.SERIAL
        return loop("band", batches * bands, band, kind)

    def _row(self, batch: Index, first: Index, number: Index, ring: Any, line: Any) -> list[Any]:
        window, y = self._window, first + number
        new = self._span - tirx.min(number, 1) * max(self._span - window.stride[0], 0)  # the rows that the ring lacks
        start = y * window.stride[0] + self._span - new

        def group(own: Index) -> list[Any]:
            vector = tirx.min(own * self._group, window.channels.count - self._group)
            return [
                loop("new", new, lambda each: self._head_row(batch, start + each, vector, ring, own)),
                self._window_row(batch, y, vector, ring, own, line),
            ]

        groups = loop("group", int(ring.shape[0]), group)
        return [groups] if line is None else [groups, self._tail_row(batch, y, line)]

    def _fill(self, ring: Any, own: Index, slot: Index, columns: range) -> Any:
        def store(x: Index) -> Any:
            return register_tile(
                {"vector": self._group, "lane": self._lanes},
                lambda *at: tirx.BufferStore(ring, self._identity, [own, slot, columns.start + x, *at]),
            )

        return loop("x", len(columns), store)

    def _pad_sides(self, ring: Any) -> Any:
        left, width = self._window.image.padding[1], self._window.image.shape[2]
        sides = [side for side in (range(left), range(left + width, self._ring_width)) if side]

        def pad(row: Index) -> list[Any]:
            return [self._fill(ring, row // self._span, row % self._span, side) for side in sides]

        return loop("slot", int(ring.shape[0]) * self._span, pad) if sides else tirx.Evaluate(0)

    def _head_row(self, batch: Index, padded_y: Index, first_vector: Index, ring: Any, own: Index) -> Any:
        head, image, buffers = self._chain.head, self._window.image, self._buffers[0]
        y, slot = padded_y - image.padding[0], tirx.truncmod(padded_y, self._span)

        def data(x: Index, taps: Sequence[Index]) -> Any:
            pixel = Access(0, head.rows, head.start).address((batch, y, x), image.shape)
            return buffers[0][pixel + sum(tap * stride for tap, (_, stride) in zip(taps, head.depth, strict=False))]

        def tile(left: Index) -> Any:
            def finish(x: Index, vector: Index, lane: Index, result: Any) -> Any:
                at = (batch, y, x, head.columns.element(vector, lane))
                value = evaluate(head.store.formula, buffers, at, (*image.shape, head.columns.size), result)
                return tirx.BufferStore(ring, value, [own, slot, image.padding[1] + x, vector - first_vector, lane])

            return product_tile(head, buffers[1], self._chain.head_tile, left, first_vector, data, finish)

        return when(
            tirx.all(y >= 0, y < image.shape[1]),
            tiles("tile", image.shape[2], self._chain.head_tile.rows, tile),
            self._fill(ring, own, slot, range(self._ring_width)),
        )

    def _window_row(self, batch: Index, y: Index, first: Index, ring: Any, own: Index, line: Any) -> Any:
        window, buffers = self._window, self._buffers[1]
        axes, shape = {"x": window.tile_pixels, "lane": self._lanes}, (*window.output, window.channels.size)

        def tile(left: Index, vector: Index, sums: Any) -> list[Any]:
            def update(i: Index, j: Index, x: Index, lane: Index) -> Any:
                row, column = window.tap(y, left + x, i, j)
                pixel = ring[own, tirx.truncmod(row, self._span), column, vector, lane]
                term = window.weighted(pixel, buffers[1], first + vector, i, j, lane)
                return tirx.BufferStore(sums, window.combine(sums[x, lane], term), [x, lane])

            def finish(x: Index, lane: Index) -> Any:
                at = (batch, y, left + x, window.channels.element(first + vector, lane))
                if line is None:
                    return window.store.statement(buffers, at, shape, sums[x, lane])
                value = evaluate(window.store.formula, buffers, at, shape, sums[x, lane])
                return tirx.BufferStore(line, value, list(at[2:]))

            down = tirx.ForKind.UNROLLED if window.size[0] <= 3 else tirx.ForKind.SERIAL
            return [
                register_tile(axes, lambda *at: tirx.BufferStore(sums, self._identity, list(at))),
                loop("i", window.size[0], lambda i: register_tile({"j": window.size[1]} | axes, update, i), down),
                register_tile(axes, finish),
            ]

        def with_sums(left: Index, vector: Index) -> Any:
            return with_buffer("sums", tuple(axes.values()), "local", lambda sums: tile(left, vector, sums))

        def vectors(left: Index) -> Any:
            return loop("vector", self._group, lambda vector: with_sums(left, vector))

        return tiles("tile", window.output[2], window.tile_pixels, vectors)

    def _tail_row(self, batch: Index, y: Index, line: Any) -> Any:
        tail, tile, buffers, pixels = self._chain.tail, self._chain.tail_tile, self._buffers[2], self._window.output
        assert tail and tile

        def finish(x: Index, vector: Index, lane: Index, result: Any) -> Any:
            at = (batch, y, x, tail.columns.element(vector, lane))
            return tail.store.statement(buffers, at, (*pixels, tail.columns.size), result)

        return product_tiles(tail, buffers[1], tile, pixels[2], lambda x, taps: line[x, taps[0]], finish)
