"""Lowers a scheduled function to OpenCL source and the launches that TVM's host code would make."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx.build import codegen_build

from workbench.compiler.ir import before_packing, nodes_of, op_name, substituted
from workbench.compiler.symbolic import Varies, from_tir

# Where a texture scope cuts a shape's axes into an image's layers and rows, and its columns.
FIRST_COLUMN_AXIS = {"global.texture": -2, "global.texture-weight": 1, "global.texture-nhwc": 2}


@dataclass(frozen=True)
class Memory:
    shape: tuple[int, ...]
    dtype: str
    scope: str

    @classmethod
    def of(cls, buffer: Any, sizes: Mapping[str, int] = {}) -> "Memory":
        dtype = tvm.DataType(str(buffer.dtype))
        lanes = (dtype.lanes,) if dtype.lanes > 1 else ()
        return cls(
            (*(from_tir(size, sizes) for size in buffer.shape), *lanes), str(dtype.with_lanes(1)), buffer.scope()
        )

    @property
    def image(self) -> tuple[int, int, int] | None:
        """Width, height and layers, in texels."""
        if self.scope not in FIRST_COLUMN_AXIS:
            return None
        axis = FIRST_COLUMN_AXIS[self.scope] % len(self.shape)
        return math.prod(self.shape[axis:-1]), self.shape[axis - 1], math.prod(self.shape[: axis - 1])

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * tvm.DataType(self.dtype).itemsize


@dataclass(frozen=True)
class Launch:
    name: str
    kernel: tirx.PrimFunc
    arguments: list[Any]  # ints for places among the function's tensors and then its temporaries; numpy's for sizes
    groups: tuple[int, ...]
    threads: tuple[int, ...]
    shared_bytes: int

    @property
    def items(self) -> tuple[int, ...]:
        return tuple(groups * threads for groups, threads in zip(self.groups, self.threads, strict=True))


@dataclass(frozen=True)
class Lowered:
    source: str
    parameters: list[Memory]
    temporaries: list[Memory]
    launches: list[Launch]


def lower(function: tirx.PrimFunc, target: tvm.target.Target, pipeline: str) -> Lowered:
    return lower_for_any_size(function, target, pipeline)[1]({})


def lower_for_any_size(
    function: tirx.PrimFunc, target: tvm.target.Target, pipeline: str
) -> tuple[str, Callable[[Mapping[str, int]], Lowered]]:
    """Returns the source, and a function that gives its launches, from the values of its variables by name."""
    function = _without_offsets(function)
    module = tvm.IRModule({"main": function.with_attr("global_symbol", "main")})
    functions = {name.name_hint: each for name, each in before_packing(module, target, pipeline).functions_items()}
    host = functions.pop("main")
    source = codegen_build(tirx.get_tir_pipeline(pipeline)[2]()(tvm.IRModule(functions)), target).inspect_source()

    def at(sizes: Mapping[str, int]) -> Lowered:
        parameters = [Memory.of(each, sizes) for each in function.params if not tvm.ir.is_prim_expr(each)]
        return Lowered(source, parameters, *_launches(host, functions, dict(sizes)))

    return source, at


def _launches(
    host: tirx.PrimFunc, functions: Mapping[str, Any], sizes: dict[str, int]
) -> tuple[list[Memory], list[Launch]]:
    tensors = [each for each in host.params if not tvm.ir.is_prim_expr(each)]
    numbers = {parameter: number for number, parameter in enumerate(tensors)}
    temporaries, launches = list[Memory](), list[Launch]()

    def argument(value: Any) -> Any:
        is_size = tvm.ir.is_prim_expr(value) and "int" in str(value.ty.dtype)
        return np.dtype(str(value.ty.dtype)).type(from_tir(value, sizes)) if is_size else number_of(value)

    def number_of(pointer: Any) -> int:
        return next(numbers[variable] for variable in nodes_of(tvm.ir.Var, pointer) if variable in numbers)

    def allocate(buffer: Any) -> None:
        numbers[buffer] = len(tensors) + len(temporaries)
        temporaries.append(Memory.of(buffer, sizes))

    def declare(statement: tirx.DeclBuffer) -> None:
        if op_name(statement.data).endswith("nd_mem_alloc_with_scope"):
            allocate(statement.buffer)
        else:
            numbers[statement.buffer] = number_of(statement.data)

    def launch(call: tvm.ir.Call) -> None:
        if op_name(call).endswith("call_ffi_kernel"):
            kernel = functions[name := call.args[0].value]
            arguments = list(map(argument, call.args[1:][: len(kernel.params)]))
            taken = {each.name: int(value) for each, value in zip(kernel.params, arguments, strict=True)}
            launches.append(_launch(name, kernel, arguments, taken | sizes))

    def bind(statement: tirx.Bind) -> None:
        with contextlib.suppress(Varies):
            sizes[statement.var.name] = from_tir(statement.value, sizes)

    visitors = [
        (tirx.Bind, bind),
        (tirx.AllocBuffer, lambda each: allocate(each.buffer)),
        (tirx.DeclBuffer, declare),
        (tvm.ir.Call, launch),
    ]
    tvm_ffi.structural_walk(host.body, visitors)
    return temporaries, launches


def _without_offsets(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Kernels from `te.extern` would take each tensor's offset as a number. Here every tensor starts its memory."""
    offsets = [each.elem_offset for each in function.params if isinstance(getattr(each, "elem_offset", 0), tvm.ir.Var)]
    return substituted(function, {each: tirx.const(0, str(each.ty.dtype)) for each in offsets}) if offsets else function


def _launch(name: str, kernel: tirx.PrimFunc, arguments: list[Any], sizes: Mapping[str, int]) -> Launch:
    notes = [each for each in nodes_of(tirx.AttrStmt, kernel.body) if each.attr_key == "thread_extent"]
    extents = {each.node.thread_tag: from_tir(each.value, sizes) for each in notes}
    groups, threads = (tuple(extents.get(f"{kind}.{axis}", 1) for axis in "xyz") for kind in ("blockIdx", "threadIdx"))
    allocated = [Memory.of(each.buffer) for each in nodes_of(tirx.AllocBuffer, kernel.body)]
    shared_bytes = sum(each.bytes for each in allocated if "shared" in each.scope)
    return Launch(name, kernel, arguments, groups, threads, shared_bytes)
