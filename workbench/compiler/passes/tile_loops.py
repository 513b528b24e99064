"""A loop over the register tiles of a matrix product, as the passes that prefetch see it."""

import math
from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from workbench.compiler.kernels.cpu.dots import DOT, SHORTS, WORD
from workbench.compiler.passes.loops import path_to, with_body

CACHE_LINE = 64
INTO_L1, INTO_L2 = 3, 2


def found_in(node: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(node, (kind, found.append))
    return found


def substituted(node: Any, values: dict[Any, Any]) -> Any:
    return tvm_ffi.structural_map(node, (tvm.ir.Var, lambda variable: values.get(variable, variable)))


def line_elements(buffer: Any) -> int:
    return CACHE_LINE // tvm.DataType(str(buffer.dtype)).itemsize


def fetch(buffer: Any, address: Any, level: int, over: Sequence[tirx.For] = ()) -> Any:
    """A prefetch, in copies of the loops `over`. It never faults, so the address may lie outside the buffer."""
    own = {each.loop_var: tirx.Var(each.loop_var.name, each.loop_var.ty.dtype) for each in over}
    where, read, data = tirx.address_of(buffer[substituted(address, own)]), 0, 1
    statement = tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", where, read, level, data))
    for each in reversed(over):
        statement = tirx.For(own[each.loop_var], 0, each.extent, tirx.ForKind.UNROLLED, statement)
    return statement


def walking(loops: Sequence[tirx.For], address: Any) -> list[tirx.For]:
    """Those that move the address."""
    used = set(found_in(address, tvm.ir.Var))
    return [each for each in loops if each.loop_var in used]


class TileLoop:
    """The weights are the kernel's operand 1."""

    def __init__(self, loop: tirx.For, function: tirx.PrimFunc) -> None:
        def loads(statement: Any) -> dict[bool, Any]:
            every = found_in(statement.value, tvm.ir.TensorLoad) if isinstance(statement, tirx.BufferStore) else []
            return {
                each.source.name == function.params[1].name: each
                for each in reversed(every)
                if each.source.scope() != "local"
            }

        path = path_to(loop, lambda statement: True in loads(statement))
        assert path, "a tile reads weights"
        self.loop, self.loops = loop, [each for each in path if isinstance(each, tirx.For)]
        self.weights, self.data = loads(path[-1])[True], loads(path[-1]).get(False)
        # An integer product takes a word of weights in each lane.
        dot = str(function.attrs.get(DOT, ""))
        self.lane_elements = WORD // 2 if dot == SHORTS.name else WORD if dot else 1
        self.serial = [each for each in self.loops if each.kind == tirx.ForKind.SERIAL]

    @staticmethod
    def count(loops: Sequence[tirx.For]) -> tuple[Any, int]:
        """The number of the current iteration of these nested loops, and how many there are."""
        step = 0
        for each in loops:
            step = step * int(each.extent) + each.loop_var
        return step, math.prod(int(each.extent) for each in loops)

    def with_first(self, inner: tirx.For, statements: Sequence[Any]) -> tirx.For:
        """The loop, with these statements at the start of the body of `inner`."""

        def insert(each: tirx.For) -> tirx.For:
            found = each.loop_var.same_as(inner.loop_var)
            return with_body(each, tirx.SeqStmt([*statements, each.body])) if found else each

        return tvm_ffi.structural_map(self.loop, (tirx.For, insert))
