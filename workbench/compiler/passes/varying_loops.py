"""The ends of loops whose length varies: a product's last rows, and an axis that is shorter than a vector."""

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from workbench.compiler.ir import at_first_iteration, mapping, nodes_of, op_name, path_to, substituted, with_body
from workbench.compiler.kernels.cpu.tiles import FEWEST_ROWS, ROW, ROWS, TILE
from workbench.compiler.kernels.kernel import ceil_div

_ROWS_LEFT, _TILE_ROW = "workbench.rows_left", "workbench.tile_row"  # the marks that `mark_rows` leaves
FEW_TILES = 24  # with more, a last tile that is partly empty costs too little to repay the code for shorter ones


def _like(loop: tirx.For, **changes: Any) -> tirx.For:
    names = "loop_var", "min", "extent", "kind", "body", "thread_binding", "annotations"
    return tirx.For(*(changes.get(name, getattr(loop, name)) for name in names))


def _row_of(block: s_tir.SBlockRealize) -> Any:
    pairs = zip(block.block.iter_vars, block.iter_values, strict=True)
    return next((value for axis, value in pairs if axis.var.name in ROW), None)


def _marked(loop: tirx.For, function: tirx.PrimFunc) -> tirx.For:
    """Notes how many rows are left at each register tile, and marks the loops over its rows. Only blocks show those."""
    if TILE not in loop.annotations or ROWS not in function.attrs:
        return loop
    rows = [row for block in nodes_of(s_tir.SBlockRealize, loop) if (row := _row_of(block)) is not None]
    used, (number, factor, constant) = set(nodes_of(tvm.ir.Var, rows)), map(int, function.attrs[ROWS])
    left = function.params[number] * factor + constant - at_first_iteration(rows[-1], nodes_of(tirx.For, loop.body))

    def marked(each: tirx.For) -> tirx.For:
        is_row = each.loop_var in used and each.kind == tirx.ForKind.UNROLLED
        return _like(each, annotations={**each.annotations, _TILE_ROW: 1}) if is_row else each

    return with_body(loop, tirx.AttrStmt(0, _ROWS_LEFT, left, tvm_ffi.structural_map(loop.body, (tirx.For, marked))))


def _is_note(statement: Any) -> bool:
    return isinstance(statement, tirx.AttrStmt) and statement.attr_key == _ROWS_LEFT


def _height(note: tirx.AttrStmt) -> int:
    return max((int(each.extent) for each in nodes_of(tirx.For, note) if _is_row_loop(each)), default=1)


def _counted(loop: tirx.For, _: tirx.PrimFunc) -> tirx.For:
    """Ends a block's loop over register tiles at the last row."""
    if TILE not in loop.annotations or not (path := path_to(loop, _is_note)):
        return loop
    tiles = ceil_div(at_first_iteration(path[-1].value, [loop]), _height(path[-1]))
    return _like(loop, extent=tirx.max(tirx.min(tiles, loop.extent), 0))


def _with_tails(note: tirx.AttrStmt, function: tirx.PrimFunc) -> Any:
    """Adds tiles of a third and of two thirds of the height, for the last rows."""
    if not _is_note(note):
        return note
    height, body = _height(note), note.body
    heights = {ceil_div(height * thirds, 3) for thirds in (1, 2)} - {height}
    for rows in sorted(heights, reverse=True) if int(function.attrs[FEWEST_ROWS]) < FEW_TILES * height else ():
        body = tirx.IfThenElse(note.value > rows, body, _shortened(note.body, rows))
    return body


def _shortened(tile: Any, rows: int) -> Any:
    def shorter(loop: tirx.For) -> tirx.For:
        if _TILE_ROW in loop.annotations:
            return _like(loop, extent=rows)
        # Steps of the depth are not unrolled here, which keeps this code short.
        is_step = loop.kind == tirx.ForKind.UNROLLED and path_to(loop.body, _is_row_loop)
        return _like(loop, kind=tirx.ForKind.SERIAL) if is_step and not nodes_of(tirx.Shuffle, loop) else loop

    return tvm_ffi.structural_map(tile, (tirx.For, shorter))


def _is_row_loop(statement: Any) -> bool:
    return isinstance(statement, tirx.For) and _TILE_ROW in statement.annotations


def _in_two_versions(loop: tirx.For, function: tirx.PrimFunc) -> Any:
    """Runs a vector whole if the tests of all its lanes pass, and otherwise lane by lane."""
    if loop.kind != tirx.ForKind.VECTORIZED:
        return loop
    sizes, tests = {each for each in function.params if tvm.ir.is_prim_expr(each)}, []

    def is_of_lane(test: Any) -> bool:
        used = set(nodes_of(tvm.ir.Var, test))
        if is_found := loop.loop_var in used and bool(used & sizes) and used <= sizes | {loop.loop_var}:
            tests.append(test)
        return is_found

    def passed(node: Any) -> Any:
        if isinstance(node, tirx.IfThenElse):
            return node.then_case if is_of_lane(node.condition) else node
        return node.args[1] if op_name(node).endswith(".if_then_else") and is_of_lane(node.args[0]) else node

    whole = tvm_ffi.structural_map(loop.body, ((tirx.IfThenElse, tvm.ir.Call), passed)) if sizes else loop.body
    if not tests:
        return loop
    lanes = [tirx.const(lane, str(loop.loop_var.ty.dtype)) for lane in range(int(loop.extent))]
    all_pass = tirx.all(*(substituted(test, {loop.loop_var: lane}) for test in tests for lane in lanes))
    return tirx.IfThenElse(_SIMPLIFY(all_pass), with_body(loop, whole), _like(loop, kind=tirx.ForKind.SERIAL))


def _with_own_variables(*passes: Any) -> Any:
    return tvm.transform.Sequential([*passes, tirx.transform.ConvertSSA()])


_SIMPLIFY = tvm.sym.Analyzer().simplify
mark_rows = mapping(tirx.For, _marked)
count_tiles = mapping(tirx.For, _counted)
tail_tiles = mapping(tirx.AttrStmt, _with_tails)
short_vectors = _with_own_variables(mapping(tirx.For, _in_two_versions))
