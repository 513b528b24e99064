"""Writes the list of calls that an OpenCL program carries beside its library."""

import io
import itertools
from typing import Any

import numpy as np
import tvm
from tvm import relax

from workbench.compiler.ir import bindings_in, op_name, sizes_of
from workbench.runtime.manifest import CALLS, CONSTANTS, Calls


def launch_files(main: relax.Function, target: tvm.target.Target) -> dict[str, bytes]:
    if target.kind.name != "opencl":
        return {}
    program, constants = list_calls(main)
    np.savez(packed := io.BytesIO(), **constants)
    return {CALLS: program.model_dump_json().encode(), CONSTANTS: packed.getvalue()}


def list_calls(main: relax.Function) -> tuple[Calls, dict[str, Any]]:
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
                return [value_of(item) for item in expression.fields]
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
            values[binding.var] = value_of(binding.value)
        program.outputs = np.ravel(value_of(main.body.body)).tolist()
        program.shapes = _shapes(main.body.body.ty)
    except NotImplementedError as error:
        return Calls(unsupported=str(error)), {}
    return program, constants


def _shapes(kind: Any) -> list[list[int]]:
    if isinstance(kind, tvm.ir.TupleType):
        return [shape for each in kind.fields for shape in _shapes(each)]
    if (sizes := sizes_of(kind)) is None or None in sizes:
        raise NotImplementedError("a shape that is only known at run time")
    return [sizes]
