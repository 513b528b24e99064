"""Fetches a later panel of weights bit by bit while this one is in use, so that memory and arithmetic overlap."""

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from workbench.compiler.kernels.cpu.tiles import (
    DEPTH_BLOCKS,
    PANEL_VECTORS,
    PREFETCH,
    PREFETCH_STEPS,
    PREFETCH_STREAM,
    STREAM,
)
from workbench.compiler.passes.loops import at_first_iteration, with_body
from workbench.compiler.passes.tile_loops import (
    INTO_L1,
    INTO_L2,
    TileLoop,
    fetch,
    found_in,
    line_elements,
    substituted,
    walking,
)


def _into_level_two(tiles: TileLoop, distance: int, turns: tirx.For | None) -> tirx.For:
    weights, (address,) = tiles.weights.source, tiles.weights.indices
    panel = tiles.count(walking(tiles.loops, address))[1] * tiles.lane_elements
    starts = _later_runs(turns, distance, panel) if turns is not None else [distance * panel]
    step, steps = tiles.count(tiles.serial)
    stride = math.ceil(panel / len(starts) / steps)
    here, lines = at_first_iteration(address, tiles.loops) + step * stride, range(0, stride, line_elements(weights))
    return tiles.with_first(tiles.serial[-1], [fetch(weights, here + at + n, INTO_L2) for at in starts for n in lines])


def _later_runs(turns: tirx.For, distance: int, panel: int) -> list[Any]:
    """Where the depth is cut into blocks, each vector of a panel is a run of its own."""
    blocks, vectors = int(turns.annotations[DEPTH_BLOCKS]), int(turns.annotations[PANEL_VECTORS])
    run, panels = panel // vectors, int(turns.extent) // blocks

    def start(turn: Any) -> Any:
        return (turn // (panels * blocks) * panels + turn % panels) * blocks * panel + turn // panels % blocks * run

    ahead = start(turns.loop_var + distance) - start(turns.loop_var)
    return [ahead + vector * blocks * run for vector in range(vectors)]


def _into_level_one(tiles: TileLoop, steps: int) -> tirx.For:
    (address,), lane = tiles.weights.indices, tiles.loops[-1]
    is_line = int(lane.extent) * tiles.lane_elements * 2 >= line_elements(tiles.weights.source)  # or near enough
    if lane.kind != tirx.ForKind.VECTORIZED or tiles.data is None or not is_line:
        return tiles.loop
    # The loops that move both the weights and the data are the depth.
    moving = walking(tiles.loops[:-1], address)
    if not (depth := walking(moving, tiles.data.indices[0])):
        return tiles.loop
    ahead = at_first_iteration(address, [lane]) + steps * int(lane.extent) * tiles.lane_elements
    return tiles.with_first(depth[-1], [fetch(tiles.weights.source, ahead, INTO_L1, moving[len(depth) :])])


def _along_stream(loop: tirx.For, ahead: int, function: tirx.PrimFunc) -> tirx.For:
    """Each turn fetches as many lines of each stream as it reads."""
    load = next(each for each in found_in(loop, tvm.ir.TensorLoad) if each.source.name == function.params[1].name)
    weights, moving = load.source, walking(found_in(loop.body, tirx.For), load.indices[0])
    streams = [each for each in moving if each.loop_var.name == STREAM]
    here = at_first_iteration(load.indices[0], [each for each in moving if each.loop_var.name != STREAM])
    turn = tvm.sym.Analyzer().simplify(substituted(here, {loop.loop_var: loop.loop_var + 1}) - here)
    lines, start = range(0, int(turn), line_elements(weights)), here + ahead // weights.dtype.itemsize
    return with_body(
        loop, tirx.stmt_seq(*(fetch(weights, start + each, INTO_L1, streams) for each in lines), loop.body)
    )


@tirx.transform.prim_func_pass(opt_level=0)
def run(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
    turns = next((each for each in found_in(function.body, tirx.For) if DEPTH_BLOCKS in each.annotations), None)

    def visit(loop: tirx.For) -> tirx.For:
        if distance := int(loop.annotations.get(PREFETCH, 0)):
            loop = _into_level_two(TileLoop(loop, function), distance, turns)
        if steps := int(loop.annotations.get(PREFETCH_STEPS, 0)):
            loop = _into_level_one(TileLoop(loop, function), steps)
        if ahead := int(loop.annotations.get(PREFETCH_STREAM, 0)):
            loop = _along_stream(loop, ahead, function)
        return loop

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, visit)))
