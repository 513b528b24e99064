"""Fetches weights and results ahead of their use, so that memory traffic and arithmetic overlap."""

import math
from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from workbench.compiler.ir import at_first_iteration, constant_size, mapping, nodes_of, path_to, substituted, with_body
from workbench.compiler.kernels.cpu import tiles as marks
from workbench.compiler.kernels.cpu.dots import DOT, DOTS
from workbench.compiler.kernels.loop_writer import INTO_L1, INTO_L2, prefetch

CACHE_LINE = 64
MOST_LINES = 3  # that a step fetches into L2, where the number of tiles varies


def line_elements(buffer: Any) -> int:
    return CACHE_LINE // tvm.DataType(str(buffer.dtype)).itemsize


def fetch(buffer: Any, address: Any, level: int, over: Sequence[tirx.For] = ()) -> Any:
    """Returns a prefetch inside copies of the loops `over`."""
    own = {each.loop_var: tirx.Var(each.loop_var.name, each.loop_var.ty.dtype) for each in over}
    statement = prefetch(buffer, substituted(address, own), level)
    for each in reversed(over):
        statement = tirx.For(own[each.loop_var], 0, each.extent, tirx.ForKind.UNROLLED, statement)
    return statement


def walking(loops: Sequence[tirx.For], address: Any) -> list[tirx.For]:
    """Returns the loops that the address depends on."""
    used = set(nodes_of(tvm.ir.Var, address))
    return [each for each in loops if each.loop_var in used]


class TileLoop:
    """A loop over the register tiles of a matrix product, whose weights are the kernel's operand 1."""

    def __init__(self, loop: tirx.For, function: tirx.PrimFunc) -> None:
        def loads(statement: Any) -> dict[bool, Any]:
            every = nodes_of(tvm.ir.TensorLoad, statement.value) if isinstance(statement, tirx.BufferStore) else []
            return {
                each.source.name == function.params[1].name: each
                for each in reversed(every)
                if each.source.scope() != "local"
            }

        path = path_to(loop, lambda statement: True in loads(statement))
        assert path, "a tile reads weights"
        self.loop, self.loops = loop, [each for each in path if isinstance(each, tirx.For)]
        self.weights, self.data = loads(path[-1])[True], loads(path[-1]).get(False)
        dot = DOTS.get(str(function.attrs.get(DOT, "")))
        self.lane_elements = dot.lane_elements if dot else 1
        self.serial = [each for each in self.loops if each.kind == tirx.ForKind.SERIAL]

    @staticmethod
    def count(loops: Sequence[tirx.For]) -> tuple[Any, Any]:
        """The number of the current iteration of these nested loops, and how many there are."""
        step, extents = 0, [constant_size(each.extent) or each.extent for each in loops]
        for each, extent in zip(loops, extents, strict=True):
            step = step * extent + each.loop_var
        return step, math.prod(extents)

    def with_first(self, inner: tirx.For, statements: Sequence[Any]) -> tirx.For:
        """The loop, with these statements at the start of the body of `inner`."""

        def insert(each: tirx.For) -> tirx.For:
            found = each.loop_var.same_as(inner.loop_var)
            return with_body(each, tirx.SeqStmt([*statements, each.body])) if found else each

        return tvm_ffi.structural_map(self.loop, (tirx.For, insert))


