"""What the tile sizes in TVM's space for a CPU mean to the hardware: registers, loads and cache traffic.

These features mean the same for every convolution and matrix product, and need no trace to be replayed.
"""

from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx
from tvm.s_tir import meta_schedule as ms

from workbench.compiler.ir import nodes_of
from workbench.compiler.spaces.decisions import DecisionSpace
from workbench.compiler.targets.cpu import Cpu

STRUCTURE, ANNOTATION = "SSRSRS", "meta_schedule.tiling_structure"  # levels of spatial and reduction loops
MAX_VECTOR, MAX_STRIDE, LINE = 64, 4, 16  # in elements: TVM's longest vector, the longest cheap stride, a cache line
WAY = 1024  # elements, after which addresses fall into the same sets of a cache again
INLINED, AT_ROOT = -2, -1  # places for the stage that pads the input
# Rough figures, which trials then correct.
FMA_CYCLES, LOOP_CYCLES = 4, 2  # until a sum can be added to again, and to enter and leave a loop
SHUFFLE_CYCLES, ODD_STORE_CYCLES = 1.5, 10  # to gather a register from two, and to store 3, 5, 6... of its lanes
FROM_L2, FROM_L3 = 12, 2.5  # elements a cycle
LLVM_UNROLLS = 16  # statements
TILE_FEATURES, LOOP_FEATURES = 3, 6  # the first features say which register tile a point has, and which inner loop
UNROLLED = 4  # the feature that counts the statements of that loop


