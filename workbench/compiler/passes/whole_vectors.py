"""Makes the vectors of TVM's schedule rules fit the CPU's registers.

Those rules tile only by divisors, which gives vectors of 7, 14 or 28 lanes. LLVM takes such a vector apart, lane by
lane, wherever it lives across a loop. TVM does the same to strided and padded reads. That code takes most of a trial's
time to compile, and runs up to ten times slower.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from workbench.compiler.ir import mapping, nodes_of, op_name, substituted, with_body
from workbench.compiler.targets.cpu import Cpu

MAX_STRIDE = 4  # a read with a longer stride is cheaper lane by lane
MAX_TILE = 4  # a tile of sums may be this many times as large as the register file
_PADDED = "padded_sums"  # the name of a buffer whose rows are whole registers, and so need no mask
_BINARY = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Max, tirx.Min, tirx.And, tirx.Or)
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)


class _Unsupported(Exception):
    """The loop is left to TVM's vectoriser."""


def _uses(expression: Any, variable: tirx.Var) -> bool:
    return any(each.same_as(variable) for each in nodes_of(tvm.ir.Var, expression))


def _pieces(extent: int, lanes: int) -> list[tuple[int, int, int]]:
    """Cuts a vector into registers. Each has its first lane, the lanes in use, and its width, a power of two."""
    used = [(start, min(lanes, extent - start)) for start in range(0, extent, lanes)]
    return [(start, count, 1 << (count - 1).bit_length()) for start, count in used]


def _is_vector_store(loop: Any) -> bool:
    is_vector = isinstance(loop, tirx.For) and loop.kind == tirx.ForKind.VECTORIZED
    return is_vector and isinstance(loop.body, tirx.BufferStore) and str(loop.body.buffer.dtype) == "float32"


def _nest(loops: list[tirx.For], body: Any) -> Any:
    for loop in reversed(loops):
        body = with_body(loop, body)
    return body


def _renewed(loops: list[tirx.For], body: Any) -> Any:
    """Nests `body` in copies of the loops that have their own variables."""
    names = {loop.loop_var: tirx.Var(loop.loop_var.name, loop.loop_var.ty.dtype) for loop in loops}
    body = substituted(body, names)
    for loop in reversed(loops):
        body = tirx.For(names[loop.loop_var], loop.min, loop.extent, loop.kind, body)
    return body


def _perfect_nest(outer: tirx.For) -> list[tirx.For]:
    """Returns the loops that lie directly within each other, or none if an extent is not constant."""
    loops = [outer]
    while isinstance(loops[-1].body, tirx.For):
        loops.append(loops[-1].body)
    return loops if all(isinstance(loop.extent, tirx.IntImm) for loop in loops) else []


def _with_long_rows(outer: tirx.For, cpu: Cpu) -> Any:
    """Fills a large tile with a constant in the order of memory. LLVM would write out hundreds of short fills."""
    store = loops[-1].body if (loops := _perfect_nest(outer)) else None
    if not (isinstance(store, tirx.BufferStore) and isinstance(store.value, tirx.FloatImm)):
        return None
    *strides, index = tvm.sym.detect_linear_equation(store.indices[0], [loop.loop_var for loop in loops]) or [None]
    is_plain = all(loop.kind != tirx.ForKind.PARALLEL for loop in loops)
    if not (is_plain and strides and all(isinstance(each, tirx.IntImm) for each in strides)):
        return None
    if math.prod(int(loop.extent) for loop in loops) <= cpu.registers * cpu.lanes:
        return None
    runs: list[list[int]] = []  # the stride and extent of each new loop, from the innermost
    for stride, extent in sorted((int(each), int(loop.extent)) for each, loop in zip(strides, loops, strict=True)):
        if runs and math.prod(runs[-1]) == stride:
            runs[-1][1] *= extent
        else:
            runs.append([stride, extent])
    variables = [tirx.Var("fill", index.ty.dtype) for _ in runs]
    body = tirx.BufferStore(
        store.buffer, store.value, [sum(map(operator.mul, variables, (run[0] for run in runs)), index)]
    )
    for variable, (_, extent) in zip(variables, runs, strict=True):
        body = tirx.For(
            variable, *(tirx.IntImm(index.ty.dtype, each) for each in (0, extent)), tirx.ForKind.SERIAL, body
        )
    return tirx.AttrStmt(0, "pragma_auto_unroll_max_step", tirx.IntImm("int32", 0), body)