def _into_level_two(tiles: TileLoop, distance: int, turns: tirx.For | None) -> tirx.For:
    weights, (address,) = tiles.weights.source, tiles.weights.indices
    panel = tiles.count(walking(tiles.loops, address))[1] * tiles.lane_elements
    starts = _later_runs(turns, distance, panel) if turns is not None else [distance * panel]
    step, steps = tiles.count(tiles.serial)
    line = line_elements(weights)
    if isinstance(steps, int):
        stride = reach = math.ceil(panel / len(starts) / steps)
    else:  # The fewer tiles a call has, the further each step moves. A single tile only waits for memory.
        reach = math.ceil(MOST_LINES / len(starts)) * line
        stride = tirx.min(tirx.truncdiv(panel // len(starts) - 1, tirx.max(steps, 1)) + 1, reach)
        stride *= tirx.min(tiles.loop.extent - 1, 1)
    here, lines = at_first_iteration(address, tiles.loops) + step * stride, range(0, reach, line)
    return tiles.with_first(tiles.serial[-1], [fetch(weights, here + at + n, INTO_L2) for at in starts for n in lines])


def _later_runs(turns: tirx.For, distance: int, panel: int) -> list[Any]:
    """Where the depth is cut into blocks, each vector of a panel is a run of its own."""
    blocks, vectors = int(turns.annotations[marks.DEPTH_BLOCKS]), int(turns.annotations[marks.PANEL_VECTORS])
    run, panels = panel // vectors, int(turns.extent) // blocks

    def start(turn: Any) -> Any:
        return (turn // (panels * blocks) * panels + turn % panels) * blocks * panel + turn // panels % blocks * run

    ahead = start(turns.loop_var + distance) - start(turns.loop_var)
    return [ahead + vector * blocks * run for vector in range(vectors)]


def _into_level_one(tiles: TileLoop, steps: int) -> tirx.For:
    (address,), lane = tiles.weights.indices, tiles.loops[-1]
    is_line = (constant_size(lane.extent) or 1) * tiles.lane_elements * 2 >= line_elements(
        tiles.weights.source
    )  # or near enough
    if lane.kind != tirx.ForKind.VECTORIZED or tiles.data is None or not is_line:
        return tiles.loop
    # The loops that move both the weights and the data are the depth.
    moving = walking(tiles.loops[:-1], address)
    if not (depth := walking(moving, tiles.data.indices[0])):
        return tiles.loop
    weights, step = tiles.weights.source, int(lane.extent) * tiles.lane_elements
    ahead, lines = at_first_iteration(address, [lane]) + steps * step, range(0, step, line_elements(weights))
    return tiles.with_first(depth[-1], [fetch(weights, ahead + n, INTO_L1, moving[len(depth) :]) for n in lines])


def _along_stream(loop: tirx.For, ahead: int, function: tirx.PrimFunc) -> tirx.For:
    """Each turn fetches as many lines of each stream as it reads, of the weights and of their scales."""
    fetches = []
    for operand, distance in zip(function.params[1:3], (ahead, ahead // 4), strict=True):
        load = next(each for each in nodes_of(tvm.ir.TensorLoad, loop) if each.source.name == operand.name)
        buffer, moving = load.source, walking(nodes_of(tirx.For, loop.body), load.indices[0])
        streams = [each for each in moving if each.loop_var.name == marks.STREAM]
        here = at_first_iteration(load.indices[0], [each for each in moving if each.loop_var.name != marks.STREAM])
        turn = tvm.sym.Analyzer().simplify(substituted(here, {loop.loop_var: loop.loop_var + 1}) - here)
        lines, start = range(0, int(turn), line_elements(buffer)), here + distance // buffer.dtype.itemsize
        fetches += [fetch(buffer, start + each, INTO_L1, streams) for each in lines]
    return with_body(loop, tirx.stmt_seq(*fetches, loop.body))


def _with_weight_prefetch(loop: tirx.For, function: tirx.PrimFunc) -> tirx.For:
    """Fetches a later panel of weights bit by bit while this one is in use."""
    if distance := int(loop.annotations.get(marks.PREFETCH, 0)):
        turns = (each for each in nodes_of(tirx.For, function.body) if marks.DEPTH_BLOCKS in each.annotations)
        loop = _into_level_two(TileLoop(loop, function), distance, next(turns, None))
    if steps := int(loop.annotations.get(marks.PREFETCH_STEPS, 0)):
        loop = _into_level_one(TileLoop(loop, function), steps)
    if ahead := int(loop.annotations.get(marks.PREFETCH_STREAM, 0)):
        loop = _along_stream(loop, ahead, function)
    return loop


def _with_result_prefetch(loop: tirx.For, function: tirx.PrimFunc) -> tirx.For:
    """While a tile adds up its products, fetches what its epilogue will read and write, one row at each step.

    A tile's rows are short runs that lie far apart, which the hardware does not foresee.
    """
    if not int(loop.annotations.get(marks.PREFETCH_RESULT, 0)):
        return loop
    tiles = TileLoop(loop, function)
    path = path_to(loop.body, lambda each: isinstance(each, tirx.BufferStore) and each.buffer.scope() == "global")
    loops = [each for each in path or [] if isinstance(each, tirx.For)]
    if not path or len(loops) < 2 or len(tiles.serial) < 2 or loops[-1].kind != tirx.ForKind.VECTORIZED:
        return loop
    store, (row, *vectors, lane), step = path[-1], loops, tiles.count(tiles.serial[1:])[0]
    loads = [(each.source, each.indices[0]) for each in nodes_of(tvm.ir.TensorLoad, store.value)]
    fetches = {}
    for buffer, address in [(store.buffer, store.indices[0]), *loads]:
        # A gather's address would be read, and an edge tile may not read it.
        if buffer.scope() == "global" and walking([row], address) and not nodes_of(tvm.ir.TensorLoad, address):
            at = substituted(at_first_iteration(address, [lane]), {row.loop_var: step})
            fetches[buffer.name] = fetch(buffer, at, INTO_L2, walking(vectors, address))
    guarded = [tirx.IfThenElse(step < row.extent, each, None) for each in fetches.values()]
    return tiles.with_first(tiles.serial[-1], guarded) if guarded else loop


weights_ahead = mapping(tirx.For, _with_weight_prefetch)
results_ahead = mapping(tirx.For, _with_result_prefetch)
