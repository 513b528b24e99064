"""Winograd convolution: transform input tiles, multiply each position by its weights, transform back."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from tvm import s_tir, tirx

from workbench.compiler.kernels.access import Image, Index
from workbench.compiler.kernels.blocks import Stages, Vectors
from workbench.compiler.kernels.cpu.dots import FMA, Dot
from workbench.compiler.kernels.cpu.kernel import CpuKernel, choose_block, compute_locally, even_block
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
from workbench.compiler.kernels.cpu.transforms import MAX_PRODUCTS, Transform, transformed_input, transformed_output
from workbench.compiler.kernels.expressions import Store, add_all, cast
from workbench.compiler.kernels.forms import ProductForm
from workbench.compiler.kernels.kernel import Sketch, as_register_tile, ceil_div, choose, compute_in, divisors
from workbench.compiler.symbolic import typical, usual
from workbench.compiler.targets.cpu import Cpu

# The cost model's constants, in cycles.
TRANSFORM_CYCLES = 5.0  # per vector through a transform

CROSSING = 4  # passing a transformed value to another thread costs as much as reading this many weights
MANY_TILES = 160  # enough for the largest blocks

Pair = tuple[Transform, Transform]


def _transforms(taps: int) -> list[Transform]:
    sizes = range(taps + 1, MAX_PRODUCTS + 1) if taps > 1 else [1]
    return [Transform(size - taps + 1, taps) for size in sizes]


def _stays_in_cache(weight_bytes: int, tile_bytes: int, cpu: Cpu) -> bool:
    return weight_bytes + 2 * tile_bytes <= cpu.l2_bytes * 7 // 8


def estimated_cycles(
    window: Sequence[int],
    output: Sequence[int],
    channels: int,
    filters: int,
    cpu: Cpu,
    memory_cycles: float,
    with_caches: bool = True,
    step: int = 1,
) -> dict[Pair | None, float]:
    """Estimates the cycles for each pair of transforms. The key None stands for direct convolution.

    Each product takes `step` channels at once.
    """
    batch, height, width = output
    vectors = ceil_div(filters, cpu.lanes)

    def products(rows: int, depth: int) -> float:
        return product_cycles(rows, filters, depth, cpu, memory_cycles)

    def cost(pair: Pair) -> float:
        tiles = batch * ceil_div(height, pair[0].outputs) * ceil_div(width, pair[1].outputs)
        positions = pair[0].size * pair[1].size
        per_vector = TRANSFORM_CYCLES * (pair[0].size + pair[1].size + 4) / 16
        transforms = tiles * (ceil_div(channels, cpu.lanes) + vectors) * per_vector
        between = 4 * positions * (channels // step + filters)  # the bytes of a tile between the stages
        spills = with_caches and not _stays_in_cache(4 * positions * channels // step * filters, 6 * between, cpu)
        return positions * (products(tiles, channels // step) + transforms) + spills * tiles * between * SPILL_CYCLES

    # Direct convolution is the more exact, so it wins a near tie.
    direct = 0.95 * products(batch * height * width, math.prod(window) * channels // step)
    pairs = itertools.product(_transforms(window[0]), _transforms(window[1]))
    return {None: direct} | {pair: cost(pair) for pair in pairs if channels >= step * cpu.lanes}


def transformed_weights(weights: np.ndarray, transforms: Pair, channels: Vectors) -> np.ndarray:
    """Transforms [filter, channel, y, x] to [position, channel, filter], with channels in whole vectors."""
    both = np.kron(*(each.matrices.weight for each in transforms))
    filters, count = weights.shape[:2]
    # The last vector repeats channels of the one before, which must not count twice.
    last, repeated = (channels.count - 1) * channels.lanes, channels.count * channels.lanes - count
    result = np.zeros((len(both), count + repeated, filters), "float32")
    for channel in range(count):  # so that the float64 products stay in the cache
        result[:, channel + repeated * (channel >= last)] = both @ weights[:, channel].reshape(filters, -1).T
    return result


@dataclass(frozen=True)
class Winograd(ProductForm, CpuKernel):
    """A stride-one convolution. Operand 1 holds the transformed weights, packed as for `Gemm`."""

    image: Image
    output: tuple[int, ...]  # batch, height, width
    channels: Vectors
    filters: Vectors
    transforms: Pair
    store: Store
    zero: int = 0  # of quantised data, which is padded with it
    dot: Dot = FMA
    transform_type: ClassVar[str] = "float32"

    @property
    def family(self) -> str:
        return self.dot.prefix + "winograd"

    @property
    def step(self) -> int:
        """The channels that one step of a sum takes."""
        return self.dot.terms

    def spare_registers(self, cpu: Cpu) -> int:
        return self.dot.spare_registers

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        depth = self.channels.size * self.transforms[0].taps * self.transforms[1].taps
        return 1, math.prod(self.output), self.filters.size, depth

    @property
    def executed_flops(self) -> int:
        return 2 * self._positions * math.prod(self.grid) * self.filters.size * self.channels.size

    @property
    def grid(self) -> tuple[int, int, int]:
        batch, height, width = self.output
        return (batch, ceil_div(height, self.transforms[0].outputs), ceil_div(width, self.transforms[1].outputs))

    @property
    def _positions(self) -> int:
        return self.transforms[0].size * self.transforms[1].size

    def corner(self, tile: Index) -> tuple[Index, Index, Index]:
        """The sample, row and column of a tile's first output."""
        (down, across), (_, grid_rows, grid_columns) = self.transforms, self.grid
        row = tile // grid_columns
        return row // grid_rows, row % grid_rows * down.outputs, tile % grid_columns * across.outputs

    def pixel(self, data: Any, batch: Index, y: Index, x: Index, channel: Index) -> Any:
        return cast(self.image.pixel_or_zero(data, batch, y, x, channel, self.zero), self.transform_type)

    def convolution(self, transformed: Any) -> Any:
        """Returns the convolution's value, given the result of the output transform."""
        return transformed

    def workload(self) -> tirx.PrimFunc:
        stages, channels, filters = Stages(self.operands), self.channels, self.filters
        data, weights = stages.buffers[:2]
        (down, across), tiles, steps = self.transforms, math.prod(self.grid), channels.lanes // self.step
        input_type, sum_type = self.dot.weights, self.dot.sums

        def input_column(tile: Index, vector: Index, j: Index, i: Index, lane: Index) -> Any:
            batch, top, left = self.corner(tirx.min(tile, tiles - 1))
            channel = channels.element(vector, lane)
            pixels = [self.pixel(data, batch, top + y, left + j, channel) for y in range(down.size)]
            return transformed_input(down, i, pixels)

        def input_tile(tile: Index, i: Index, j: Index, vector: Index, lane: Index) -> Any:
            row = [half_in[tile, vector, x, i, lane] for x in range(across.size)]
            return cast(transformed_input(across, j, row), input_type)

        def product(i: Index, j: Index, tile: Index, vector: Index, lane: Index, outer: Index, inner: Index) -> Any:
            panel = (i * across.size + j) * filters.count + tirx.min(vector, filters.count - 1)
            at = ((panel * channels.count + outer) * steps + inner) * filters.lanes + lane
            return add_all(
                cast(inputs[tile, i, j, outer, inner * self.step + part], sum_type)
                * cast(weights[at * self.step + part], sum_type)
                for part in range(self.step)
            )

        def by_tile(tile: Index, i: Index, j: Index, vector: Index, lane: Index) -> Any:
            return sums[i, j, tile, vector, lane]

        def output_column(tile: Index, vector: Index, j: Index, y: Index, lane: Index) -> Any:
            return transformed_output(down, y, [products[tile, i, j, vector, lane] for i in range(down.size)])

        def finish(tile: Index, vector: Index, y: Index, x: Index, lane: Index) -> Any:
            value = transformed_output(across, x, [half_out[tile, vector, j, y, lane] for j in range(across.size)])
            batch, top, left = self.corner(tile)
            at = (batch, top + y, left + x, filters.element(vector, lane))
            store = self.store.with_let(stages.buffers, at, (*self.output, filters.size), self.convolution(value))
            return tirx.IfThenElse(tirx.all(top + y < self.output[1], left + x < self.output[2]), store, None)

        real_tiles, rows = {"tile": tiles}, {"tile": tiles + MAX_ROWS}
        position, depth = {"i": down.size, "j": across.size}, {"outer": channels.count, "inner": steps}
        half_in_axes = rows | {"vector": channels.count, "j": across.size, "i": down.size, "lane": channels.lanes}
        half_in = stages.compute("half_in", half_in_axes, input_column, self.transform_type)
        inputs = stages.compute("inputs", rows | position | channels.axes, input_tile, input_type)
        sum_axes = position | rows | filters.axes | {"vector": filters.count + MAX_VECTORS}
        sums = stages.reduce("sums", sum_axes, depth, product, dtype=sum_type)
        products = stages.compute("products", real_tiles | position | filters.axes, by_tile, sum_type)
        tile_axes = real_tiles | {"vector": filters.count}
        half_out_axes = tile_axes | {"j": across.size, "y": down.outputs, "lane": filters.lanes}
        half_out = stages.compute("half_out", half_out_axes, output_column, sum_type)
        stages.store("result", tile_axes | {"y": down.outputs, "x": across.outputs, "lane": filters.lanes}, finish)
        return with_notes(stages.function(), self.dot, tiles)

    def sketches(self, cpu: Cpu) -> Sequence[Sketch]:
        # Threads that take whole blocks keep their tiles in their own cache, but each reads all the weights.
        tiles, channels, filters = usual(math.prod(self.grid)), self.channels.size, self.filters.size
        shares_less = CROSSING * tiles * (channels + filters) >= cpu.threads * channels * filters
        whole_blocks = tiles >= (12 if shares_less else 40) * cpu.threads
        choices = [whole_blocks, not whole_blocks] if cpu.threads > 1 else [True]
        return [functools.partial(self._schedule, whole_blocks=each) for each in choices]

    def _schedule(self, sch: s_tir.Schedule, cpu: Cpu, whole_blocks: bool) -> None:
        tiles, vectors = math.prod(typical(self, math.prod(self.grid), MANY_TILES).grid), self.filters.count
        register_tile = best_tile(tiles, vectors, cpu)
        row_tiles, weight_bytes = ceil_div(tiles, register_tile.rows), self.operands[1].size * 4 // self.step
        tile_bytes = 4 * register_tile.rows * self._positions * (self.channels.size // self.step + self.filters.size)
        if _stays_in_cache(weight_bytes, tile_bytes, cpu):
            most = min((cpu.l2_bytes * 7 // 8 - weight_bytes) // tile_bytes, 4)
        else:  # each block reads all the weights, so large ones need large blocks
            most = 4 if weight_bytes <= 2 * cpu.l2_bytes else 10
        default_block = even_block(row_tiles, most, cpu.threads if whole_blocks else 1)
        height, width = choose_tile(sch, register_tile, tiles, vectors, cpu)
        block_size = choose_block(sch, row_tiles, default_block, most=48)

        tile, vector, _, x, lane = sch.get_loops(sch.get_sblock("result"))
        block, *within = sch.split(tile, [None, block_size, height])
        output_loop = sch.fuse(*within)
        if cpu.threads > 1:
            sch.parallel(block if whole_blocks else output_loop)
        as_register_tile(sch, [x, lane])
        as_register_tile(sch, compute_locally(sch, "half_out", vector, 2))

        tile, i, j, vector, lane = compute_in(sch, products := sch.get_sblock("products"), block)
        row_tile, row = sch.split(tile, [None, height])
        column_tile, vector = sch.split(vector, [None, width])
        sch.reorder(i, j, column_tile, row_tile, row, vector)
        if not whole_blocks:
            sch.parallel(sch.fuse(i, j))
        as_register_tile(sch, [row, vector, lane])
        depth = [self.channels.count, self.channels.lanes // self.step]
        far_result = default_block * tile_bytes + weight_bytes > cpu.l2_bytes
        accumulate_in_registers(sch, row_tile, cpu, depth, weight_bytes > cpu.l2_bytes // 2, far_result)

        input_loop, tile_i, tile_j, vector, lane = compute_in(sch, inputs := sch.get_sblock("inputs"), block)
        # A few vectors at a time share the work on each pixel's address and mask.
        groups = divisors(self.channels.count, 8)
        group, vector = sch.split(vector, [None, choose(sch, groups, groups[-1])])
        sch.reorder(group, tile_i, vector, tile_j)
        if not whole_blocks:
            sch.parallel(input_loop)
        as_register_tile(sch, [tile_j, lane])
        vector, j, i, lane = compute_locally(sch, "half_in", group, 4)
        sch.reorder(j, vector)
        as_register_tile(sch, [i, lane])

        for stage, line in ((inputs, 16 * self.step), (products, 16)):
            # Odd numbers of cache lines between tiles and between positions spread them over the cache's sets.
            for axis in (0, 2):
                sch.storage_align(stage, 0, axis=axis, factor=2 * line, offset=line)