def _with_sums_in_registers(outer: tirx.For, cpu: Cpu) -> Any:
    """If `outer` is the outermost of the loops that add to one tile, keeps that tile in a padded buffer meanwhile."""
    if not (loops := _perfect_nest(outer)) or not _is_vector_store(loops[-1]):
        return None
    store = loops[-1].body
    moves = [_uses(store.indices[0], loop.loop_var) for loop in loops]
    reads = [each for each in nodes_of(tvm.ir.TensorLoad, store.value) if each.source.same_as(store.buffer)]
    is_sum = len(reads) == 1 and tvm_ffi.structural_equal(reads[0].indices, store.indices)
    if moves != sorted(moves) or moves[0] or not moves[-1] or not is_sum:
        return None
    steps, tile = loops[: moves.index(True)], loops[moves.index(True) :]
    start, _, width = _pieces(int(tile[-1].extent), cpu.lanes)[-1]
    sizes = [*(int(loop.extent) for loop in tile[:-1]), start + width]
    if math.prod(sizes) > MAX_TILE * cpu.registers * cpu.lanes:
        return None
    sums = tirx.decl_buffer((math.prod(sizes),), "float32", _PADDED)
    index = sum(loop.loop_var * math.prod(sizes[number + 1 :]) for number, loop in enumerate(tile))
    value = tvm_ffi.structural_map(
        store.value, (tvm.ir.TensorLoad, lambda load: sums[index] if load.source.same_as(store.buffer) else load)
    )
    return tirx.SeqStmt(
        [
            tirx.AllocBuffer(sums),
            _renewed(tile, tirx.BufferStore(sums, reads[0], [index])),
            _nest([*steps, *tile], tirx.BufferStore(sums, value, [index])),
            _renewed(tile, tirx.BufferStore(store.buffer, sums[index], store.indices)),
        ]
    )


def _outermost_first(visit: Callable[[tirx.For, Cpu], Any]) -> Any:
    """Makes a pass that replaces each loop for which `visit` returns a statement, and does not look inside those."""

    def walk(node: Any, cpu: Cpu) -> Any:
        if isinstance(node, tirx.For):
            return visit(node, cpu) or with_body(node, walk(node.body, cpu))
        if isinstance(node, tirx.SeqStmt):
            parts = [walk(each, cpu) for each in node.seq]
            return tirx.SeqStmt([each for part in parts for each in getattr(part, "seq", [part])])
        if isinstance(node, tirx.AttrStmt):
            return tirx.AttrStmt(node.node, node.attr_key, node.value, walk(node.body, cpu))
        return node

    @tirx.transform.prim_func_pass(opt_level=0)
    def run(function: tirx.PrimFunc, _module: Any, _context: Any) -> tirx.PrimFunc:
        return function.with_body(walk(function.body, Cpu.of(function.attrs["target"])))

    return run


