"""Lowers a scheduled function to OpenCL source and the launches that TVM's host code would make."""

import math
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx.build import codegen_build

from workbench.compiler.ir import before_packing, nodes_of, op_name, substituted

# Where a texture scope cuts a shape's axes into an image's layers and rows, and its columns.
FIRST_COLUMN_AXIS = {"global.texture": -2, "global.texture-weight": 1, "global.texture-nhwc": 2}


@dataclass(frozen=True)
class Memory:
    shape: tuple[int, ...]
    dtype: str
    scope: str

    @classmethod
    def of(cls, buffer: Any) -> "Memory":
        dtype = tvm.DataType(str(buffer.dtype))
        lanes = (dtype.lanes,) if dtype.lanes > 1 else ()
        return cls((*map(int, buffer.shape), *lanes), str(dtype.with_lanes(1)), buffer.scope())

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
    arguments: list[int]  # among the function's parameters, then its temporaries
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
    function = _without_offsets(function)
    module = tvm.IRModule({"main": function.with_attr("global_symbol", "main")})
    functions = {name.name_hint: each for name, each in before_packing(module, target, pipeline).functions_items()}
    host = functions.pop("main")
    numbers = {parameter: number for number, parameter in enumerate(host.params)}
    temporaries, launches = list[Memory](), list[Launch]()

    def number_of(pointer: Any) -> int:
        return next(numbers[variable] for variable in nodes_of(tvm.ir.Var, pointer) if variable in numbers)

    def allocate(buffer: Any) -> None:
        numbers[buffer] = len(function.params) + len(temporaries)
        temporaries.append(Memory.of(buffer))

    def declare(statement: tirx.DeclBuffer) -> None:
        if op_name(statement.data).endswith("nd_mem_alloc_with_scope"):
            allocate(statement.buffer)
        else:
            numbers[statement.buffer] = number_of(statement.data)

    def launch(call: tvm.ir.Call) -> None:
        if op_name(call).endswith("call_ffi_kernel"):
            kernel = functions[name := call.args[0].value]
            launches.append(_launch(name, kernel, [number_of(each) for each in call.args[1:][: len(kernel.params)]]))

    visitors = [
        (tirx.AllocBuffer, lambda each: allocate(each.buffer)),
        (tirx.DeclBuffer, declare),
        (tvm.ir.Call, launch),
    ]
    tvm_ffi.structural_walk(host.body, visitors)
    source = codegen_build(tirx.get_tir_pipeline(pipeline)[2]()(tvm.IRModule(functions)), target).inspect_source()
    return Lowered(source, [Memory.of(buffer) for buffer in function.params], temporaries, launches)


def _without_offsets(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Kernels from `te.extern` would take each tensor's offset as a number. Here every tensor starts its memory."""
    offsets = [each.elem_offset for each in function.params if isinstance(each.elem_offset, tvm.ir.Var)]
    return substituted(function, {each: tirx.const(0, str(each.ty.dtype)) for each in offsets}) if offsets else function


def _launch(name: str, kernel: tirx.PrimFunc, arguments: list[int]) -> Launch:
    notes = [each for each in nodes_of(tirx.AttrStmt, kernel.body) if each.attr_key == "thread_extent"]
    extents = {each.node.thread_tag: int(each.value) for each in notes}
    groups, threads = (tuple(extents.get(f"{kind}.{axis}", 1) for axis in "xyz") for kind in ("blockIdx", "threadIdx"))
    allocated = [Memory.of(each.buffer) for each in nodes_of(tirx.AllocBuffer, kernel.body)]
    shared_bytes = sum(each.bytes for each in allocated if "shared" in each.scope)
    return Launch(name, kernel, arguments, groups, threads, shared_bytes)
