"""Replaces the plain arithmetic of a product's innermost loop by its micro-kernel's instructions."""

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from workbench.compiler.ir import at_first_iteration, mapping, nodes_of, path_to, substituted
from workbench.compiler.kernels.cpu.dots import DOT, DOTS, Dot, GroupDot
from workbench.compiler.kernels.cpu.instructions import WORD
from workbench.compiler.passes.prefetch import TileLoop, walking

BY_LANE = ("sdot", "bfdot")  # these can take their data from one lane of a register


def _vector(load: Any, loop: tirx.For, count: int, skipped: int = 0) -> Any:
    """Returns the adjacent elements from where a load is in the loop's first lane."""
    start = at_first_iteration(load.indices[0], [loop]) + skipped
    return tirx.BufferLoad(load.source, [tirx.Ramp(start, 1, count)])


def _in_order(loads: Sequence[Any]) -> list[Any]:
    """Sorts loads whose addresses differ by constants."""
    simplify = tvm.sym.Analyzer().simplify
    return sorted(loads, key=lambda each: int(simplify(each.indices[0] - loads[0].indices[0])))


def _weights_and_data(loop: tirx.For, value: Any) -> tuple[list[Any], ...]:
    loads = nodes_of(tvm.ir.TensorLoad, value)
    others = {each.source.name for each in nodes_of(tvm.ir.TensorLoad, [each.indices for each in loads])}  # addresses
    loads = [each for each in loads if each.source.name not in (loop.body.buffer.name, *others)]
    return tuple([each for each in loads if bool(walking([loop], each.indices[0])) == by] for by in (True, False))


def _dot_of(loop: tirx.For, function: tirx.PrimFunc) -> Dot | None:
    return DOTS.get(str(loop.annotations.get(DOT) or function.attrs.get(DOT, "")))


