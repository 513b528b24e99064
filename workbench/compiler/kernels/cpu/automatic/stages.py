"""A schedule for a user's own function: which stages are inlined or fused by row, and how each one's loops run."""

import contextlib
import math
from typing import Any

import tvm
from tvm import s_tir, tirx

from workbench.compiler.ir import nodes_of
from workbench.compiler.kernels.cpu.automatic.nests import MIN_REUSE, Nest, nest_of, nests_in
from workbench.compiler.kernels.cpu.kernel import PARALLEL_WORK
from workbench.compiler.kernels.cpu.tiles import Tile
from workbench.compiler.kernels.kernel import as_register_tile, choose, compute_in, divisors
from workbench.compiler.targets.cpu import Cpu


def schedule(sch: s_tir.Schedule, cpu: Cpu) -> None:
    """Schedules a function. Raises ScheduleError if TVM refuses a step, and ValueError if it has another form."""
    _inline(sch)
    for nest in nests_in(sch):
        _pad(sch, nest, cpu)
    nests = nests_in(sch)
    if not any(nest.rows_axis() is not None for nest in nests) and _fuse_by_row(sch, nests, cpu):
        return
    done = set()
    for nest in nests:
        if nest.node.name_hint not in done:
            if nest.reduced and nest.runs_across(cpu):
                done.add(_tile_in_registers(sch, nest, cpu))
            else:
                for part in _with_partial_sums(sch, nest, cpu):
                    _parallelise(sch, _vectorise(sch, part, cpu, skip=0), math.prod(part.sizes), cpu)
                    _initialise_apart(sch, part)


def _inline(sch: s_tir.Schedule) -> None:
    """Element-wise stages go into their readers, unless that would repeat much work."""
    for block in [nest.block for nest in reversed(nests_in(sch))]:
        if (nest := nest_of(sch, block)).reduced or nest.is_output(sch):
            continue
        readers = [nest_of(sch, each) for each in sch.get_consumers(block)]
        buffer = nest.node.body.buffer
        reads = sum(math.prod(each.sizes) for each in readers for load in each.loads if load.source.same_as(buffer))
        if reads <= math.prod(nest.sizes) * (1 if nodes_of(tvm.ir.Call, nest.node.body.value) else 2):
            sch.compute_inline(block)


def _fuse_by_row(sch: s_tir.Schedule, nests: list[Nest], cpu: Cpu) -> bool:
    """Stages that work row by row, as those of a normalisation do, run on one row while it is in cache."""
    *producers, last = nests

    def keeps_axis(axis: int) -> bool:
        for nest in nests:
            temporaries = [each for each in nest.loads if not any(map(each.source.same_as, sch.mod["main"].params))]
            if axis not in nest.axes(tirx.IterVar.DataPar) or nest.sizes[axis] != last.sizes[axis]:
                return False
            variable, accesses = nest.node.iter_vars[axis].var, (*temporaries, nest.node.body)
            if not all(len(each.indices) > axis and each.indices[axis].same_as(variable) for each in accesses):
                return False
        return True

    shared = next((axis for axis in range(len(last.sizes) - 1) if not keeps_axis(axis)), len(last.sizes) - 1)
    if not producers or shared < 1 or last.reduced or any(each.is_output(sch) for each in producers):
        return False
    if math.prod(last.sizes[:shared]) < cpu.threads:
        return False
    parts = [part for nest in producers for part in _with_partial_sums(sch, nest, cpu)]
    rows = last.loops(sch)[:shared]
    for part in reversed(parts):
        sch.compute_at(part.block, rows[-1])
        sch.set_scope(part.block, 0, "local")
    for part in (*parts, last):
        _vectorise(sch, part, cpu, skip=shared)
    _parallelise(sch, rows, sum(math.prod(nest.sizes) for nest in nests), cpu)
    for part in parts:
        _initialise_apart(sch, part)
    return True


