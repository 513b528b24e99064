"""Register tiles for a reduction, with its operands packed and its epilogue fused."""

import contextlib
import math
from typing import Any

from tvm import s_tir, tirx

from workbench.compiler.kernels.cpu.automatic.loops import initialise_apart, parallelise, vectorise
from workbench.compiler.kernels.cpu.automatic.nests import MIN_REUSE, Nest, is_output, nest_of, packable, rows_axis
from workbench.compiler.kernels.cpu.kernel import as_register_tile
from workbench.compiler.kernels.cpu.tiles import Tile
from workbench.compiler.kernels.kernel import choose, divisors
from workbench.compiler.targets.cpu import Cpu


def _lanes(size: int, cpu: Cpu) -> int:
    """LLVM keeps a vector of sums in a register only if its length is a power of two."""
    return math.gcd(size, cpu.lanes)


def pad(sch: s_tir.Schedule, nest: Nest, cpu: Cpu) -> None:
    """Gives a product whole tiles, where its sizes have no useful divisor."""
    if (rows := rows_axis(nest)) is not None and nest.sizes[rows] >= MIN_REUSE:
        multiples, last = [1] * len(nest.sizes), nest.spatial[-1]
        multiples[last] = cpu.lanes * (1 + (nest.sizes[last] > 4 * cpu.lanes)) if nest.sizes[last] % cpu.lanes else 1
        multiples[rows] = 6 if divisors(nest.sizes[rows], 8)[-1] < 3 else 1
        if max(multiples) > 1:
            with contextlib.suppress(s_tir.ScheduleError):  # it is no plain product, as a convolution is not
                sch.pad_einsum(nest.block, multiples)


def _best_tile(rows: int, vectors: int, cpu: Cpu, shares: bool) -> Tile:
    """Among those that divide the output."""

    def cost(tile: Tile) -> float:
        spills = tile.rows * tile.vectors + tile.vectors * shares + 1 > cpu.registers
        return tile.cost(rows, vectors, cpu) * (1 + spills)

    return min((Tile(height, width) for height in divisors(rows, 8) for width in divisors(vectors, 8)), key=cost)


def tile_in_registers(sch: s_tir.Schedule, nest: Nest, cpu: Cpu) -> str | None:
    """Sums a tile in registers. Returns the name of the element-wise stage that it took in, if any."""
    *others, last = nest.spatial
    if (lanes := _lanes(nest.sizes[last], cpu)) < 4:
        parallelise(sch, vectorise(sch, nest, cpu, skip=0), math.prod(nest.sizes), cpu)
        initialise_apart(sch, nest)
        return None
    shared_by = rows_axis(nest)
    rows = shared_by if shared_by is not None else next(reversed(others), None)
    vectors = nest.sizes[last] // lanes
    best = _best_tile(1 if rows is None else nest.sizes[rows], vectors, cpu, shared_by is not None)
    packed = [load for load in packable(nest) if nest.stride(load, last) is None or vectors > best.vectors]
    loops = nest.loops(sch)
    panel, *tile = sch.split(loops[last], [None, choose(sch, divisors(vectors, 8), best.vectors), lanes])
    outer = [loops[axis] for axis in nest.axes(tirx.IterVar.DataPar) if axis not in (rows, last)]
    inner = [panel]
    if rows is not None:
        row_tile, row = sch.split(loops[rows], [None, choose(sch, divisors(nest.sizes[rows], 14), best.rows)])
        inner, tile = [panel, row_tile] if packed else [row_tile, panel], [row, *tile]
    *sums, innermost = (loops[axis] for axis in nest.reduced)
    steps = divisors(nest.sizes[nest.reduced[-1]], 8)
    step, unrolled = sch.split(innermost, [None, choose(sch, steps, max(each for each in steps if each <= 4))])
    sch.reorder(*outer, *inner, *sums, step, unrolled, *tile)
    epilogue = _epilogue(sch, nest)
    result = epilogue.block if epilogue else sch.cache_write(nest.block, 0, "local")
    sch.reverse_compute_at(result, inner[-1], preserve_unit_loops=True)
    sch.set_scope(nest.block, 0, "local")
    *copied, copied_lane = list(sch.get_loops(result))[len(outer) + len(inner) :]
    as_register_tile(sch, [*copied, *sch.split(copied_lane, [None, lanes])])
    for load in packed:
        _pack(sch, nest, load, panel, lanes)
    as_register_tile(sch, [unrolled, *tile])
    parallelise(sch, [*outer, inner[0]], math.prod(nest.sizes) // 8, cpu)
    sch.decompose_reduction(nest.block, (*sums, step)[0])
    return epilogue.node.name_hint if epilogue else None


def _epilogue(sch: s_tir.Schedule, nest: Nest) -> Nest | None:
    """The only reader of the sums, if it takes them element by element and needs no other stage."""
    readers = [nest_of(sch, each) for each in sch.get_consumers(nest.block)]
    if len(readers) != 1 or is_output(sch, nest) or readers[0].reduced or len(sch.get_producers(readers[0].block)) > 1:
        return None
    (reader,), buffer = readers, nest.node.body.buffer
    own = [axis.var for axis in reader.node.iter_vars]
    reads = [list(load.indices) for load in reader.loads if load.source.same_as(buffer)]
    in_place = all(len(at) == len(own) and all(a.same_as(b) for a, b in zip(at, own, strict=True)) for at in reads)
    return reader if in_place and reader.sizes == [int(size) for size in buffer.shape] else None


def _pack(sch: s_tir.Schedule, nest: Nest, load: Any, panel: Any, lanes: int) -> None:
    """Copies one panel of an operand, so that the tiles read it in order."""
    reads = [region.source.name for region in sch.get(nest.block).reads]
    copy = sch.cache_read(nest.block, reads.index(load.source.name), "global")
    place = next(n for n, index in enumerate(load.indices) if index.same_as(nest.node.iter_vars[nest.spatial[-1]].var))
    if is_strided := place != len(load.indices) - 1:
        order = [*(n for n in range(len(load.indices)) if n != place), place]
        sch.transform_layout(
            copy, ("write", 0), tirx.IndexMap.from_func(lambda *at: [at[n] for n in order], len(order))
        )
    sch.compute_at(copy, panel, preserve_unit_loops=True)
    loops = list(sch.get_loops(copy))[-len(load.indices) :]
    if is_strided:
        sch.reorder(*(loops[n] for n in order))
    else:
        sch.vectorize(sch.split(loops[-1], [None, lanes])[1])
