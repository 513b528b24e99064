"""Kernels that work on each row by itself, run together on a few rows at a time.

Softmax and layer norm then read their input from memory once, and attention never holds all its scores.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from workbench.compiler.kernels.access import Access, Index
from workbench.compiler.kernels.blocks import Vectors
from workbench.compiler.kernels.cpu.elementwise import Map
from workbench.compiler.kernels.cpu.gemm import Gemm, prefix_of
from workbench.compiler.kernels.cpu.kernel import CpuKernel
from workbench.compiler.kernels.cpu.reduction import WAYS, Reduction
from workbench.compiler.kernels.cpu.tiles import best_tile
from workbench.compiler.kernels.expressions import Computed, cast, evaluate
from workbench.compiler.kernels.forms import REDUCERS
from workbench.compiler.kernels.kernel import ceil_div, divisors
from workbench.compiler.kernels.loop_writer import LoopWriter
from workbench.compiler.symbolic import as_tir, is_fixed, magnitude, most
from workbench.compiler.targets.cpu import Cpu

RowKernel = Gemm | Reduction | Map
Indices = tuple[Index, ...]
Piece = tuple[Index, int]  # of a row: its number, and how many the row has
VARYING_PANEL = 4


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
        return (
            prefix_of(self.parts) + "attention"
            if any(isinstance(each, Gemm) for each in self.parts)
            else "normalisation"
        )

    @property
    def signature(self) -> str:
        widest = max(map(self.width, range(len(self.parts))), key=magnitude)
        return f"{self.batches}x{self.rows}x{widest}" if self.batches != 1 else f"{self.rows}x{widest}"

    @property
    def flops(self) -> int:
        return sum(part.flops for part in self.parts)

    def width(self, number: int) -> int:
        """Returns the length of a row of a part's result."""
        return self.parts[number].result_size // (self.batches * self.rows)

    def workload(self) -> tirx.PrimFunc:
        code, blocks = LoopWriter(self.operands), ceil_div(self.rows, self.block)
        with code.jobs("block", self.batches * blocks, self.parallel) as number:
            first = number % blocks * self.block
            first = tirx.min(first, self.rows - self.block) if is_fixed(self.rows) else first
            _Block(self, code, number // blocks, first).write()
        return code.function()


def panel_vectors(product: Gemm) -> int:
    """Returns the vectors of columns for which to choose a tile. If they vary, a wide tile is often half empty."""
    return product.columns.count if is_fixed(product.columns.count) else VARYING_PANEL


def _rows_from(buffer: Any, start: Index) -> Computed:
    """Lets a block's rows of a tensor be read at that whole tensor's addresses."""
    return Computed(lambda address: buffer[as_tir(address - start)])


class _Block:
    def __init__(self, kernel: RowBlocks, code: LoopWriter, batch: Index, first: Index) -> None:
        self._kernel, self._code, self._batch, self._first = kernel, code, batch, first
        row, widths = batch * kernel.rows + first, [kernel.width(n) for n in range(len(kernel.parts) - 1)]
        # Where the rows vary, the last block is cut short. Otherwise it overlaps the one before.
        self._rows = kernel.block if is_fixed(kernel.rows) else tirx.min(kernel.rows - first, kernel.block)
        self._between = [
            code.allocate(f"rows{n}", (kernel.block * width,), kernel.parts[n].operands[-1].dtype)
            for n, width in enumerate(widths)
        ]
        known = code.buffers + [_rows_from(self._between[n], row * width) for n, width in enumerate(widths)]
        self._buffers = [[known[n] for n in numbers] + [code.buffers[-1]] for numbers in kernel.numbers]

    def write(self) -> None:
        kinds: dict[type, Any] = {Gemm: self._product, Reduction: self._reduction, Map: self._map}
        for number, part in enumerate(self._kernel.parts):
            kinds[type(part)](number, part)

    def _place(self, row: Index, column: Index, width: int, piece: Piece = (0, 1)) -> tuple[Indices, Indices]:
        (number, count), kernel = piece, self._kernel
        return (self._batch, self._first + row, number, column), (kernel.batches, kernel.rows, count, width // count)

    def _store(self, number: int, row: Index, column: Index, result: Any = None, piece: Piece = (0, 1)) -> None:
        store, buffers, width = self._kernel.parts[number].store, self._buffers[number], self._kernel.width(number)
        place = self._place(row, column, width, piece)
        if number == len(self._between):
            self._code.emit(store.statement(buffers, *place, result))
        else:
            value, between = evaluate(store.formula, buffers, *place, result), self._between[number]
            at = row * width + piece[0] * (width // piece[1]) + column
            self._code.assign(between, [at], cast(value, str(between.dtype)))

    def _map(self, number: int, part: Map) -> None:
        """A row is cut where its inputs stop being contiguous, or else the vectors would have to gather."""
        width, run = self._kernel.width(number), part.layout(*part.parts[0])[1].size
        pieces = width // run if is_fixed(width, run) and run < width else 1
        code, columns = self._code, Vectors(width // pieces, self._kernel.cpu.lanes)
        with code.loop("row", self._rows) as row, code.loop("piece", pieces) as piece, code.vectors(columns) as column:
            self._store(number, row, column, piece=(piece, pieces))

    def _reduction(self, number: int, part: Reduction) -> None:
        code, (combine, identity), pieces = self._code, REDUCERS[part.kind], self._kernel.width(number)
        lanes = self._kernel.cpu.lanes if most(part.depth) >= self._kernel.cpu.lanes else 1
        whole, rest = divmod(part.depth, lanes)
        ways = divisors(whole, WAYS)[-1] if is_fixed(whole) else WAYS
        tile = {"way": ways, "lane": lanes}

        def source(column: Index) -> Any:
            place = self._place(row, column, part.depth * pieces, (piece, pieces))
            return evaluate(part.source, self._buffers[number], *place)

        with code.loop("row", self._rows) as row, code.loop("piece", pieces) as piece:
            sums = code.allocate("sums", (ways * lanes,))
            with code.register_tile(tile) as (way, lane):
                code.assign(sums, [way * lanes + lane], identity)
            with code.loop("step", whole // ways) as step, code.register_tile(tile) as (way, lane):
                at = way * lanes + lane
                code.accumulate(sums, [at], source(step * ways * lanes + at), combine)
            if whole % ways:
                with code.loop("step", whole % ways) as step, code.lanes(lanes) as lane:
                    code.accumulate(sums, [lane], source((step + whole // ways * ways) * lanes + lane), combine)
            if rest:
                with code.lanes(lanes) as lane:  # the last vector, without the terms that the others had
                    columns, nothing = Vectors(part.depth, lanes), tirx.const(identity, "float32")
                    at = part.depth - lanes + lane if is_fixed(part.depth) else columns.element(whole, lane)
                    is_counted = lane < lanes - rest if is_fixed(part.depth) else at < whole * lanes
                    last = columns.value_or(lane, source(at), identity)
                    code.accumulate(sums, [lane], tirx.Select(is_counted, nothing, last), combine)
            for way in range(1, ways):
                with code.lanes(lanes) as lane:
                    code.accumulate(sums, [lane], sums[way * lanes + lane], combine)
            code.combine_lanes(sums, lanes, combine)
            self._store(number, row, piece, sums[0])

    def _product(self, number: int, part: Gemm) -> None:
        code, buffers = self._code, self._buffers[number]
        tile = best_tile(self._kernel.block, panel_vectors(part), self._kernel.cpu)

        def present(row: Index) -> Index:
            return row if is_fixed(self._kernel.rows) else tirx.min(row, self._rows - 1)

        def element(row: Index, taps: Sequence[Index], within: int) -> Any:
            start = Access(0, (*part.batch, *part.rows), part.start).address(*self._place(present(row), 0, 1))
            return buffers[0][start + sum(part.offsets(taps)) + within]

        with (
            code.tiles("panel", part.columns.count, tile.vectors) as first,
            code.tiles("tile", self._kernel.block, tile.rows) as left,
            part.write_tile(code, buffers, tile, left, first, element, self._batch) as (row, vector, lane, result),
            code.if_present(part.columns, lane),
        ):
            self._store(number, present(row), part.columns.element(vector, lane), result)
