"""Vectors and threads for one block."""

import math
from typing import Any

import tvm
from tvm import s_tir

from workbench.compiler.ir import nodes_of
from workbench.compiler.kernels.cpu.automatic.nests import Nest, nest_of, runs_across, summed_lanes
from workbench.compiler.kernels.cpu.kernel import PARALLEL_WORK
from workbench.compiler.kernels.kernel import choose, divisors
from workbench.compiler.targets.cpu import Cpu


def with_partial_sums(sch: s_tir.Schedule, nest: Nest, cpu: Cpu) -> list[Nest]:
    if not (widths := summed_lanes(nest, cpu)) or runs_across(nest, cpu):
        return [nest]
    # More sums hide more latency, but are then added up one by one.
    width = max(size for size in widths if size <= max(cpu.lanes, nest.sizes[nest.reduced[-1]] // 16))
    _, lane = sch.split(nest.loops(sch)[nest.reduced[-1]], [None, choose(sch, widths, width)])
    return [nest_of(sch, sch.rfactor(lane, len(nest.node.body.indices))), nest_of(sch, nest.block)]


def _loop_of(sch: s_tir.Schedule, nest: Nest) -> list[Any]:
    """The loop for each axis. `rfactor` leaves them in another order than the block's."""
    (realised,) = (
        each for each in nodes_of(s_tir.SBlockRealize, sch.mod["main"].body) if each.block.same_as(sch.get(nest.block))
    )
    loops = list(sch.get_loops(nest.block))
    used = [nodes_of(tvm.ir.Var, value) for value in realised.iter_values]
    return [
        next((loop for loop in reversed(loops) if any(map(sch.get(loop).loop_var.same_as, names))), None)
        for names in used
    ]


def vectorise(sch: s_tir.Schedule, nest: Nest, cpu: Cpu, skip: int) -> list[Any]:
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


def initialise_apart(sch: s_tir.Schedule, nest: Nest) -> None:
    """Or every step of the sum would ask whether it is the first."""
    loops = _loop_of(sch, nest)
    sums = [sch.get_sref(loops[axis]) for axis in nest.reduced if loops[axis] is not None]
    if first := next((loop for loop in sch.get_loops(nest.block) if sch.get_sref(loop) in sums), None):
        sch.decompose_reduction(nest.block, first)


def parallelise(sch: s_tir.Schedule, loops: list[Any], work: int, cpu: Cpu) -> None:
    """Over as few of the outermost loops as give every thread enough."""
    if loops and cpu.threads > 1 and work >= PARALLEL_WORK:
        sizes = [int(sch.get(loop).extent) for loop in loops]
        count = next((n for n in range(1, len(loops)) if math.prod(sizes[:n]) >= 8 * cpu.threads), len(loops))
        adjacent = 1
        while adjacent < count and sch.get_sref(loops[adjacent]).parent == sch.get_sref(loops[adjacent - 1]):
            adjacent += 1
        sch.parallel(sch.fuse(*loops[:adjacent]))
