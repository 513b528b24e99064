"""Kernels that work on each row by itself, run together on a few rows at a time.

Softmax and layer norm then read their input from memory once, and attention never holds all its scores.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from workbench.compiler.kernels.access import Access, Index
from workbench.compiler.kernels.blocks import Stages, Vectors
from workbench.compiler.kernels.cpu.elementwise import Map
from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.cpu.kernel import CpuKernel
from workbench.compiler.kernels.cpu.product_tile import product_tiles
from workbench.compiler.kernels.cpu.reduction import Reduction
from workbench.compiler.kernels.cpu.tiles import best_tile
from workbench.compiler.kernels.expressions import evaluate
from workbench.compiler.kernels.kernel import ceil_div, divisors
from workbench.compiler.kernels.nests import Computed, loop, register_tile, tiles, with_buffer
from workbench.compiler.targets.cpu import Cpu

RowKernel = Gemm | Reduction | Map


@dataclass(frozen=True)
class RowBlocks(CpuKernel):
    """Several kernels in one, a block of rows at a time. Its loops are written out, so its schedule decides nothing."""

    parts: tuple[RowKernel, ...]
    # Of each part's inputs: a number among this kernel's operands, or else, counting on, an earlier part's result.
    numbers: tuple[tuple[int, ...], ...]
    batches: int
    rows: int  # in each batch. A block lies within one, which is to say that it shares its weights
    block: int
    cpu: Cpu
    parallel: bool

    @property
    def family(self) -> str:
        return "attention" if self.flops else "normalisation"

    @property
    def signature(self) -> str:
        widest = max(part.result_size for part in self.parts) // (self.batches * self.rows)
        return f"{self.batches}x{self.rows}x{widest}" if self.batches > 1 else f"{self.rows}x{widest}"

    @property
    def flops(self) -> int:
        return sum(part.flops for part in self.parts)

    def workload(self) -> tirx.PrimFunc:
        stages, blocks = Stages(self.operands), ceil_div(self.rows, self.block)

        def job(number: Index, *between: Any) -> Any:
            if len(between) < len(self.parts) - 1:
                size = self.block * self.parts[len(between)].result_size // (self.batches * self.rows)
                return with_buffer(f"rows{len(between)}", (size,), "local", lambda new: job(number, *between, new))
            first = tirx.min(number % blocks * self.block, self.rows - self.block)
            return _Block(self, stages.buffers, between, number // blocks, first).statements()

        kind = tirx.ForKind.PARALLEL if self.parallel else tirx.ForKind.SERIAL
        stages.add(loop("block", self.batches * blocks, job, kind))
        return stages.function()


def _rows_from(buffer: Any, start: Index) -> Computed:
    """Lets a block's rows of a tensor be read at that whole tensor's addresses."""
    return Computed(lambda address: buffer[address - start])


class _Block:
    def __init__(self, kernel: RowBlocks, operands: Sequence[Any], between: Sequence[Any], batch: Index, first: Index):
        self._kernel, self._batch, self._first, self._between = kernel, batch, first, between
        row = batch * kernel.rows + first
        windows = [_rows_from(each, row * (int(each.shape[0]) // kernel.block)) for each in between]
        self._buffers = [[[*operands, *windows][n] for n in numbers] + [operands[-1]] for numbers in kernel.numbers]

    def statements(self) -> list[Any]:
        kinds: dict[type, Any] = {Gemm: self._product, Reduction: self._reduction, Map: self._map}
        return [kinds[type(part)](number, part) for number, part in enumerate(self._kernel.parts)]

    def _place(self, row: Index, column: Index, width: int) -> tuple[tuple[Index, ...], tuple[int, ...]]:
        return (self._batch, self._first + row, column), (self._kernel.batches, self._kernel.rows, width)

    def _width(self, number: int) -> int:
        return self._kernel.parts[number].result_size // (self._kernel.batches * self._kernel.rows)

    def _store(self, number: int, row: Index, column: Index, result: Any = None) -> Any:
        store, buffers, width = self._kernel.parts[number].store, self._buffers[number], self._width(number)
        if number == len(self._between):
            return store.statement(buffers, *self._place(row, column, width), result)
        value = evaluate(store.formula, buffers, *self._place(row, column, width), result)
        return tirx.BufferStore(self._between[number], value, [row * width + column])

    def _map(self, number: int, _: Map) -> Any:
        columns = Vectors(self._width(number), self._kernel.cpu.lanes)

        def row(row: Index) -> Any:
            return tiles("vector", columns.size, columns.lanes, lambda left: vector(row, left))

        def vector(row: Index, left: Index) -> Any:
            return register_tile({"lane": columns.lanes}, lambda lane: self._store(number, row, left + lane))

        return loop("row", self._kernel.block, row)

    def _reduction(self, number: int, part: Reduction) -> Any:
        lanes, combine = self._kernel.cpu.lanes, tirx.Add if part.kind == "sum" else tirx.max
        identity = tirx.const(0.0 if part.kind == "sum" else -math.inf, "float32")
        whole, rest = divmod(part.depth, lanes)
        ways = divisors(whole, 4)[-1]  # several sums at once hide the latency of each

        def row(row: Index, sums: Any) -> list[Any]:
            def source(column: Index) -> Any:
                return evaluate(part.source, self._buffers[number], *self._place(row, column, part.depth))

            def add(count: int, term: Any) -> Any:
                """Adds a term to each of the first `count` sums, a vector at a time."""
                width = min(count, lanes)

                def update(vector: Index, lane: Index) -> Any:
                    at = vector * width + lane
                    return tirx.BufferStore(sums, combine(sums[at], term(at)), [at])

                return register_tile({"way": count // width, "lane": width}, update)

            def last(lane: Index) -> Any:
                return tirx.Select(lane < lanes - rest, identity, source(part.depth - lanes + lane))

            start = {"way": ways, "lane": lanes}
            return [
                register_tile(start, lambda way, lane: tirx.BufferStore(sums, identity, [way * lanes + lane])),
                loop(
                    "step", whole // ways, lambda step: add(ways * lanes, lambda at: source(step * ways * lanes + at))
                ),
                *([add(lanes, last)] if rest else []),
                *(add(lanes, lambda at, way=way: sums[way * lanes + at]) for way in range(1, ways)),
                *(add(lanes >> n, lambda at, n=n: sums[(lanes >> n) + at]) for n in range(1, lanes.bit_length())),
                self._store(number, row, 0, sums[0]),
            ]

        def with_sums(number: Index) -> Any:
            return with_buffer("sums", (ways * lanes,), "local", lambda sums: row(number, sums))

        return loop("row", self._kernel.block, with_sums)

    def _product(self, number: int, part: Gemm) -> Any:
        data, weights = self._buffers[number][:2]
        tile = best_tile(self._kernel.block, part.columns.count, self._kernel.cpu)

        def element(row: Index, taps: Sequence[Index]) -> Any:
            start = Access(0, (*part.batch, *part.rows), part.start).address(*self._place(row, 0, 1))
            return data[start + taps[0] * part.depth[0][1]]

        def finish(row: Index, vector: Index, lane: Index, result: Any) -> Any:
            return self._store(number, row, part.columns.element(vector, lane), result)

        return product_tiles(part, weights, tile, self._kernel.block, element, finish, self._batch)
