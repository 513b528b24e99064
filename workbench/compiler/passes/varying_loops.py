"""Lowers what only a kernel of varying sizes has: last rows, axes shorter than a vector, and division by sizes."""

from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from workbench.compiler.ir import (
    at_first_iteration,
    constant_size,
    mapping,
    module_pass,
    nodes_of,
    op_name,
    path_to,
    substituted,
    with_body,
)
from workbench.compiler.kernels.cpu.tiles import FEWEST_ROWS, ROW, ROWS, TILE
from workbench.compiler.kernels.kernel import ceil_div
from workbench.compiler.passes.exact_arithmetic import opaque
from workbench.runtime.ranges import SIZES

_ROWS_LEFT, _TILE_ROW = "workbench.rows_left", "workbench.tile_row"  # the marks that `mark_rows` leaves
_ENDLESS = 2**24
FEW_TILES = 24  # with more, a last tile that is partly empty costs too little to repay the code for shorter ones


def _like(loop: tirx.For, **changes: Any) -> tirx.For:
    names = "loop_var", "min", "extent", "kind", "body", "thread_binding", "annotations"
    return tirx.For(*(changes.get(name, getattr(loop, name)) for name in names))


def _stages(function: tirx.PrimFunc) -> list[Any]:
    return [buffer for block in nodes_of(s_tir.SBlock, function.body) for buffer in block.alloc_buffers]


def _without_edges(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Hides from TVM where the stages' buffers end. It would give them a size that varies, or that has no bound."""
    sizes = set(_sizes(function))

    def hidden(block: s_tir.SBlockRealize) -> s_tir.SBlockRealize:
        if sizes.isdisjoint(nodes_of(tvm.ir.Var, block.predicate)):
            return block
        return s_tir.SBlockRealize(
            block.iter_values, tvm_ffi.structural_map(block.predicate, (tirx.LT, opaque)), block.block
        )

    def endless(buffer: Any) -> Any:
        shape = [constant_size(size) or _ENDLESS for size in buffer.shape]
        return tirx.decl_buffer(shape, buffer.dtype, buffer.name, scope=buffer.scope(), layout=None)

    body = tvm_ffi.structural_map(function.body, (s_tir.SBlockRealize, hidden))
    return function.with_body(substituted(body, {each: endless(each) for each in _stages(function)}))


@tirx.transform.prim_func_pass(opt_level=0, name="hide")
def hide_edges(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
    """For a GPU. Reductions that threads share are lowered first, since TVM finds them by their edges."""
    if not _sizes(function):
        return function
    return _without_edges(s_tir.transform.LowerCrossThreadReduction()(tvm.IRModule({"main": function}))["main"])


@module_pass
def compact_stages(module: tvm.IRModule) -> tvm.IRModule:
    """Shrinks each stage's buffer to what one turn of its loop uses. Hand-written loops have no stages."""
    ours = {name: each for name, each in module.functions_items() if _sizes(each)}
    written = {name: each for name, each in ours.items() if not _stages(each)}
    staged = {
        name: _without_edges(each) if name in ours else each
        for name, each in module.functions_items()
        if name not in written
    }
    module = s_tir.transform.CompactBufferAllocation()(tvm.IRModule(staged, module.attrs))
    shapes = (buffer.shape for name in ours.keys() - written.keys() for buffer in _stages(module[name]))
    if any((constant_size(size) or _ENDLESS) >= _ENDLESS for shape in shapes for size in shape):
        raise ValueError("a stage's buffer has no bound")
    module.update(tvm.IRModule(written))
    return module


def _sizes(function: Any) -> list[Any]:
    """Returns the parameters for the sizes that one of our kernels takes. TVM's own kernels take theirs in 64 bits."""
    taken = function.params if SIZES in function.attrs else ()
    return [each for each in taken if tvm.ir.is_prim_expr(each) and str(each.ty.dtype) == "int32"]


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
    sizes, tests = set(_sizes(function)), []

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


def _is_by_size(division: Any, function: tirx.PrimFunc) -> bool:
    used = set(nodes_of(tvm.ir.Var, division.b)) if SIZES in function.attrs else set()
    return bool(used) and used <= set(_sizes(function)) and not nodes_of(tvm.ir.TensorLoad, division.a)


@tirx.transform.prim_func_pass(opt_level=0, name="divide")
def divide_by_sizes(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
    """Divides an index by a size with a product and a shift, as compilers do for constants (Granlund and Montgomery).

    No index is negative. TVM cannot prove that, and its tests of the sign take LLVM minutes to compile.
    """
    sizes, binds, known = set(_sizes(function)), [], {}

    def bound(name: str, value: Any) -> Any:
        binds.append(tirx.Bind(variable := tirx.Var(name, "int64"), value))
        return variable

    def divided(node: Any) -> Any:
        if not _is_by_size(node, function):
            return node
        if (key := tvm_ffi.structural_hash(node.b)) not in known:
            divisor = tirx.max(node.b, 1).astype("int64")
            shift = bound("shift", (94 - tirx.clz(divisor * 2 - 1)).astype("int64"))  # 31 + ceil(log2(divisor))
            known[key] = bound("factor", tirx.truncdiv((tirx.const(1, "int64") << shift) + divisor - 1, divisor)), shift
        quotient = ((node.a.astype("int64") * known[key][0]) >> known[key][1]).astype("int32")
        return quotient if isinstance(node, tirx.FloorDiv) else node.a - quotient * node.b

    body = tvm_ffi.structural_map(function.body, ((tirx.FloorDiv, tirx.FloorMod), divided)) if sizes else None
    return function.with_body(tirx.stmt_seq(*binds, body)) if binds else function


def _truncated(node: Any, function: tirx.PrimFunc) -> Any:
    """Divides by a size without testing signs, since on a GPU TVM writes those tests as C that does not compile."""
    return (
        (tirx.Div if isinstance(node, tirx.FloorDiv) else tirx.Mod)(node.a, node.b)
        if _is_by_size(node, function)
        else node
    )


_SIMPLIFY = tvm.sym.Analyzer().simplify
truncate_division = mapping((tirx.FloorDiv, tirx.FloorMod), _truncated)
mark_rows = mapping(tirx.For, _marked)
count_tiles = mapping(tirx.For, _counted)
tail_tiles = mapping(tirx.AttrStmt, _with_tails)
short_vectors = tvm.transform.Sequential([mapping(tirx.For, _in_two_versions), tirx.transform.ConvertSSA()])
