"""The register-tiled matrix product at the heart of dense, direct and Winograd kernels."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from workbench.compiler.kernels.cpu.dots import DOT, FMA, Dot
from workbench.compiler.kernels.cpu.kernel import compute_locally
from workbench.compiler.kernels.kernel import as_register_tile, ceil_div, choose, divisors
from workbench.compiler.symbolic import Symbolic, most, smallest
from workbench.compiler.targets.cpu import Cpu
from workbench.runtime.ranges import SIZES

# On a loop whose body is one register tile: local sums, then a store that is guarded at the edges.
TILE = "workbench.tile"
# On the loop over the tiles that share a panel of weights (operand 1): how many panels ahead to fetch into L2,
PREFETCH = "workbench.prefetch"
# and how many steps of the reduction ahead into L1.
PREFETCH_STEPS = "workbench.prefetch_steps"
# On that loop: whether each tile fetches the lines of its epilogue.
PREFETCH_RESULT = "workbench.prefetch_result"
# On a loop that reads the weights in streams: how many bytes ahead to fetch. And the name of the loop over them.
PREFETCH_STREAM, STREAM = "workbench.prefetch_stream", "stream"
# On a loop over (block of the depth, panel), whose panels do not follow each other in memory.
DEPTH_BLOCKS, PANEL_VECTORS = "workbench.depth_blocks", "workbench.panel_vectors"

# On a function whose rows vary: their number, as a parameter's place, its factor and a constant; and the fewest
# that a call has if it is not empty.
ROWS, FEWEST_ROWS = "workbench.rows", "workbench.fewest_rows"
ROW = "v_row", "v_tile", "v_pair"  # what the products call the axis of their rows

# Accumulators extend this far past their matrix, so that an edge tile needs no branch.
MAX_ROWS = 14
MAX_VECTORS = 8

# An FMA unit with a latency of four cycles needs this many independent sums, with a margin.
SUMS_IN_FLIGHT = 5
SPILL_CYCLES = 0.08  # per byte between the stages of a kernel, where that leaves L2


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int

    def cost(self, rows: int, vectors: int, cpu: Cpu) -> float:
        """Estimates the cycles of one step of a product's sum, from the slowest of arithmetic, latency and loads."""
        arithmetic = max(self.rows * self.vectors / cpu.fma_units, SUMS_IN_FLIGHT)
        cycles = max(arithmetic, (self.rows + self.vectors) / 1.6) + 0.08 * self.vectors + 0.02 * self.rows
        return ceil_div(rows, self.rows) * ceil_div(vectors, self.vectors) * cycles


@functools.lru_cache(maxsize=4096)
def best_tile(rows: int, vectors: int, cpu: Cpu, dot: Dot = FMA) -> Tile:
    """The cheapest tile whose sums, weights and data all stay in registers."""

    def registers(height: int, width: int) -> int:
        sums, weights = dot.registers[0] * height * width, dot.registers[1] * (width if height > 1 else 1)
        return sums + weights + (height if dot.emit_pair else 2 * height if cpu.multiplies_by_lane else 1)

    tiles = [
        Tile(height, width)
        for height in range(1, min(rows, 8) + 1)  # each row also takes an address register
        for width in range(1, min(vectors, MAX_VECTORS) + 1)
        if registers(height, width) <= cpu.registers and not (dot.emit_pair and height % 2 and height < rows)
    ]
    return min(tiles, key=lambda tile: tile.cost(rows, vectors, cpu))


def product_cycles(rows: int, columns: int, depth: int, cpu: Cpu, memory_cycles: float) -> float:
    """Estimates the cycles of a product whose weights come from memory, at `memory_cycles` a byte."""
    vectors = ceil_div(columns, cpu.lanes)
    arithmetic = best_tile(rows, vectors, cpu).cost(rows, vectors, cpu) * depth
    return math.hypot(arithmetic, 4 * depth * columns * memory_cycles)  # the two overlap in part


def with_notes(function: tirx.PrimFunc, dot: Dot, rows: int, fewest: int = 0) -> tirx.PrimFunc:
    """Tells the loop passes which instruction a product's tiles take, and where they end."""
    function = function if dot is FMA else function.with_attr(DOT, dot.name)
    if not isinstance(rows, Symbolic):
        return function
    size, factor, constant = rows.linear
    formulas = list(function.attrs[SIZES])
    place = len(function.params) - 1 - len(formulas) + formulas.index(repr(size))
    return function.with_attrs({ROWS: [place, factor, constant], FEWEST_ROWS: fewest or smallest(rows)})


def choose_tile(sch: s_tir.Schedule, default: Tile, rows: int, vectors: int, cpu: Cpu) -> tuple[Any, Any]:
    widest = MAX_VECTORS if rows < 3 else cpu.registers // 8 + 2
    return (
        choose(sch, range(1, min(rows, cpu.registers // 2, MAX_ROWS) + 1), default.rows),
        choose(sch, range(1, min(vectors, widest) + 1), default.vectors),
    )


def accumulate_in_registers(
    sch: s_tir.Schedule,
    tile_loop: Any,
    cpu: Cpu,
    depth: list[int],
    prefetch: bool,
    far_result: bool,
    dot: Dot = FMA,
    name: str = "sums",
    few_rows: bool = False,
) -> None:
    """Computes the block `name` under `tile_loop`. Its axes are (outer..., row, vector, lane, depth...).

    `prefetch` and `far_result` say whether the weights and the epilogue's operands lie beyond L2. `few_rows` says
    that some calls may have a single tile, whose weights then come straight from memory.
    """
    loops = compute_locally(sch, name, tile_loop, 3 + len(depth))
    row, vector, lane = loops[: -len(depth)]
    *taps, innermost = loops[-len(depth) :]
    steps = divisors(depth[-1], 8)
    step, unrolled = sch.split(innermost, [None, choose(sch, steps, max(s for s in steps if s <= dot.unrolled))])
    sch.reorder(*taps, step, unrolled, row, vector, lane)
    as_register_tile(sch, [unrolled, row, vector, lane])
    sch.decompose_reduction(sch.get_sblock(name), (*taps, step)[0])
    sch.annotate(tile_loop, TILE, 1)
    sch.annotate(tile_loop, PREFETCH, choose(sch, [0, 1, 2], int(prefetch)))
    sch.annotate(tile_loop, PREFETCH_RESULT, choose(sch, [0, 1], int(far_result)))
    if cpu.lanes == 16:  # each vector of weights is a new cache line, which is more than the hardware foresees
        leaves_l1 = 2 * 64 * most(math.prod(depth)) * dot.words[1] >= cpu.l1_bytes // 2
        sch.annotate(tile_loop, PREFETCH_STEPS, choose(sch, [0, 4, 8, 16], (32 if few_rows else 8) * leaves_l1))
