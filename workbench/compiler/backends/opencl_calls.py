"""Writes the list of calls that an OpenCL program carries beside its library."""

import contextlib
import io
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import tvm
from tvm import relax

from workbench.compiler.ir import bindings_in, op_name, size_variables, sizes_of
from workbench.compiler.symbolic import Varies, from_tir, is_fixed
from workbench.runtime.manifest import CALLS, CONSTANTS, Calls


def launch_files(main: relax.Function, target: tvm.target.Target, sizes: Mapping[str, Any]) -> dict[str, bytes]:
    if target.kind.name != "opencl":
        return {}
    program, constants = list_calls(main, sizes)
    np.savez(packed := io.BytesIO(), **constants)
    return {CALLS: program.model_dump_json().encode(), CONSTANTS: packed.getvalue()}


def list_calls(main: relax.Function, sizes: Mapping[str, Any]) -> tuple[Calls, dict[str, Any]]:
    """Returns the calls of `main`, and its constants by their tensor numbers."""
    program, values, constants = Calls(), dict[Any, Any](), dict[str, Any]()
    numbers = itertools.count()

    def value_of(expression: Any) -> Any:
        match expression:
            case tvm.ir.Var():
                return values[expression]
            case tvm.ir.GenericConst():
                number = next(numbers)
                constants[str(number)] = expression.value.numpy()
                return number
            case tvm.ir.Tuple():
                return [value_of(item) for item in expression.fields if not tvm.ir.is_prim_expr(item)]
            case tvm.ir.TupleGetItem():
                return value_of(expression.tuple_value)[expression.index]
            case tvm.ir.Call(op=tvm.ir.Op(name="relax.reshape" | "relax.to_vdevice")):
                return value_of(expression.args[0])  # a tensor is copied when a kernel wants it in another scope
            case tvm.ir.Call(op=tvm.ir.Op(name="relax.call_tir_inplace")):
                program.calls.append((expression.args[0].name_hint, arguments := value_of(expression.args[1])))
                return arguments[-1]
            case tvm.ir.Call(op=tvm.ir.Op(name="relax.call_tir")):
                several = isinstance(expression.ty, tvm.ir.TupleType)
                results = [next(numbers) for _ in (expression.ty.fields if several else [None])]
                program.calls.append((expression.args[0].name_hint, [*value_of(expression.args[1]), *results]))
                return results if several else results[0]
        raise NotImplementedError(op_name(expression) or type(expression).__name__)

    try:
        values |= {variable: next(numbers) for variable in main.params}
        program.inputs = list(values.values())
        for binding in bindings_in(main.body):
            if not _is_size(binding, sizes):  # each kernel's own formulas give its sizes
                values[binding.var] = value_of(binding.value)
        program.outputs = np.ravel(value_of(main.body.body)).tolist()
        program.shapes = _shapes(main.body.body.ty, sizes)
    except NotImplementedError as error:
        return Calls(unsupported=str(error)), {}
    return program, constants


def _is_size(binding: Any, sizes: Mapping[str, Any]) -> bool:
    if isinstance(binding, relax.MatchCast):
        return bool(size_variables(binding.ty, sizes)) and isinstance(binding.ty, relax.ShapeType)
    return tvm.ir.is_prim_expr(binding.value) or isinstance(binding.value, relax.ShapeExpr)


def _shapes(kind: Any, sizes: Mapping[str, Any]) -> list[list[int | str]]:
    if isinstance(kind, tvm.ir.TupleType):
        return [shape for each in kind.fields for shape in _shapes(each, sizes)]
    with contextlib.suppress(Varies):
        if sizes_of(kind) is not None:
            shape = (from_tir(size, sizes) for size in kind.shape.values)
            return [[size if is_fixed(size) else repr(size) for size in shape]]
    raise NotImplementedError("a shape that depends on data")