class _Register:
    """Vectorises a loop's body for `count` iterations from `start` on, in `width` lanes."""

    def __init__(self, variable: tirx.Var, start: int, count: int, width: int) -> None:
        self._variable, self._count, self._width = variable, count, width
        self._first = tirx.IntImm(variable.ty.dtype, start)

    def store(self, store: tirx.BufferStore) -> Any:
        if self._width == 1:
            return substituted(store, {self._variable: self._first})
        (base, stride), value = self._address(store.indices[0]), self._vector(store.value, None)
        if stride != 1:
            raise _Unsupported
        index, mask = _ramp(base, self._width), self._mask(store.buffer, self._count, self._width)
        if mask is None:
            return tirx.BufferStore(store.buffer, value, [index])
        return tirx.Evaluate(tirx.op.masked_store(store.buffer, value, index, mask))

    def _address(self, index: Any) -> tuple[Any, int]:
        terms = tvm.sym.detect_linear_equation(index, [self._variable])
        if not terms or not isinstance(terms[0], tirx.IntImm):
            raise _Unsupported
        return terms[1] + terms[0] * self._first, int(terms[0])

    @staticmethod
    def _mask(buffer: Any, count: int, width: int) -> Any:
        if count == width or buffer.name == _PADDED:
            return None
        return tirx.LT(_ramp(tirx.const(0, "int32"), width), tirx.Broadcast(tirx.const(count, "int32"), width))

    def _load(self, load: Any, allowed: Any) -> Any:
        """`allowed` has the lanes that a condition lets through. The others may lie outside the buffer."""
        base, stride = self._address(load.indices[0])
        if str(load.ty.dtype) != "float32" or not 1 <= stride <= (MAX_STRIDE if allowed is None else 1):
            raise _Unsupported
        width = self._width * stride
        index, mask = _ramp(base, width), self._mask(load.source, (self._count - 1) * stride + 1, width)
        if (mask := _both(mask, allowed)) is None:
            return tirx.BufferLoad(load.source, [index])
        whole = tirx.op.masked_load(f"float32x{width}", load.source, index, mask)
        return (
            whole if stride == 1 else tirx.Shuffle([whole], [tirx.const(n, "int32") for n in range(0, width, stride)])
        )

    def _vector(self, node: Any, allowed: Any) -> Any:
        if not _uses(node, self._variable):
            if allowed is not None and nodes_of(tvm.ir.TensorLoad, node):
                raise _Unsupported
            return tirx.Broadcast(node, self._width)
        if isinstance(node, tvm.ir.Var):
            return _ramp(self._first, self._width)
        if isinstance(node, tvm.ir.TensorLoad):
            return self._load(node, allowed)
        if op_name(node).endswith(".if_then_else"):
            test = self._vector(node.args[0], allowed)
            sides = zip(node.args[1:], (test, tirx.Not(test)), strict=True)
            return tirx.Select(test, *(self._vector(side, _both(allowed, mask)) for side, mask in sides))
        # An unused lane could divide an integer by zero.
        if isinstance(node, _BINARY + _COMPARISONS) and not (
            isinstance(node, tirx.Div) and "int" in str(node.ty.dtype)
        ):
            return type(node)(self._vector(node.a, allowed), self._vector(node.b, allowed))
        raise _Unsupported


def _ramp(base: Any, lanes: int) -> Any:
    return tirx.Ramp(base, tirx.IntImm(base.ty.dtype, 1), lanes)


def _both(mask: Any, other: Any) -> Any:
    return other if mask is None else mask if other is None else tirx.And(mask, other)


def _in_registers(loop: tirx.For, function: tirx.PrimFunc) -> Any:
    if not _is_vector_store(loop) or not isinstance(loop.extent, tirx.IntImm):
        return loop
    indices = [each.indices[0] for each in (loop.body, *nodes_of(tvm.ir.TensorLoad, loop.body))]
    if not all(tvm.sym.detect_linear_equation(index, [loop.loop_var]) for index in indices):
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)  # it is all gathers
    pieces = _pieces(int(loop.extent), Cpu.of(function.attrs["target"]).lanes)
    try:
        stores = [_Register(loop.loop_var, *piece).store(loop.body) for piece in pieces]
    except _Unsupported:
        return loop
    return tirx.SeqStmt(stores) if len(stores) > 1 else stores[0]


long_fills = _outermost_first(_with_long_rows)
sums_in_registers = _outermost_first(_with_sums_in_registers)
masked_registers = mapping(tirx.For, _in_registers)
