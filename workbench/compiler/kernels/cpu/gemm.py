"""Dense layers, batched matrix products and direct convolution: one kernel, addressed differently."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from tvm import s_tir, tirx

from workbench.compiler.kernels.access import Dims, Index, extent, offset
from workbench.compiler.kernels.blocks import Stages, Vectors
from workbench.compiler.kernels.cpu import tiles
from workbench.compiler.kernels.cpu.dots import DOT, FMA, PAIRS, Dot, GroupDot, Word
from workbench.compiler.kernels.cpu.kernel import PARALLEL_WORK, CpuKernel, choose_block, even_block
from workbench.compiler.kernels.cpu.tiles import Tile, accumulate_in_registers, best_tile, choose_tile
from workbench.compiler.kernels.expressions import Formula, Store, cast, evaluate, widened
from workbench.compiler.kernels.forms import ProductForm
from workbench.compiler.kernels.kernel import Sketch, as_register_tile, ceil_div, compute_in, divisors
from workbench.compiler.kernels.loop_writer import LoopWriter
from workbench.compiler.symbolic import is_fixed, smallest, typical
from workbench.compiler.targets.cpu import Cpu

SHORTEST_BLOCK = 256  # of the depth: below this, adding up the blocks costs more than it saves
BLOCK_ROWS = 128  # that share a panel of weights, which is enough to hide its way from memory
Sharing = Literal["rows", "columns"] | None
Data = Callable[[Index, Sequence[Index], int], Any]  # a `Word`, for a row and the depth's indices


@dataclass(frozen=True)
class Gemm(ProductForm, CpuKernel):
    """result[batch, row, column] = sum over depth of data[batch, row, depth] * weights[batch, depth, column].

    Operand 0, the data, may have any strides: a convolution's rows are its output pixels and its depth is
    the window. Operand 1, the weights, is packed as [batch, vector, depth, lane].

    The depth counts the steps of its micro-kernel. Where a run of bytes ends within a step, the other weights are zero.
    A zero weight would not stop a NaN, so the last pair of an odd run of bfloat16 overlaps the one before it.
    """

    kind: str
    start: int
    batch: Dims
    rows: Dims
    depth: Dims
    columns: Vectors
    store: Store
    accumulator: str
    dot: Dot = field(default=FMA, kw_only=True)
    terms: int = field(default=0, kw_only=True)  # in each sum, if a step has several
    # For experts: where each batch finds the number of its matrix among the weights, and how many those are.
    chosen: tuple[Formula, int] | None = field(default=None, kw_only=True)

    is_packed: ClassVar[bool] = True  # whether operand 1 lies in panels, which can be fetched ahead

    @property
    def family(self) -> str:
        return self.dot.prefix + self.kind

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return extent(self.batch), extent(self.rows), self.columns.size, self.terms or extent(self.depth)

    @property
    def executed_flops(self) -> int:
        return 2 * self.result_size * extent(self.depth) * self.dot.terms

    @property
    def operand_bytes(self) -> list[int]:
        """A single token reads only the weights of its own experts."""
        sizes, batches = [each.bytes for each in self.operands], extent(self.batch)
        if self.chosen and is_fixed(batches) and batches < self.chosen[1]:
            weights = slice(1, 3 if isinstance(self.dot, GroupDot) else 2)
            sizes[weights] = [each * batches // self.chosen[1] for each in sizes[weights]]
        return sizes

    def spare_registers(self, cpu: Cpu) -> int:
        return self.dot.spare_registers

    def workload(self) -> tirx.PrimFunc:
        stages, columns = Stages(self.operands), self.columns
        batches, rows, depth = extent(self.batch), extent(self.rows), self.depth or ((1, 0),)

        def term(batch: Index, row: Index, vector: Index, lane: Index, *taps: Index) -> Any:
            source = self.start + offset(self.batch, batch) + offset(self.rows, tirx.min(row, rows - 1))
            packed = self.matrix(stages.buffers, batch) * columns.count + tirx.min(vector, columns.count - 1)
            for tap, (size, _), step in zip(taps, depth, self.offsets(taps), strict=True):
                source, packed = source + step, packed * size + tap
            return self.product(lambda part: stages.buffers[0][source + part], stages.buffers, packed, lane)

        def finish(batch: Index, row: Index, vector: Index, lane: Index) -> Any:
            at, extents = [batch, row, columns.element(vector, lane)], [batches, rows, columns.size]
            if self.kind == "conv":  # its batch is the group, and a pixel's groups lie side by side
                at[:2], extents[:2] = (row, batch), (rows, batches)
            total = widened(sums[batch, row, vector, lane])
            return columns.if_present(lane, self.store.statement(stages.buffers, at, extents, total))

        axes = {"batch": batches, "row": rows} | columns.axes
        padded = axes | {"row": rows + tiles.MAX_ROWS, "vector": columns.count + tiles.MAX_VECTORS}
        over = {f"k{number}": size for number, (size, _) in enumerate(depth)}
        sums = stages.reduce("sums", padded, over, term, dtype=self.accumulator)
        stages.store("result", axes, finish)
        return tiles.with_notes(stages.function(), self.dot, rows)

    def matrix(self, buffers: Sequence[Any], batch: Index) -> Index:
        """Returns the number of a batch's matrix of weights."""
        if not self.chosen:
            return batch
        number = cast(evaluate(self.chosen[0], buffers, [batch], [extent(self.batch)]), "int32")
        return tirx.max(tirx.min(number, self.chosen[1] - 1), 0)

    def offsets(self, taps: Sequence[Index]) -> list[Index]:
        """Returns how far each of the depth's indices moves along the data."""
        steps = [tap * stride for tap, (_, stride) in zip(taps, self.depth or ((1, 0),), strict=True)]
        if self.dot.types == PAIRS and (run := self.terms // extent(self.depth[:-1])) % 2:
            steps[-1] = tirx.min(steps[-1], run - 2)
        return steps

    def product(self, word: Word, buffers: Sequence[Any], packed: Index, lane: Index) -> Any:
        """Returns the term that one step of the depth adds. `packed` is the number of its vector of weights."""
        return self.dot.term(word, buffers, packed, lane, self.columns.lanes, self.accumulator)

    @contextmanager
    def write_tile(
        self,
        code: LoopWriter,
        buffers: Sequence[Any],
        tile: Tile,
        left: Index,
        first: Index,
        data: Data,
        batch: Index = 0,
    ) -> Iterator[tuple[Index, Index, Index, Any]]:
        """Sums the register tile that starts at row `left` and vector `first`, for a kernel that writes its loops.

        The `with` block gets the row, vector, lane and value of each sum, and stores it.
        """

        def numbered(vector: Index) -> Index:
            """A tile may be wider than columns that vary, and then repeats their last vector."""
            return first + vector if is_fixed(count := self.columns.count) else tirx.min(first + vector, count - 1)

        axes = {"x": tile.rows, "vector": tile.vectors, "lane": self.columns.lanes}
        sizes = [size for size, _ in self.depth] or [1]
        unrolled = divisors(sizes[-1], 4)[-1]
        steps = {f"k{number}": size for number, size in enumerate([*sizes[:-1], sizes[-1] // unrolled])}
        sums = code.allocate("sums", tuple(axes.values()))
        code.fill(sums, axes)
        marks = {DOT: self.dot.name} if self.dot.emit else None
        with code.loops(steps) as taps, code.register_tile({"step": unrolled} | axes, marks) as (step, x, vector, lane):
            at, packed = (*taps[:-1], taps[-1] * unrolled + step), batch * self.columns.count + numbered(vector)
            for tap, size in zip(at, sizes, strict=True):
                packed = packed * size + tap
            term = self.product(functools.partial(data, left + x, at), buffers, packed, lane)
            code.accumulate(sums, (x, vector, lane), term)
        with code.register_tile(axes) as (x, vector, lane):
            yield left + x, numbered(vector), lane, sums[x, vector, lane]

    def sketches(self, cpu: Cpu) -> Sequence[Sketch]:
        """Sums the whole depth at once, or in blocks where a panel of weights and its rows would not fit in L2."""
        like = self._typical
        rows, depth = extent(like.rows), extent(like.depth)
        tile = best_tile(rows, like.columns.count, cpu, self.dot)
        whole = self.whole_sketches(cpu)
        if rows <= tile.rows or depth < 2 * SHORTEST_BLOCK or not is_fixed(*self.sizes[2:]):
            return whole
        # The words of new data that each row reads. They are fewer than the depth where windows overlap.
        row_size = min(depth, ceil_div(like._words(0), rows * extent(like.batch)))
        # One panel is in use while the next arrives.
        crowd = 4 * (2 * tile.vectors * self.columns.lanes * depth + min(rows, BLOCK_ROWS) * row_size)
        counts = divisors(self.depth[0][0], depth // SHORTEST_BLOCK)
        best = next((count for count in counts if crowd <= count * cpu.l2_bytes * 0.75), counts[-1])
        others = sorted(counts[1:], key=lambda count: abs(math.log(count / best)))[:2]
        blocked = [functools.partial(self._blocked_depth, tile=tile, blocks=count) for count in others]
        return [*blocked, *whole] if best > 1 else [*whole, *blocked]

    def whole_sketches(self, cpu: Cpu) -> list[Sketch]:
        tile = best_tile(extent(self._typical.rows), self._typical.columns.count, cpu, self.dot)
        return [functools.partial(self._whole_depth, tile=tile, sharing=each) for each in self._typical._sharings(cpu)]

    @functools.cached_property
    def _typical(self) -> "Gemm":
        return typical(self, extent(self.rows), 2 * BLOCK_ROWS)

    @property
    def _may_be_few(self) -> bool:
        return not is_fixed(rows := extent(self.rows)) and smallest(rows) <= tiles.MAX_ROWS

    def _sharings(self, cpu: Cpu) -> list[Sharing]:
        """Returns the axes along which the threads may divide the work. None is for a small product on one thread."""
        if cpu.threads == 1:
            return [None]
        if self.flops <= 8 * PARALLEL_WORK:
            return [None, "rows"]
        return ["rows", "columns" if self.flops > 256 * PARALLEL_WORK else None]

    def _words(self, operand: int) -> int:
        """Returns an operand's size in units of four bytes."""
        return self.operands[operand].bytes // 4

    def _whole_depth(self, sch: s_tir.Schedule, cpu: Cpu, tile: Tile, sharing: Sharing) -> None:
        like = self._typical
        rows, vectors = extent(like.rows), like.columns.count
        row_tiles, column_tiles = ceil_div(rows, tile.rows), ceil_div(vectors, tile.vectors)
        row_block, column_block = like._blocks(tile, row_tiles, column_tiles, cpu)

        height, width = choose_tile(sch, tile, rows, vectors, cpu)
        batch, row, vector, lane = sch.get_loops(sch.get_sblock("result"))
        row_blocks, row_tile, row = sch.split(row, [None, choose_block(sch, row_tiles, row_block), height])
        column_blocks, column_tile, vector = sch.split(
            vector, [None, choose_block(sch, column_tiles, column_block), width]
        )
        blocks = (column_blocks, row_blocks) if sharing == "columns" else (row_blocks, column_blocks)
        far_weights = 4 * like._words(1) > cpu.l2_bytes // 2
        # A pixel's groups lie side by side, so one group at a time would pass over the whole image for each.
        by_pixel = self.kind == "conv" and self.is_packed and extent(like.batch) > 1 and not far_weights
        outer = (*blocks, batch) if by_pixel else (batch, *blocks)
        sch.reorder(*(outer if by_pixel else blocks), column_tile, row_tile, row, vector)
        as_register_tile(sch, [row, vector, lane])
        if sharing:
            sch.parallel(sch.fuse(*outer))
        prefetch = self.is_packed and far_weights and row_tiles > 1
        far_result = 4 * like._words(-1) > cpu.l2_bytes // 4
        depth = [size for size, _ in self.depth] or [1]
        accumulate_in_registers(sch, row_tile, cpu, depth, prefetch, far_result, self.dot, few_rows=self._may_be_few)

    def _blocked_depth(self, sch: s_tir.Schedule, cpu: Cpu, tile: Tile, blocks: int) -> None:
        """A block of the result stays in cache, and each block of the depth adds its register tiles to it."""
        like = self._typical
        rows, vectors = extent(like.rows), like.columns.count
        row_tiles, column_tiles = ceil_div(rows, tile.rows), ceil_div(vectors, tile.vectors)
        row_block = even_block(row_tiles, BLOCK_ROWS // tile.rows)
        tile_bytes = 4 * row_block * tile.rows * tile.vectors * self.columns.lanes
        column_block = even_block(column_tiles, cpu.l2_bytes // 4 // tile_bytes, cpu.threads)
        while column_tiles % column_block:
            column_block -= 1

        height, width = choose_tile(sch, tile, rows, vectors, cpu)
        batch, row, vector, lane = sch.get_loops(sch.get_sblock("result"))
        row_blocks, *row = sch.split(row, [None, choose_block(sch, row_tiles, row_block), height])
        column_blocks, *vector = sch.split(vector, [None, choose_block(sch, column_tiles, column_block), width])
        sch.reorder(row_blocks, column_blocks, *row)
        sch.vectorize(lane)
        block = sch.fuse(batch, row_blocks, column_blocks)
        if cpu.threads > 1:
            sch.parallel(block)

        depth = [self.depth[0][0] // blocks, *(size for size, _ in self.depth[1:])]
        sch.rfactor(sch.split(sch.get_loops(sch.get_sblock("sums"))[4], [blocks, None])[0], 0)
        *_, part, unit, row, vector, lane = compute_in(sch, sums := sch.get_sblock("sums"), block)
        row_tile, row = sch.split(row, [None, height])
        column_tile, vector = sch.split(vector, [None, width])
        sch.reorder(column_tile, row_tile, row, vector)
        as_register_tile(sch, [row, vector, lane])
        sch.decompose_reduction(sums, part)
        accumulate_in_registers(sch, row_tile, cpu, depth, True, False, self.dot, "sums_rf", self._may_be_few)
        turn = sch.fuse(part, unit, column_tile)
        sch.annotate(turn, tiles.DEPTH_BLOCKS, blocks)
        sch.annotate(turn, tiles.PANEL_VECTORS, width)

    def _blocks(self, tile: Tile, row_tiles: int, column_tiles: int, cpu: Cpu) -> tuple[int, int]:
        """Tiles per block. A block's rows stay in cache while the weights pass over them once."""
        rows, depth = extent(self.rows), extent(self.depth)
        weight_bytes = 4 * depth * self.dot.words[1] * self.columns.size
        tile_bytes = 4 * tile.rows * min(depth * self.dot.words[0], ceil_div(self._words(0), rows))
        if weight_bytes <= cpu.l2_bytes // 2 and extent(self.batch) * row_tiles >= 16 * cpu.threads:
            # The weights stay in L2, so short blocks read and write the activations in order.
            return even_block(row_tiles, min(cpu.l1_bytes // 2 // tile_bytes, 4)), column_tiles
        if rows > self.columns.size:
            return even_block(row_tiles, cpu.l2_bytes // 4 // tile_bytes, cpu.threads), 1
        return even_block(row_tiles, cpu.l2_bytes // 2 // tile_bytes), 1


def prefix_of(parts: Sequence[object]) -> str:
    """Returns what goes before the family of a kernel that joins these, if any of them multiplies a narrow type."""
    return next((part.dot.prefix for part in parts if isinstance(part, Gemm) and part.dot.prefix), "")
