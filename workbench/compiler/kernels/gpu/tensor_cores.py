"""Tensor intrinsics for CUDA's wmma. TVM has the like, but importing them takes half a minute."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from workbench.common.precisions import BFLOAT16
from workbench.compiler.kernels.blocks import block_in_loops, register_intrinsic
from workbench.compiler.kernels.expressions import cast
from workbench.compiler.kernels.gpu.product import FRAGMENT

# The scopes of fragments.
DATA, WEIGHTS, SUMS = "wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator"
STAGED_SUMS = "shared.dyn"  # in the operands' scope, TVM would reuse their memory and then trip over its type
SHAPE = (FRAGMENT,) * 3


def intrinsic(step: str, kind: str, factors: str = "float16") -> str:
    """Returns the name that records store for a step. `kind` is the scope that is loaded, or the sums' type."""
    return f"workbench.wmma.{step}.{kind}" + ("" if factors == "float16" else f".{factors}")


def _register(
    name: str, operands: Sequence[tuple[str, str]], value: Callable[..., Any], call: Callable[..., Any]
) -> None:
    """Each operand is a type and a scope. `value` gives an element of the result, and `call` the instruction."""

    def declared(strided: bool) -> list[Any]:
        buffers = []
        for number, (dtype, scope) in enumerate(operands):
            strides = [tirx.Var(f"stride{axis}", "int32") for axis in range(2)] if strided else None
            placement = {"strides": strides, "scope": scope, "data_alignment": 64, "offset_factor": FRAGMENT}
            buffers.append(tirx.decl_buffer(SHAPE[:2], dtype, f"tile{number}", **placement))
        return buffers

    def in_loops(*buffers: Any) -> Any:
        axes, over = {"row": FRAGMENT, "column": FRAGMENT}, {"step": FRAGMENT} if len(buffers) == 3 else {}
        return block_in_loops(
            "element", axes, over, lambda *at: tirx.BufferStore(buffers[-1], value(*buffers, *at), at[:2])
        )

    register_intrinsic(name, (declared(False), in_loops), (declared(True), lambda *each: tirx.Evaluate(call(*each))))


def _index(fragment: Any) -> Any:
    """Returns a fragment's position in its array of fragments."""
    row, column = fragment.elem_offset // fragment.strides[0], fragment.elem_offset % fragment.strides[0]
    return row // FRAGMENT * (fragment.strides[0] // FRAGMENT) + column // FRAGMENT


def _copied(source: Any, _: Any, row: Any, column: Any) -> Any:
    return source[row, column]


def _load(tile: Any, fragment: Any) -> Any:
    place = tile.access_ptr("r", ptr_type=str(tile.dtype)), tile.strides[0], "row_major"
    return tirx.tvm_load_matrix_sync(fragment.data, *SHAPE, _index(fragment), *place)


def _store(fragment: Any, tile: Any) -> Any:
    place = tile.access_ptr("w", ptr_type=str(tile.dtype)), tile.strides[0], "row_major"
    return tirx.tvm_store_matrix_sync(fragment.data, *SHAPE, _index(fragment), *place)


def _fill(sums: Any) -> Any:
    return tirx.tvm_fill_fragment(sums.data, *SHAPE, _index(sums), tirx.const(0, "float32"))


def _added(data: Any, weights: Any, sums: Any, row: Any, column: Any, step: Any) -> Any:
    return sums[row, column] + cast(data[row, step], str(sums.dtype)) * cast(weights[step, column], str(sums.dtype))


def _multiply(data: Any, weights: Any, sums: Any) -> Any:
    return tirx.tvm_mma_sync(*(part for each in (sums, data, weights, sums) for part in (each.data, _index(each))))


for _scope, _factors in itertools.product((DATA, WEIGHTS), ("float16", BFLOAT16)):
    _register(intrinsic("load", _scope, _factors), [(_factors, "shared"), (_factors, _scope)], _copied, _load)
for _factors, _dtype in (("float16", "float16"), ("float16", "float32"), (BFLOAT16, "float32")):
    _operands = [(_factors, DATA), (_factors, WEIGHTS), (_dtype, SUMS)]
    _register(intrinsic("multiply", _dtype, _factors), _operands, _added, _multiply)
for _dtype in ("float16", "float32"):
    _register(intrinsic("fill", _dtype), [(_dtype, SUMS)], lambda sums, *_: tirx.const(0, str(sums.dtype)), _fill)
    _register(intrinsic("store", _dtype), [(_dtype, SUMS), (_dtype, STAGED_SUMS)], _copied, _store)