class Tiling:
    """One sketch, in which a single block has all its loops split into the levels of STRUCTURE."""

    def __init__(self, space: DecisionSpace, sketch: int, block: s_tir.SBlock, cpu: Cpu) -> None:
        self._cpu, instructions = cpu, space.sketches[sketch][0]
        samples = [each for each in instructions if each[0].startswith("Sample")]

        def knobs(kind: str) -> list[tuple[int, np.ndarray]]:
            slots = [space.slot(sketch, number) for number, each in enumerate(samples) if each[0] == kind]
            return [(slot, np.array(space.knobs[slot].shown)) for slot in slots]

        self._tiles, self._unrolls = knobs("SamplePerfectTile"), knobs("SampleCategorical")
        self._places = knobs("SampleComputeLocation")
        self._sizes = np.array([int(each.dom.extent) for each in block.iter_vars])
        self._is_sum = np.array([each.iter_type == tirx.IterVar.CommReduce for each in block.iter_vars])
        if [(options[0].prod(), len(options[0])) for _, options in self._tiles] != [
            (size, STRUCTURE.count("R" if is_sum else "S"))
            for size, is_sum in zip(self._sizes, self._is_sum, strict=True)
        ]:
            raise ValueError("the tiles are not those of the block's loops")
        # Each loop's level, axis and factor, from the outermost.
        self._loops = np.array(
            [
                (level, axis, STRUCTURE[:level].count(kind))
                for level, kind in enumerate(STRUCTURE)
                for axis in np.flatnonzero(self._is_sum == (kind == "R"))
            ]
        )
        regions = [*(each for each in block.reads if not each.source.same_as(block.writes[0].source)), block.writes[0]]
        self._accesses = [_Access(each, [axis.var for axis in block.iter_vars]) for each in regions]
        loops = [name for kind, inputs, *_ in instructions if kind == "Reorder" for name in inputs]
        fused = [inputs[1] for kind, inputs, *_ in instructions if kind == "ReverseComputeAt" and inputs[1] in loops]
        self._fused_level = 1 + self._loops[loops.index(fused[0]), 0] if fused else 0
        self.products = float(self._sizes.prod())

    def describe(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's features, and a rough count of the cycles that it takes."""
        cpu, count, (levels, axes, _) = self._cpu, len(points), self._loops.T
        factors = [options[points[:, slot]] for slot, options in self._tiles]
        extents = np.column_stack([factors[axis][:, part] for _, axis, part in self._loops]).astype(float)
        outer, middle, outer_sum, inner, inner_sum, tile = (extents[:, levels == n].prod(axis=1) for n in range(6))
        # The extent of each axis within each loop, and how often each loop is entered.
        spans = np.ones((count, len(axes) + 1, len(self._sizes)))
        spans[:, np.arange(len(axes)), axes] = extents
        spans = np.cumprod(spans[:, ::-1], axis=1)[:, ::-1]
        entries = np.column_stack([np.ones(count), np.cumprod(extents, axis=1)])
        shapes = [1 + (spans - 1) @ each.moves for each in self._accesses]
        footprints, claims = np.swapaxes(list(map(_Access.footprint, self._accesses, shapes)), 0, 1)
        first = int(np.argmax(levels == 5))

        vector, pieces = self._vector(spans[:, first])
        sums, steps = tile / vector * pieces, inner_sum * np.where(inner == 1, outer_sum, 1)
        place, copies = self._padding(points, extents, entries, shapes[0])
        limit = self._unrolls[0][1][points[:, self._unrolls[0][0]]] if self._unrolls else np.zeros(count)
        statements = np.cumprod(extents[:, ::-1], axis=1) * (pieces / vector)[:, None]
        unrolled = np.where(statements <= np.maximum(limit, LLVM_UNROLLS)[:, None], statements, 1).max(axis=1)
        reuse = np.where(unrolled >= sums * inner_sum, self._reuse(extents), 1)
        loads, shuffles = self._loads(spans[:, first], vector, pieces, place == INLINED, reuse)
        in_memory = np.where(unrolled < sums, sums, np.maximum(sums + np.minimum(loads, 3) - cpu.registers, 0))
        step = np.maximum.reduce([sums / cpu.fma_units, loads / 2, np.full(count, FMA_CYCLES)]) + loads / 8
        stores = sums + ODD_STORE_CYCLES * tile / vector * (np.bitwise_count(vector.astype(int) % cpu.lanes) > 1)
        arithmetic = (step + SHUFFLE_CYCLES * shuffles + in_memory + (stores + LOOP_CYCLES) / steps) / tile

        claims[:-1][reuse > 1] = 0  # what LLVM keeps lies close together, on the stack
        claimed = claims.max(axis=0)
        into_l1, into_l2 = (
            _traffic(footprints.sum(axis=0), claimed, entries, size / 4) / self.products
            for size in (cpu.l1_bytes, cpu.l2_bytes)
        )
        memory = into_l1 / FROM_L2 + into_l2 / FROM_L3
        jobs = np.minimum(
            outer * (1 if self._fused_level == 1 else middle),
            entries[np.arange(count), np.where(place < 0, -1, place + 1)],
        )
        idle = np.ceil(jobs / cpu.threads) * cpu.threads / jobs
        cycles = (np.hypot(arithmetic, memory) + copies) * idle

        rows = spans[:, first, ~self._is_sum][:, -3:-1].max(axis=1, initial=1)
        columns = [
            *(vector, sums, rows, steps, unrolled, np.full(count, 2**self._fused_level)),
            *(inner_sum, inner, loads / sums, 1 + in_memory, vector / pieces / cpu.lanes, 1 + limit),
            *(into_l1, into_l2, 1e-4 + copies, 1 + (place == INLINED), idle, np.minimum(jobs, 64 * cpu.threads)),
            *(footprints.sum(axis=0)[:, np.argmax(levels == level)] for level in (2, 3)),
            1 + claimed[:, np.argmax(levels == 4)],
            *(reuse.max(axis=0), 1 + shuffles, cycles),
        ]
        return np.log2(np.column_stack(columns)), cycles * self.products / cpu.threads

    @property
    def traits(self) -> np.ndarray:
        """Features of the whole kernel: its work, the length of its sums and of its rows, its window and stride."""
        last = np.flatnonzero(~self._is_sum)[-1]
        sums, strides = self._sizes[self._is_sum], [each.strides[last] for each in self._accesses]
        return np.log2([self.products, sums.prod(), self._sizes[last], sums[1:].prod(), max(strides)])

    def _vector(self, tile: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lanes that TVM vectorises, and their registers. It joins two axes where no buffer has a gap."""
        *others, last = np.flatnonzero(~self._is_sum)
        vector = tile[:, last]
        for axis in others[-1:]:
            joins = np.all([each.strides[axis] == each.strides[last] * vector for each in self._accesses], axis=0)
            vector = np.where(joins & (vector * tile[:, axis] <= MAX_VECTOR), vector * tile[:, axis], vector)
        return vector, np.ceil(vector / self._cpu.lanes)

    def _reuse(self, extents: np.ndarray) -> np.ndarray:
        """Count for each input the turns, of the loops just around the inner sum, that read the same part of it."""
        levels, axes, _ = self._loops.T
        around, axes = extents[:, levels == 3][:, ::-1], axes[levels == 3][::-1]
        moved = [np.cumsum((around > 1) & (each.strides[axes] > 0), axis=1) > 0 for each in self._accesses[:-1]]
        return np.where(moved, 1, around).prod(axis=2)

    def _loads(
        self, tile: np.ndarray, vector: np.ndarray, pieces: np.ndarray, is_padded: np.ndarray, reuse: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Count the loads and shuffles in one step of a tile's sums. A strided or padded vector takes several.

        Where the inner sum is unrolled, LLVM makes each such vector once, and keeps it for the `reuse` turns around.
        """
        last, loads, shuffles = np.flatnonzero(~self._is_sum)[-1], np.zeros(len(tile)), np.zeros(len(tile))
        for number, strides in enumerate(each.strides for each in self._accesses[:-1]):
            values, stride = tile[:, strides > 0].prod(axis=1), strides[last]
            is_tested = is_padded & (number == 0)
            by_lane = (stride > MAX_STRIDE) | (is_tested & (stride > 1)) | (stride == 0) | (vector == 1)
            whole = values / vector * pieces if stride else values
            extra = np.where(by_lane, values, whole * stride) * np.where(is_tested, 3, 1) - whole
            loads += whole + (extra + whole * (extra > 0) * (reuse[number] > 1)) / reuse[number]
            shuffles += np.where(by_lane, 0, whole * (stride - 1)) / reuse[number]
        return loads, shuffles

    def _padding(
        self, points: np.ndarray, extents: np.ndarray, entries: np.ndarray, shapes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the loop under which the padded input is made, and the cycles that this takes for each product."""
        everyone = np.arange(len(points))
        if not self._places:
            return np.full(len(points), AT_ROOT), np.zeros(len(points))
        (slot, options), loops = self._places[0], np.arange(extents.shape[1])
        wanted = options[points[:, slot]]
        # TVM moves it out to a loop that has several turns, and that is no spatial loop inside a sum.
        is_real, is_sum = extents > 1, self._is_sum[self._loops[:, 1]]
        is_deep = np.cumsum((np.cumsum(is_real & is_sum, axis=1) > 0) & is_real & ~is_sum, axis=1) > 0
        place = np.where(is_real & ~is_deep & (loops <= wanted[:, None]), loops, AT_ROOT).max(axis=1)
        shape = shapes[everyone, place + 1]
        vectors = shape[:, :-1].prod(axis=1) * np.ceil(shape[:, -1] / self._cpu.lanes)
        copies = 3 * vectors * entries[everyone, place + 1] / self.products
        return np.where(wanted == INLINED, INLINED, place), np.where(wanted == INLINED, 0, copies)


class _Access:
    """How far each axis of a block moves each index of a buffer, and how many elements that is in memory."""

    def __init__(self, region: Any, axes: list[tirx.Var]) -> None:
        self._sizes = np.array([*map(int, region.source.shape)] or [1])
        self.moves = np.zeros((len(axes), len(self._sizes)))
        for dimension, each in enumerate(region.region):
            terms, used = tvm.sym.detect_linear_equation(each.min, axes), nodes_of(tvm.ir.Var, each.min)
            is_linear = len(terms) > 0 and all(isinstance(term, tirx.IntImm) for term in terms[: len(axes)])
            steps = terms[: len(axes)] if is_linear else [any(map(axis.same_as, used)) for axis in axes]
            self.moves[:, dimension] = [abs(int(step)) for step in steps]
        self.strides = self.moves @ (self._sizes.prod() / np.cumprod(self._sizes))

    def footprint(self, shape: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Count the elements in the cache lines that a part of the buffer touches, and the room that they claim.

        The last axis has the part's shape. Rows a multiple of a power of two apart crowd into a few of a cache's sets.
        """
        run, apart, is_whole = np.ones(shape.shape[:-1]), np.full(shape.shape[:-1], WAY), np.True_
        for dimension in reversed(range(len(self._sizes))):
            extent, stride = shape[..., dimension], self._sizes[dimension + 1 :].prod()
            run = np.where(is_whole, run * extent, run)
            apart = np.where(is_whole | (extent == 1), apart, np.gcd(apart, stride))
            is_whole = is_whole & (extent >= self._sizes[dimension])
        rows = shape.prod(axis=-1) / run
        return rows * (run + LINE - 1), rows * np.maximum(run, apart)


def _traffic(total: np.ndarray, claimed: np.ndarray, entries: np.ndarray, capacity: float) -> np.ndarray:
    """Count the elements that enter a cache. The outermost loop whose single turn fits it loads each element once."""
    fits = (total <= 0.75 * capacity) & (claimed <= capacity)
    loop = np.maximum(np.argmax(fits, axis=1) - 1, 0)[:, None]
    return np.take_along_axis(total * entries, loop, axis=1)[:, 0]


def _blocks(module: tvm.IRModule) -> dict[str, s_tir.SBlock]:
    return {
        each.name_hint: each for function in module.functions.values() for each in nodes_of(s_tir.SBlock, function.body)
    }


def tilings_of(space: DecisionSpace, design_spaces: list[s_tir.Schedule], context: ms.TuneContext) -> list[Tiling]:
    """Return a tiling for each sketch, or none unless all the sketches are of that kind."""
    # A sketch may happen to have its padding inlined, and its block then reads another buffer than most points do.
    unscheduled, tilings = _blocks(context.mod), []
    for sketch, sch in enumerate(design_spaces):
        tiled = [name for name, block in _blocks(sch.mod).items() if block.annotations.get(ANNOTATION) == STRUCTURE]
        if len(tiled) != 1 or tiled[0] not in unscheduled or context.target.kind.name != "llvm":
            return []
        try:
            tilings.append(Tiling(space, sketch, unscheduled[tiled[0]], Cpu.of(context.target)))
        except (ValueError, TypeError):  # other rules have split the block first, or a size is not constant
            return []
    return tilings
