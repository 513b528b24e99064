"""Reads a user's function: its inputs and outputs, and how much arithmetic it does."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, te, tirx

from workbench.common.errors import InputError, first_line
from workbench.common.sizes import COPIES, require_room
from workbench.compiler.ir import constant_size, nodes_of, op_name

MAX_ELEMENTS = 2**28
ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Min, tirx.Max, tirx.FloorDiv, tirx.FloorMod, tirx.Mod)


def as_function(given: Any) -> tuple[str, tirx.PrimFunc, int]:
    """Check a user's `func`. Return its name, the function with its outputs last, and the number of its inputs."""
    function = _prim_func(given)
    for buffer in function.params:
        if not tirx.is_buffer_var(buffer):
            raise InputError(f"func: its parameter {buffer.name} is no buffer; fix it with `func.specialize`")
        if any(constant_size(size) is None for size in buffer.shape):
            raise InputError(f"func: {buffer.name} has the shape {list(buffer.shape)}; every size must be a number")
        shape = list(map(int, buffer.shape))
        if not 0 < math.prod(shape) <= MAX_ELEMENTS:
            raise InputError(f"func: {buffer.name} has the shape {shape}; it may have 1 to {MAX_ELEMENTS:,} elements")
        if str(buffer.dtype) not in {np.dtype(code).name for code in "?bhilBHILefd"}:
            raise InputError(f"func: {buffer.name} has the type {buffer.dtype}, which numpy cannot check")
    sizes = [math.prod(map(int, buffer.shape)) * buffer.dtype.itemsize for buffer in function.params]
    require_room("func: its check", 0, COPIES * sum(sizes))
    written = [store.buffer for store in nodes_of(tirx.BufferStore, function.body)]
    written += [region.source for block in nodes_of(s_tir.SBlock, function.body) for region in block.writes]
    outputs = [buffer for buffer in function.params if any(map(buffer.same_as, written))]
    if not outputs:
        raise InputError("func: it writes to none of its parameters")
    inputs = [buffer for buffer in function.params if not any(map(buffer.same_as, outputs))]
    name = str(function.attrs.get("global_symbol", "main"))
    ordered = tirx.PrimFunc([*inputs, *outputs], function.body, attrs=function.attrs)
    # The outputs are always fresh memory.
    ordered = ordered.with_attrs({"global_symbol": "main", "tirx.noalias": function.attrs.get("tirx.noalias", True)})
    return outputs[-1].name if name == "main" else name, ordered, len(inputs)


def _prim_func(given: Any) -> tirx.PrimFunc:
    if isinstance(given, tirx.PrimFunc):
        return given
    if isinstance(given, tvm.IRModule):
        functions = list(given.functions.values())
        if len(functions) != 1 or not isinstance(functions[0], tirx.PrimFunc):
            names = ", ".join(name.name_hint for name in given.get_global_vars()) or "none"
            raise InputError(f"func: the module must hold one PrimFunc and nothing else; its functions are {names}")
        return functions[0]
    tensors = list(given) if isinstance(given, Sequence) else [given]
    if not tensors or not all(isinstance(each, te.Tensor) for each in tensors):
        raise InputError(f"func: expected a PrimFunc, an IRModule of one, or TE tensors, got {type(given).__name__}")
    try:
        return te.create_prim_func(tensors)
    except (RuntimeError, ValueError, TypeError) as error:
        raise InputError(f"func: list every placeholder, and then the outputs ({first_line(error)})") from error


def calls_of(function: tirx.PrimFunc, name: str) -> list[tvm.ir.Call]:
    """Return a function's calls of an intrinsic, such as `if_then_else`."""
    return [each for each in nodes_of(tvm.ir.Call, function.body) if op_name(each).endswith(name)]


def serial(function: tirx.PrimFunc, kinds: Sequence[tirx.ForKind] = tuple(tirx.ForKind)) -> tirx.PrimFunc:
    """Turn loops of these kinds into serial loops. By default that is every parallel, vectorised or bound loop."""

    def plain(loop: tirx.For) -> tirx.For:
        if loop.kind not in kinds:
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, plain)))


def count_operations(statement: Any, repeats: int = 1) -> int:
    """Count the operations on data, but not on indices. A block counts by its axes, whatever loops lie around it."""
    if isinstance(statement, tirx.BufferStore | tirx.Bind):
        return repeats * _operations(statement.value)
    if isinstance(statement, tirx.For):
        return count_operations(statement.body, repeats * (constant_size(statement.extent) or 1))
    if isinstance(statement, s_tir.SBlockRealize):
        block = statement.block
        domain = math.prod(constant_size(axis.dom.extent) or 1 for axis in block.iter_vars)
        return count_operations(block.body, domain if block.iter_vars else repeats)
    if isinstance(statement, tirx.SeqStmt):
        return sum(count_operations(each, repeats) for each in statement.seq)
    parts = (getattr(statement, name, None) for name in ("body", "then_case", "else_case"))
    return max((count_operations(part, repeats) for part in parts if part is not None), default=0)


def _operations(value: Any) -> int:
    if isinstance(value, tvm.ir.TensorLoad):
        return 0
    if isinstance(value, tvm.ir.Call):
        is_choice = op_name(value).endswith("if_then_else")
        return max(map(_operations, value.args[1:])) if is_choice else 1 + sum(map(_operations, value.args))
    names = ("a", "b", "value", "body", "true_value", "false_value")
    inside = sum(_operations(part) for name in names if isinstance(part := getattr(value, name, None), tvm.ir.Expr))
    on_data = isinstance(value, ARITHMETIC) and ("float" in str(value.ty.dtype) or nodes_of(tvm.ir.TensorLoad, value))
    return inside + bool(on_data)
