"""One level of Strassen's algorithm (1969): a large product from seven of half the size, in place of eight."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import s_tir, tirx

from workbench.compiler.kernels.access import Dims, Index, extent, offset
from workbench.compiler.kernels.blocks import Stages
from workbench.compiler.kernels.cpu.dots import FMA
from workbench.compiler.kernels.cpu.kernel import CpuKernel, choose_block, even_block
from workbench.compiler.kernels.cpu.tiles import (
    MAX_ROWS,
    MAX_VECTORS,
    SPILL_CYCLES,
    accumulate_in_registers,
    best_tile,
    choose_tile,
    product_cycles,
    with_notes,
)
from workbench.compiler.kernels.cpu.transforms import combination
from workbench.compiler.kernels.expressions import Store, add_all
from workbench.compiler.kernels.forms import ProductForm
from workbench.compiler.kernels.kernel import Sketch, as_register_tile, ceil_div, compute_in, divisors
from workbench.compiler.symbolic import is_fixed, most, smaller, smallest, typical, usual
from workbench.compiler.targets.cpu import Cpu

# The quarters of each matrix, in row-major order, that enter each of the products; and the products in each quarter
# of the result.
DATA = np.array([[1, 0, 0, 1], [0, 0, 1, 1], [1, 0, 0, 0], [0, 0, 0, 1], [1, 1, 0, 0], [-1, 0, 1, 0], [0, 1, 0, -1]])
WEIGHTS = np.array([[1, 0, 0, 1], [1, 0, 0, 0], [0, 1, 0, -1], [-1, 0, 1, 0], [0, 0, 0, 1], [1, 1, 0, 0], [0, 0, 1, 1]])
RESULT = np.array([[1, 0, 0, 1, -1, 0, 1], [0, 0, 1, 0, 1, 0, 0], [0, 1, 0, 1, 0, 0, 0], [1, -1, 1, 0, 0, 1, 0]])
PRODUCTS = len(DATA)
# A few rows wait for their weights, so they read only products 1 to 4, which hold all of a matrix. These tables are
# for the two halves of one row.
FEW_DATA, FEW_RESULT = np.array([[1, 1], [1, 0], [0, 1], [1, 1]]), np.array([[1, 0, 1, 0], [0, 1, 0, 1]])
# The algorithm saves an eighth of the products, and its weights are 1.75 times as large. So it needs this many rows.
MIN_ROWS = 96
BLOCK_PAIRS = 64  # of rows that share a panel of weights
THREAD_PAIRS = 48  # with this many pairs of rows, a thread's arithmetic hides its reading of all the weights
WIDEST_STRIP, DEEPEST_BLOCK = 192, 768  # in elements of a half
SUM_CYCLES = 9.5  # for each vector of the data and of the result, to add up the halves and to guard them
MAX_RATIO = 16  # between the norms of two rows or columns of weights that are added up
MOST_ZEROS = 0.1  # as a share of a row or column of weights; a few occur by chance


def may_have_few(rows: int) -> bool:
    """Whether some calls have enough rows for Strassen's algorithm, and others too few."""
    return smallest(rows) < MIN_ROWS <= most(rows)


