"""A schedule for a user's own function: which stages are inlined, fused by row or tiled."""

import math

import tvm
from tvm import s_tir, tirx

from workbench.compiler.ir import nodes_of
from workbench.compiler.kernels.cpu.automatic import loops
from workbench.compiler.kernels.cpu.automatic.nests import Nest, is_output, nest_of, nests_in, rows_axis, runs_across
from workbench.compiler.targets.cpu import Cpu


def schedule(sch: s_tir.Schedule, cpu: Cpu) -> None:
    """Schedules a function. Raises ScheduleError if TVM refuses a step, and ValueError if it has another form."""
    _inline(sch)
    for nest in nests_in(sch):
        loops.pad(sch, nest, cpu)
    nests = nests_in(sch)
    if not any(rows_axis(nest) is not None for nest in nests) and _fuse_by_row(sch, nests, cpu):
        return
    done = set()
    for nest in nests:
        if nest.node.name_hint not in done:
            if nest.reduced and runs_across(nest, cpu):
                done.add(loops.tile_in_registers(sch, nest, cpu))
            else:
                for part in loops.with_partial_sums(sch, nest, cpu):
                    loops.parallelise(sch, loops.vectorise(sch, part, cpu, skip=0), math.prod(part.sizes), cpu)
                    loops.initialise_apart(sch, part)


def _inline(sch: s_tir.Schedule) -> None:
    """Element-wise stages go into their readers, unless that would repeat much work."""
    for block in [nest.block for nest in reversed(nests_in(sch))]:
        if (nest := nest_of(sch, block)).reduced or is_output(sch, nest):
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
    if not producers or shared < 1 or last.reduced or any(is_output(sch, each) for each in producers):
        return False
    if math.prod(last.sizes[:shared]) < cpu.threads:
        return False
    parts = [part for nest in producers for part in loops.with_partial_sums(sch, nest, cpu)]
    rows = last.loops(sch)[:shared]
    for part in reversed(parts):
        sch.compute_at(part.block, rows[-1])
        sch.set_scope(part.block, 0, "local")
    for part in (*parts, last):
        loops.vectorise(sch, part, cpu, skip=shared)
    loops.parallelise(sch, rows, sum(math.prod(nest.sizes) for nest in nests), cpu)
    for part in parts:
        loops.initialise_apart(sch, part)
    return True