def _with_partial_sums(sch: s_tir.Schedule, nest: Nest, cpu: Cpu) -> list[Nest]:
    if not (widths := nest.summed_lanes(cpu)) or nest.runs_across(cpu):
        return [nest]
    # More sums hide more latency, but are then added up one by one.
    width = max(size for size in widths if size <= max(cpu.lanes, nest.sizes[nest.reduced[-1]] // 16))
    _, lane = sch.split(nest.loops(sch)[nest.reduced[-1]], [None, choose(sch, widths, width)])
    return [nest_of(sch, sch.rfactor(lane, len(nest.node.body.indices))), nest_of(sch, nest.block)]


def _loop_of(sch: s_tir.Schedule, nest: Nest) -> list[Any]:
    """The loop for each axis. `rfactor` leaves them in another order than the block's."""
    block, loops = sch.get(nest.block), list(reversed(list(sch.get_loops(nest.block))))
    (realised,) = (each for each in nodes_of(s_tir.SBlockRealize, sch.mod["main"].body) if each.block.same_as(block))
    used = [nodes_of(tvm.ir.Var, value) for value in realised.iter_values]
    return [next((loop for loop in loops if any(map(sch.get(loop).loop_var.same_as, names))), None) for names in used]


def _vectorise(sch: s_tir.Schedule, nest: Nest, cpu: Cpu, skip: int) -> list[Any]:
    """Puts the contiguous axis innermost. Returns the spatial loops outside it, but for the first `skip` loops."""
    shared, loops = [sch.get_sref(each) for each in list(sch.get_loops(nest.block))[:skip]], _loop_of(sch, nest)
    own = {axis: loop for axis, loop in enumerate(loops) if loop is not None and sch.get_sref(loop) not in shared}
    if not (outer := [own[axis] for axis in nest.spatial if axis in own]):
        return []
    size, sums = nest.sizes[nest.spatial[-1]], [own[axis] for axis in nest.reduced if axis in own]
    widths = [each for each in divisors(size, 4 * cpu.lanes) if each % cpu.lanes == 0 or each == size]
    if nest.reduced and size <= 4 * cpu.lanes:  # the partial sums, whose number is a decision already
        lane = outer.pop()
    elif widths:
        outer[-1], lane = sch.split(outer[-1], [None, choose(sch, widths, widths[-1])])
    else:  # LLVM vectorises it, with a tail
        if len(outer) == 1 and not skip and not sums:
            return list(sch.split(outer[0], [None, 1024]))[:1]
        sch.reorder(*outer[:-1], *sums, outer[-1])
        return outer[:-1]
    sch.reorder(*outer, *sums, lane)
    sch.vectorize(lane)
    return outer


def _initialise_apart(sch: s_tir.Schedule, nest: Nest) -> None:
    """Moves a sum's initialisation out of its loop, so that no step has to test whether it is the first."""
    loops = _loop_of(sch, nest)
    sums = [sch.get_sref(loops[axis]) for axis in nest.reduced if loops[axis] is not None]
    if first := next((loop for loop in sch.get_loops(nest.block) if sch.get_sref(loop) in sums), None):
        sch.decompose_reduction(nest.block, first)


def _parallelise(sch: s_tir.Schedule, loops: list[Any], work: int, cpu: Cpu) -> None:
    """Runs in parallel as few of the outermost loops as give every thread enough work."""
    if loops and cpu.threads > 1 and work >= PARALLEL_WORK:
        sizes = [int(sch.get(loop).extent) for loop in loops]
        count = next((n for n in range(1, len(loops)) if math.prod(sizes[:n]) >= 8 * cpu.threads), len(loops))
        adjacent = 1
        while adjacent < count and sch.get_sref(loops[adjacent]).parent == sch.get_sref(loops[adjacent - 1]):
            adjacent += 1
        sch.parallel(sch.fuse(*loops[:adjacent]))


def _pad(sch: s_tir.Schedule, nest: Nest, cpu: Cpu) -> None:
    """Gives a product whole tiles, where its sizes have no useful divisor."""
    if (rows := nest.rows_axis()) is not None and nest.sizes[rows] >= MIN_REUSE:
        multiples, last = [1] * len(nest.sizes), nest.spatial[-1]
        multiples[last] = cpu.lanes * (1 + (nest.sizes[last] > 4 * cpu.lanes)) if nest.sizes[last] % cpu.lanes else 1
        multiples[rows] = 6 if divisors(nest.sizes[rows], 8)[-1] < 3 else 1
        if max(multiples) > 1:
            with contextlib.suppress(s_tir.ScheduleError):  # it is no plain product, as a convolution is not
                sch.pad_einsum(nest.block, multiples)


def _best_tile(rows: int, vectors: int, cpu: Cpu, shares: bool) -> Tile:
    """Returns the cheapest tile among those that divide the output."""

    def cost(tile: Tile) -> float:
        spills = tile.rows * tile.vectors + tile.vectors * shares + 1 > cpu.registers
        return tile.cost(rows, vectors, cpu) * (1 + spills)

    return min((Tile(height, width) for height in divisors(rows, 8) for width in divisors(vectors, 8)), key=cost)


def _tile_in_registers(sch: s_tir.Schedule, nest: Nest, cpu: Cpu) -> str | None:
    """Sums a tile in registers. Returns the name of the element-wise stage that it took in, if any."""
    *others, last = nest.spatial
    lanes = math.gcd(nest.sizes[last], cpu.lanes)  # LLVM keeps only a power of two of sums in a register
    if lanes < 4:
        _parallelise(sch, _vectorise(sch, nest, cpu, skip=0), math.prod(nest.sizes), cpu)
        _initialise_apart(sch, nest)
        return None
    shared_by = nest.rows_axis()
    rows = shared_by if shared_by is not None else next(reversed(others), None)
    vectors = nest.sizes[last] // lanes
    best = _best_tile(1 if rows is None else nest.sizes[rows], vectors, cpu, shared_by is not None)
    packed = [load for load in nest.packable() if nest.stride(load, last) is None or vectors > best.vectors]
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
    _parallelise(sch, [*outer, inner[0]], math.prod(nest.sizes) // 8, cpu)
    sch.decompose_reduction(nest.block, (*sums, step)[0])
    return epilogue.node.name_hint if epilogue else None


def _epilogue(sch: s_tir.Schedule, nest: Nest) -> Nest | None:
    """Returns the only reader of the sums, if it takes them element by element and needs no other stage."""
    readers = [nest_of(sch, each) for each in sch.get_consumers(nest.block)]
    if len(readers) != 1 or nest.is_output(sch) or readers[0].reduced or len(sch.get_producers(readers[0].block)) > 1:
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
        transposed = tirx.IndexMap.from_func(lambda *at: [at[n] for n in order], len(order))
        sch.transform_layout(copy, ("write", 0), transposed)
    loops = compute_in(sch, copy, panel)
    if is_strided:
        sch.reorder(*(loops[n] for n in order))
    else:
        sch.vectorize(sch.split(loops[-1], [None, lanes])[1])