def share_of_direct(rows: int, columns: int, depth: int, cpu: Cpu, memory_cycles: float) -> float:
    """Estimates the algorithm's time, as a share of the direct product's."""
    pairs, inputs = ceil_div(rows, 2), 4 * PRODUCTS * depth // 2  # the bytes of a pair between the stages
    products = PRODUCTS * product_cycles(pairs, columns // 2, depth // 2, cpu, memory_cycles)
    spills = min(pairs, BLOCK_PAIRS) * inputs > cpu.l2_bytes
    sums = rows * (depth + columns) / cpu.lanes * SUM_CYCLES + spills * pairs * inputs * SPILL_CYCLES
    return (products + sums) / product_cycles(rows, columns, depth, cpu, memory_cycles)


@dataclass(frozen=True)
class Halves:
    """How the weights are cut. Each strip of columns and each block of the depth has its own halves."""

    strips: int
    vectors: int  # in half a strip
    lanes: int
    blocks: int
    depth: int  # of half a block

    @classmethod
    def of(cls, rows: int, depth: int, columns: int, cpu: Cpu) -> "Halves":
        """`depth` and `columns` must each be a whole number of pairs of vectors."""
        pairs, vectors, steps = (
            ceil_div(rows if is_fixed(rows) else max(usual(rows), MIN_ROWS), 2),
            columns // (2 * cpu.lanes),
            depth // (2 * cpu.lanes),
        )

        def cost(width: int) -> float:
            """Each strip reads all the data again, and each thread should have two."""
            strips = vectors // width
            idle = ceil_div(strips, cpu.threads) * cpu.threads / strips if pairs < 2 * BLOCK_PAIRS else 1
            cycles = best_tile(pairs, width, cpu).cost(pairs, width, cpu) * strips
            return cycles * idle * (1 + 0.5 / (width * cpu.lanes))

        width = min(divisors(vectors, WIDEST_STRIP // cpu.lanes), key=cost)
        half = divisors(steps, DEEPEST_BLOCK // cpu.lanes)[-1]
        half = half if half * cpu.lanes >= DEEPEST_BLOCK // 6 else steps
        return cls(vectors // width, width, cpu.lanes, steps // half, half * cpu.lanes)

    def are_alike(self, weights: np.ndarray) -> bool:
        """Whether these weights, as [depth, column], can be added up without spoiling some outputs.

        Each row is added to one in the other half of its block, and each column to one in the other half of its strip,
        so each takes on its partner's rounding error. And an output must not feel an input whose weight for it is zero.
        """
        if (zeros := weights == 0).any() and max(zeros.mean(0).max(), zeros.mean(1).max()) > MOST_ZEROS:
            return False
        rows = np.einsum("kj,kj->k", weights, weights).reshape(self.blocks, 2, -1)
        columns = np.einsum("kj,kj->j", weights, weights).reshape(self.strips, 2, -1)
        return all((each.max(1) / MAX_RATIO**2 < each.min(1)).all() for each in (rows, columns))

    def weights(self, weights: np.ndarray) -> np.ndarray:
        """Adds up and packs weights of [depth, column] as [strip, block, product, vector, depth, lane]."""
        cut = weights.reshape(self.blocks, 2, self.depth, self.strips, 2, self.vectors, self.lanes)
        quarters = cut.transpose(3, 0, 1, 4, 5, 2, 6).reshape(self.strips, self.blocks, 4, -1)
        return WEIGHTS.astype("float32") @ quarters


@dataclass(frozen=True)
class Strassen(ProductForm, CpuKernel):
    """A product without a batch, for data whose depth is contiguous. Its two halves are the even and the odd rows.

    Where the rows may be too few, two kernels share the weights. Each does nothing in the calls that suit the other.
    A single pair of rows is left to their guard, whose direct sum reads the weights in the longest streams.
    """

    start: int
    rows: Dims
    halves: Halves
    store: Store
    for_few_rows: bool = False  # whether each row is multiplied on its own, directly

    @property
    def family(self) -> str:
        return "few_rows" if self.for_few_rows else "strassen"

    @property
    def own_rows(self) -> int:
        """The rows that this kernel computes in a call: all of them, or none."""
        rows = extent(self.rows)
        if not may_have_few(rows):
            return rows
        several, many = (smaller(rows // least, 1) for least in (3, MIN_ROWS))
        return rows * (several - many if self.for_few_rows else many)

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return 1, self.own_rows, self.columns, self.depth

    @property
    def executed_flops(self) -> int:
        return self.flops if self.for_few_rows else PRODUCTS * self.pairs * self.columns * self.depth // 2

    @property
    def pairs(self) -> int:
        return self.own_rows if self.for_few_rows else ceil_div(self.own_rows, 2)

    @property
    def columns(self) -> int:
        return 2 * self.halves.strips * self.halves.vectors * self.halves.lanes

    @property
    def depth(self) -> int:
        return 2 * self.halves.blocks * self.halves.depth

    def workload(self) -> tirx.PrimFunc:
        stages, halves, rows = Stages(self.operands), self.halves, extent(self.rows)
        data, weights = stages.buffers[:2]
        height, skipped, into, out_of = (1, 1, FEW_DATA, FEW_RESULT) if self.for_few_rows else (2, 0, DATA, RESULT)

        def combined(block: Index, product: Index, pair: Index, step: Index) -> Any:
            starts = [self.start + offset(self.rows, tirx.min(height * pair + odd, rows - 1)) for odd in range(height)]
            quarters = [data[start + (2 * block + half) * halves.depth + step] for start in starts for half in (0, 1)]
            return combination(into, product, quarters)

        def term(strip: Index, block: Index, product: Index, pair: Index, vector: Index, lane: Index, k: Index) -> Any:
            panel = ((strip * halves.blocks + block) * PRODUCTS + product + skipped) * halves.vectors
            panel += tirx.min(vector, halves.vectors - 1)
            return inputs[block, product, pair, k] * weights[(panel * halves.depth + k) * halves.lanes + lane]

        def finish(strip: Index, pair: Index, vector: Index, odd: Index, half: Index, lane: Index) -> Any:
            totals = [
                add_all(products[strip, block, each, pair, vector, lane] for block in range(halves.blocks))
                for each in range(len(into))
            ]
            at = (height * pair + odd, ((2 * strip + half) * halves.vectors + vector) * halves.lanes + lane)
            value = combination(out_of, 2 * odd + half, totals)
            store = self.store.with_let(stages.buffers, at, (rows, self.columns), value)
            return tirx.IfThenElse(at[0] < rows, store, None)

        strip, place = {"strip": halves.strips}, {"block": halves.blocks, "product": len(into)}
        tile = {"pair": self.pairs, "vector": halves.vectors, "lane": halves.lanes}
        padded = tile | {"pair": self.pairs + MAX_ROWS, "vector": halves.vectors + MAX_VECTORS}
        inputs = stages.compute("inputs", place | {"pair": padded["pair"], "k": halves.depth}, combined)
        sums = stages.reduce("sums", strip | place | padded, {"k": halves.depth}, term)
        products = stages.compute("products", strip | place | tile, lambda *at: sums[at])
        quarters = {"pair": self.pairs, "vector": halves.vectors, "odd": height, "half": 2, "lane": halves.lanes}
        stages.store("result", strip | quarters, finish)
        fewest = 1 if self.for_few_rows else (MIN_ROWS if may_have_few(rows) else smallest(rows)) // 2
        return with_notes(stages.function(), FMA, self.pairs, max(fewest, 1))

    @property
    def _usual_pairs(self) -> int:
        rows = extent(typical(self, extent(self.rows), 4 * BLOCK_PAIRS).rows)
        return min(rows, MIN_ROWS) if self.for_few_rows else ceil_div(rows, 2)

    def sketches(self, cpu: Cpu) -> Sequence[Sketch]:
        # Threads that take blocks of rows keep their data in their own cache, but each reads all the weights.
        by_rows = self._usual_pairs >= THREAD_PAIRS * cpu.threads or self.halves.strips < cpu.threads
        choices = [by_rows, not by_rows] if cpu.threads > 1 else [True]
        return [functools.partial(self._schedule, by_rows=choice) for choice in choices]

    def _schedule(self, sch: s_tir.Schedule, cpu: Cpu, by_rows: bool) -> None:
        pairs, halves = self._usual_pairs, self.halves
        tile = best_tile(pairs, halves.vectors, cpu)
        row_tiles = ceil_div(pairs, tile.rows)
        default_block = even_block(
            row_tiles,
            ceil_div(MIN_ROWS if self.for_few_rows else BLOCK_PAIRS, tile.rows),
            cpu.threads if by_rows else 1,
        )
        height, width = choose_tile(sch, tile, pairs, halves.vectors, cpu)

        strip, pair, _, odd, half, lane = sch.get_loops(sch.get_sblock("result"))
        block, *_ = sch.split(pair, [None, choose_block(sch, row_tiles, default_block), height])
        sch.reorder(block, strip)
        if cpu.threads > 1:
            sch.parallel(block if by_rows else strip)
        as_register_tile(sch, [odd, half, lane])

        *_, pair, vector, lane = compute_in(sch, products := sch.get_sblock("products"), strip)
        row_tile, row = sch.split(pair, [None, height])
        column_tile, vector = sch.split(vector, [None, width])
        sch.reorder(column_tile, row_tile, row, vector)
        as_register_tile(sch, [row, vector, lane])
        accumulate_in_registers(
            sch, row_tile, cpu, [halves.depth], prefetch=True, far_result=True, few_rows=self.for_few_rows
        )

        depth_block, product, pair, k = compute_in(sch, inputs := sch.get_sblock("inputs"), block)
        step, lane = sch.split(k, [None, halves.lanes])
        sch.reorder(pair, depth_block, step, product)
        if not by_rows:
            sch.parallel(pair)
        as_register_tile(sch, [product, lane])
        # Odd numbers of cache lines between rows and between products spread them over the cache's sets.
        for stage, axis in ((inputs, 2), (inputs, 1), (products, 2)):
            sch.storage_align(stage, 0, axis=axis, factor=32, offset=16)
