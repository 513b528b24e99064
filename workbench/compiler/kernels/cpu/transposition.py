"""Maps whose result lies in another order than their inputs. They turn square tiles round in registers."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvm import tirx

from workbench.compiler.kernels.access import Index, regroup
from workbench.compiler.kernels.blocks import Operand, Vectors
from workbench.compiler.kernels.cpu.elementwise import Map
from workbench.compiler.kernels.cpu.kernel import PARALLEL_WORK, CpuKernel
from workbench.compiler.kernels.expressions import Store, accesses, cast, evaluate, gathers
from workbench.compiler.kernels.forms import MapForm
from workbench.compiler.kernels.kernel import ceil_div
from workbench.compiler.kernels.loop_writer import LoopWriter
from workbench.compiler.symbolic import is_fixed
from workbench.compiler.targets.cpu import Cpu

BLOCK_TILES = 16  # along each side of a block, whose lines and pages then stay in the caches
SHORTEST = 3  # of a tile's sides


@dataclass(frozen=True)
class Axes:
    """The axes of a part, cut so that every access walks each of them evenly."""

    sizes: tuple[int, ...]
    read: int  # the axis along which the inputs are contiguous
    written: int
    long: int  # of those two, the one whose tiles follow each other, so that the far side is walked in streams

    @classmethod
    def of(cls, store: Store, size: int, lanes: int) -> Self | None:
        """Returns None unless the part reads along one axis and writes along another."""
        walks = [each.dims for each in (store.target, *accesses(store.formula))]
        if not is_fixed(size, *(number for dims in walks for pair in dims for number in pair)) or gathers(
            store.formula
        ):
            return None
        ends = sorted({1, *(math.prod(n for n, _ in dims[at:]) for dims in walks for at in range(len(dims)))})
        if any(outer % inner for inner, outer in itertools.pairwise(ends)):
            return None
        sizes = tuple(outer // inner for inner, outer in itertools.pairwise(ends))[::-1]
        target, *sources = ([group[0][1] for group in regroup(dims, sizes) or ()] for dims in walks)
        # What is broadcast is small, so it does not decide.
        whole = [strides for strides in sources if all(strides) and 1 in strides]
        if 1 not in target or not whole:
            return None
        written, read = target.index(1), Counter(each.index(1) for each in whole).most_common(1)[0][0]
        short, long = sorted((sizes[read], sizes[written]))
        if read == written or short < SHORTEST or long < lanes // 2:
            return None
        return cls(sizes, read, written, written if abs(target[read]) > abs(whole[0][written]) else read)


@dataclass(frozen=True)
class Transposition(MapForm, CpuKernel):
    """Its loops are written out, so its schedule decides nothing."""

    cpu: Cpu

    @staticmethod
    def suits(operands: Sequence[Operand], parts: Sequence[tuple[Store, int]], cpu: Cpu) -> bool:
        is_plain = operands[-1].dtype == "float32" and is_fixed(*(each.size for each in operands))
        return is_plain and any(Axes.of(*part, cpu.lanes) for part in parts)

    def workload(self) -> tirx.PrimFunc:
        code = LoopWriter(self.operands)
        for store, size in self.parts:
            is_parallel = self.cpu.threads > 1 and size > PARALLEL_WORK
            if axes := Axes.of(store, size, self.cpu.lanes):
                self._in_tiles(code, store, axes, is_parallel)
                continue
            rows, columns = Map((), (), self.cpu.lanes).layout(store, size)
            with code.jobs("row", rows, is_parallel) as row, code.vectors(columns) as column:
                code.emit(store.statement(code.buffers, (row, column), (rows, columns.size)))
        return code.function()

    def _in_tiles(self, code: LoopWriter, store: Store, axes: Axes, is_parallel: bool) -> None:
        sides = {axis: Vectors(axes.sizes[axis], self.cpu.lanes) for axis in (axes.read, axes.written)}
        blocks = [ceil_div(sides[n].count, BLOCK_TILES) if n in sides else size for n, size in enumerate(axes.sizes)]
        with code.jobs("block", math.prod(blocks), is_parallel) as block:
            at = [block // math.prod(blocks[n + 1 :]) % count for n, count in enumerate(blocks)]
            order = sorted(sides, key=lambda axis: axis == axes.long)
            firsts = {axis: at[axis] * ceil_div(sides[axis].count, blocks[axis]) for axis in order}
            counts = {f"tile{axis}": ceil_div(sides[axis].count, blocks[axis]) for axis in order}
            with code.loops(counts) as tiles:
                for axis, tile in zip(order, tiles, strict=True):
                    at[axis] = sides[axis].element(firsts[axis] + tile, 0)
                self._tile(code, store, axes, at, sides[axes.read].lanes, sides[axes.written].lanes)

    def _tile(self, code: LoopWriter, store: Store, axes: Axes, corner: list[Index], wide: int, tall: int) -> None:
        """Reads `tall` vectors of `wide` lanes, and writes `wide` vectors of `tall` lanes."""
        side = 1 << (max(wide, tall) - 1).bit_length()

        def place(along_read: Index, along_written: Index) -> list[Index]:
            steps = {axes.read: along_read, axes.written: along_written}
            return [first + steps.get(axis, 0) for axis, first in enumerate(corner)]

        def vector(row: int) -> tirx.Ramp:
            return tirx.Ramp(row * side, 1, side)

        tile, distance = code.allocate("tile", (side * side,)), 1
        if min(wide, tall) < side:
            with code.register_tile({"row": side, "lane": side}) as (row, lane):
                code.assign(tile, [row * side + lane], 0)
        with code.register_tile({"row": tall, "lane": wide}) as (row, lane):
            value = evaluate(store.formula, code.buffers, place(lane, row), axes.sizes)
            code.assign(tile, [row * side + lane], cast(value, "float32"))
        while distance < side:  # each pass swaps the squares of this size that lie off the diagonal
            turned = code.allocate("turned", (side * side,))
            for row in range(side):
                pair = [_fenced(tile[vector(each)]) for each in (row & ~distance, row | distance)]
                lanes = [(lane & ~distance | row & distance) + side * bool(lane & distance) for lane in range(side)]
                code.assign(turned, [vector(row)], tirx.Shuffle(pair, lanes))
            tile, distance = turned, 2 * distance
        with code.register_tile({"row": wide, "lane": tall}) as (row, lane):
            address: Any = store.target.address(place(row, lane), axes.sizes)
            code.assign(code.buffers[-1], [address], tile[row * side + lane])


def _fenced(value: Any) -> Any:
    """Keeps LLVM from merging the passes' shuffles, which it would then do with four times the instructions."""
    return tirx.call_llvm_pure_intrin(str(value.ty.dtype), "llvm.arithmetic.fence", value)