def _on_words(loop: tirx.For, function: tirx.PrimFunc) -> Any:
    dot, store = _dot_of(loop, function), loop.body
    if not (dot and dot.emit) or loop.kind != tirx.ForKind.VECTORIZED or not isinstance(store, tirx.BufferStore):
        return loop
    if store.buffer.scope() != "local" or isinstance(dot, GroupDot):
        return loop
    lanes, size = int(loop.extent), WORD * dot.words[0]
    weights, data = _weights_and_data(loop, store.value)
    if sum(each.source.dtype.itemsize for each in data) != size or not len(data) == len(weights) == dot.terms:
        return loop
    sums, first = _vector(tirx.BufferLoad(store.buffer, store.indices), loop, lanes), _in_order(data)[0]
    words = tirx.Broadcast(tirx.reinterpret(f"int{8 * size}", _vector(first, loop, len(data))), lanes // dot.words[0])
    if dot.name in BY_LANE and (step := _step_over_words(first, lanes, function)):
        # One load then serves as many steps as there are lanes.
        start = tirx.BufferLoad(first.source, [at_first_iteration(first.indices[0], [step])])
        words = tirx.reinterpret(f"int32x{lanes}", _vector(start, loop, dot.terms * lanes))
        words = tirx.Shuffle([words], [step.loop_var] * lanes)
    count, lowest = WORD * lanes // weights[0].source.dtype.itemsize, _in_order(weights)[0]
    vectors = [_vector(lowest, loop, count, part * count) for part in range(len(weights) * lanes // count)]
    return tirx.BufferStore(store.buffer, dot.emit(sums, words, vectors), sums.indices)


def _step_over_words(load: Any, count: int, function: tirx.PrimFunc) -> tirx.For | None:
    """The unrolled loop, if there is one, that takes a load through this many adjacent words."""
    for loop in nodes_of(tirx.For, function.body):
        if loop.kind == tirx.ForKind.UNROLLED and int(loop.extent) == count:
            moved = load.indices[0] - at_first_iteration(load.indices[0], [loop])
            if tvm.sym.Analyzer().can_prove_equal(moved, loop.loop_var * (WORD // load.source.dtype.itemsize)):
                return loop
    return None


def _is_whole_sum(cast: tirx.Cast) -> bool:
    return str(cast.value.ty.dtype) == "int32" and isinstance(cast.value, tirx.Let)


def _sums_groups(statement: Any) -> bool:
    is_lanes = isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.VECTORIZED
    return (
        is_lanes
        and isinstance(statement.body, tirx.BufferStore)
        and any(map(_is_whole_sum, nodes_of(tirx.Cast, statement)))
    )


@tirx.transform.prim_func_pass(opt_level=0, name="groups")
def _on_groups(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
    """Computes the whole numbers of a group for all of a tile's sums, before the loops that then only scale them."""
    takes_groups = any(str(each.dtype) == "int32" for each in function.params[1:2] if tirx.is_buffer_var(each))
    if not (takes_groups and (path := path_to(function.body, _sums_groups))):
        return function
    *outer, loop = path
    if not (isinstance(dot := _dot_of(loop, function), GroupDot) and dot.emit):
        return function
    tile: list[tirx.For] = []
    while (
        isinstance(each := outer.pop(), tirx.For)
        and each.kind == tirx.ForKind.UNROLLED
        and walking([each], loop.body.indices[0])
    ):
        tile.insert(0, each)
    whole, lanes = list(filter(_is_whole_sum, nodes_of(tirx.Cast, loop))), int(loop.extent)
    (weights, data), (number, count) = map(_in_order, _weights_and_data(loop, whole)), TileLoop.count(tile)
    words = [tirx.Broadcast(tirx.reinterpret("int32", each), lanes) for each in data]
    kept, at = (
        tirx.decl_buffer((count * lanes,), "int32", "whole", scope="local"),
        [tirx.Ramp(number * lanes, 1, lanes)],
    )
    steps = (step(tirx.BufferLoad(kept, at)) for step in dot.emit(words, [_vector(x, loop, lanes) for x in weights]))
    stores = [tirx.BufferStore(kept, each, at) for each in (tirx.Broadcast(tirx.const(0, "int32"), lanes), *steps)]
    read = tirx.Cast("float32", kept[number * lanes + loop.loop_var])
    scaling = tvm_ffi.structural_map(loop, (tirx.Cast, lambda each: read if _is_whole_sum(each) else each))
    new = tirx.SeqStmt([tirx.AllocBuffer(kept), *(_inside(tile, each) for each in (*stores, scaling))])
    return function.with_body(_in_place_of((*tile, loop)[0], new, function.body))


def _inside(loops: Sequence[tirx.For], body: Any) -> Any:
    """Puts a statement inside copies of these loops."""
    for loop in reversed(loops):
        own = tirx.Var(loop.loop_var.name, "int32")
        body = tirx.For(own, 0, loop.extent, loop.kind, substituted(body, {loop.loop_var: own}), None, loop.annotations)
    return body


def _in_place_of(loop: tirx.For, new: Any, within: Any) -> Any:
    return tvm_ffi.structural_map(
        within, (tirx.For, lambda each: new if each.loop_var.same_as(loop.loop_var) else each)
    )


def _is_product(statement: Any) -> bool:
    is_sum = isinstance(statement, tirx.BufferStore) and statement.buffer.scope() == "local"
    return is_sum and isinstance(statement.value, tvm.ir.Call)


def _with_pairs(tile: tirx.SeqStmt, function: tirx.PrimFunc) -> Any:
    """While a tile is summed, each pair of rows holds two 2x2 matrices. Those are then turned back into rows."""
    if not (dot := DOTS.get(str(function.attrs.get(DOT, "")))) or not dot.emit_pair:
        return tile
    for number, nest in enumerate(tile.seq):
        if path := path_to(nest, _is_product):
            cleared = {each.buffer.name for each in nodes_of(tirx.BufferStore, list(tile.seq[:number]))}
            is_whole_sum = path[-1].buffer.name in cleared and not any(
                isinstance(each, tirx.IfThenElse) for each in path
            )
            parts = _paired(path, dot, function) if is_whole_sum else None
            return tirx.SeqStmt([*tile.seq[:number], *parts, *tile.seq[number + 1 :]]) if parts else tile
    return tile


def _paired(path: list[Any], dot: Dot, function: tirx.PrimFunc) -> list[Any] | None:
    store, loops = path[-1], [each for each in path if isinstance(each, tirx.For)]
    loads = list(dict.fromkeys(nodes_of(tvm.ir.TensorLoad, store.value)))
    weights, data = ([each for each in loads if each.source.name == function.params[n].name] for n in (1, 0))
    across = walking(loops, store.indices[0])
    rows = [each for each in across if each not in walking(loops, weights[0].indices[0])] if len(weights) == 2 else []
    if len(rows) != 1 or not all(isinstance(each, tirx.For) for each in path[path.index(across[0]) : -1]):
        return None
    (row,), vectors = rows, [each for each in across if each not in rows]
    products, turns = [], []
    for first in range(0, int(row.extent) - 1, 2):
        at = [{row.loop_var: tirx.const(first + each, "int32")} for each in range(2)]
        sums = [substituted(tirx.BufferLoad(store.buffer, store.indices), each) for each in at]
        both = tirx.Shuffle([substituted(data[0], each) for each in at], [*range(2 * dot.terms)])
        assert dot.emit_pair
        for total, columns in zip(sums, weights, strict=True):
            products.append(tirx.BufferStore(store.buffer, dot.emit_pair(total, both, columns), total.indices))
        turns += _as_rows(sums)
    if int(row.extent) % 2:
        products.append(substituted(store, {row.loop_var: row.extent - 1}))
    if not turns:
        return None
    paired, turned = (_inside(vectors, tirx.stmt_seq(*each)) for each in (products, turns))
    return [_in_place_of(across[0], paired, path[0]), turned]


def _as_rows(sums: list[Any]) -> list[Any]:
    kept = [tirx.Var("matrix", each.ty.dtype) for each in sums]
    rows = (tirx.Shuffle(kept, places) for places in ((0, 1, 4, 5), (2, 3, 6, 7)))
    stores = (tirx.BufferStore(each.source, row, each.indices) for each, row in zip(sums, rows, strict=True))
    return [*map(tirx.Bind, kept, sums), *stores]


run = tvm.transform.Sequential([mapping(tirx.For, _on_words), _on_groups])
pair_rows = mapping(tirx.SeqStmt, _with_pairs)
