"""Tensor intrinsics for CUDA's wmma. TVM has the like, but importing them takes half a minute."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import s_tir, tirx

from workbench.compiler.kernels.expressions import cast
from workbench.compiler.kernels.gpu.tiles import FRAGMENT

# The scopes of fragments.
DATA, WEIGHTS, SUMS = "wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator"
STAGED_SUMS = "shared.dyn"  # in the operands' scope, TVM would reuse their memory and then trip over its type
SHAPE = (FRAGMENT,) * 3


def intrinsic(step: str, kind: str) -> str:
    """`kind` is the scope that is loaded, or else the type of the sums. Records store these names."""
    return f"workbench.wmma.{step}.{kind}"


def _register(
    name: str, operands: Sequence[tuple[str, str]], value: Callable[..., Any], call: Callable[..., Any]
) -> None:
    """The last operand is written. With three, it is read too, and summed into."""
    is_sum, tile = len(operands) == 3, (slice(0, FRAGMENT),) * 2

    def function(body: Callable[..., Any], strided: bool) -> tirx.PrimFunc:
        buffers = [
            tirx.decl_buffer(
                *(SHAPE[:2], dtype, f"tile{number}"),
                strides=[tirx.Var(f"stride{axis}", "int32") for axis in range(2)] if strided else None,
                scope=scope,
                data_alignment=64,
                offset_factor=FRAGMENT,
            )
            for number, (dtype, scope) in enumerate(operands)
        ]
        reads = [each[tile] for each in (*buffers[-1:] * is_sum, *buffers[:-1])]
        root = s_tir.SBlock([], reads, [buffers[-1][tile]], "root", body(*buffers))
        return tirx.PrimFunc(buffers, s_tir.SBlockRealize([], True, root)).with_attr("s_tir", True)

    def in_loops(*buffers: Any) -> Any:
        kinds = [tirx.IterVar.DataPar] * 2 + [tirx.IterVar.CommReduce] * is_sum
        axes = [tirx.IterVar((0, FRAGMENT), f"v{number}", kind) for number, kind in enumerate(kinds)]
        at, loops = [axis.var for axis in axes], [tirx.Var(f"i{number}", "int32") for number in range(len(axes))]
        points = [(2, 0, 1), (0, 0, 2), (1, 2, 1)] if is_sum else [(0, 0, 1)] * (len(buffers) - 1)
        *reads, written = (
            buffers[number][at[row] : at[row] + 1, at[column] : at[column] + 1]
            for number, row, column in (*points, (-1, 0, 1))
        )
        store = tirx.BufferStore(buffers[-1], value(*buffers, *at), at[:2])
        nest = s_tir.SBlockRealize(loops, True, s_tir.SBlock(axes, reads, [written], "element", store))
        for loop in reversed(loops):
            nest = tirx.For(loop, 0, FRAGMENT, tirx.ForKind.SERIAL, nest)
        return nest

    implementation = function(lambda *buffers: tirx.Evaluate(call(*buffers)), strided=True)
    s_tir.TensorIntrin.register(name, function(in_loops, strided=False), implementation, override=True)


def _index(fragment: Any) -> Any:
    """Its place in its array of fragments."""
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


for _scope in (DATA, WEIGHTS):
    _register(intrinsic("load", _scope), [("float16", "shared"), ("float16", _scope)], _copied, _load)
for _dtype in ("float16", "float32"):
    _register(intrinsic("fill", _dtype), [(_dtype, SUMS)], lambda sums, *_: tirx.const(0, str(sums.dtype)), _fill)
    _register(
        intrinsic("multiply", _dtype), [("float16", DATA), ("float16", WEIGHTS), (_dtype, SUMS)], _added, _multiply
    )
    _register(intrinsic("store", _dtype), [(_dtype, SUMS), (_dtype, STAGED_SUMS)], _copied, _store)
