"""Products of 8-bit integers. `vrmpy` adds four of them to each of 32 lanes; the schedules are in the notebook."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx

from workbench.common.errors import InputError
from workbench.compiler.kernels.blocks import Stages, block_in_loops, register_intrinsic
from workbench.compiler.kernels.hvx import VECTOR_BYTES

LANES, GROUP = 32, 4
# For `tensorize`: four signed bytes times a vector of signed or unsigned ones, and two signed vectors.
VRMPY = {"int8": "workbench.vrmpy_int8", "uint8": "workbench.vrmpy_uint8"}
VRMPY_VECTORS = "workbench.vrmpy_vectors"


def _aligned(name: str, shape: tuple[int, ...], dtype: str) -> Any:
    return tirx.decl_buffer(shape, dtype, name, data_alignment=VECTOR_BYTES)


def _wide(value: Any) -> Any:
    return value.astype("int32")


def dot(vectors: int) -> tirx.PrimFunc:
    """The dot product of two int8 tensors. The block `sums` keeps a sum for each lane, and `total` adds those up."""
    stages = Stages(
        [*(_aligned(name, (vectors, LANES, GROUP), "int8") for name in "ab"), _aligned("dot", (1,), "int32")]
    )
    a, b, output = stages.buffers
    over = {"vector": vectors, "byte": GROUP}
    sums = stages.reduce(
        "sums", {"lane": LANES}, over, lambda j, k, n: _wide(a[k, j, n]) * _wide(b[k, j, n]), identity=0, dtype="int32"
    )
    total = stages.reduce("total", {"one": 1}, {"lane": LANES}, lambda _, j: sums[j], identity=0, dtype="int32")
    stages.store("result", {"one": 1}, lambda at: tirx.BufferStore(output, total[at], [at]))
    return stages.function()


def dot_reference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.sum(a.astype("int64") * b).reshape(1)


def matmul(rows: int, columns: int, depth: int, dtype: str = "uint8") -> tirx.PrimFunc:
    """int8 [rows, depth / 4, 4] times `dtype` [depth / 4, columns, 4], summed in the block `sums` as int32."""
    if depth % GROUP or columns % LANES or dtype not in VRMPY:
        raise InputError(f"matmul: needs int8 or uint8, a depth that {GROUP} divides, and columns that {LANES} does")
    shapes = (rows, depth // GROUP, GROUP), (depth // GROUP, columns, GROUP), (rows, columns)
    stages = Stages(list(map(_aligned, ("a", "b", "matmul"), shapes, ("int8", dtype, "int32"))))
    (a, b, output), axes = stages.buffers, {"row": rows, "column": columns}
    over = {"step": depth // GROUP, "byte": GROUP}
    sums = stages.reduce(
        "sums", axes, over, lambda i, j, k, n: _wide(a[i, k, n]) * _wide(b[k, j, n]), identity=0, dtype="int32"
    )
    stages.store("result", axes, lambda *at: tirx.BufferStore(output, sums[at], list(at)))
    return stages.function()


def matmul_reference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ikn,kjn->ij", a.astype("int64"), b.astype("int64"))


def packet_bound(function: tirx.PrimFunc) -> int:
    """The fewest packets for one of the functions above.

    A packet holds one vector load. It holds two `vrmpy` that take a scalar register, which needs an unsigned vector,
    or one that takes two vectors.
    """
    a, b, _ = function.params
    vectors = int(np.prod(list(map(int, b.shape)))) // VECTOR_BYTES
    if list(a.shape) == list(b.shape) and len(function.params[2].shape) == 1:
        return 2 * vectors
    return max(int(a.shape[0]) * vectors // (2 if str(b.dtype) == "uint8" else 1), vectors)


def _accumulated(instruction: str, sums: Any, *operands: Any) -> Any:
    return tirx.call_llvm_pure_intrin("int32x32", f"llvm.hexagon.V6.{instruction}.acc.128B", sums, *operands)


def _register(name: str, left_shape: tuple[int, ...], dtype: str, product: Callable[[Any, Any, Any], Any]) -> None:
    """Registers an intrinsic whose left operand is one word for all lanes, or a vector with a word for each."""
    words, word_bytes = ("int32", "int8x4") if len(left_shape) == 1 else ("int32x32", "int8x128")

    def meaning(left: Any, right: Any, sums: Any) -> Any:
        def update(lane: Any, byte: Any) -> Any:
            factor = left[byte] if len(left_shape) == 1 else left[lane, byte]
            return tirx.BufferStore(sums, sums[lane] + _wide(factor) * _wide(right[lane, byte]), [lane])

        return block_in_loops("update", {"lane": LANES}, {"byte": GROUP}, update)

    def instruction(left: Any, right: Any, sums: Any) -> Any:
        word = tirx.reinterpret(words, left.vload([0] * len(left_shape), word_bytes))
        vector, lanes = tirx.reinterpret("int32x32", right.vload([0, 0], f"{dtype}x128")), tirx.Ramp(0, 1, LANES)
        return tirx.BufferStore(sums, product(sums[lanes], word, vector), [lanes])

    def declared() -> list[Any]:
        operands = (left_shape, "int8", "global"), ((LANES, GROUP), dtype, "global"), ((LANES,), "int32", "local")
        return [tirx.decl_buffer(shape, kind, scope=scope, offset_factor=1) for shape, kind, scope in operands]

    register_intrinsic(name, (declared(), meaning), (declared(), instruction))


_register(VRMPY["uint8"], (GROUP,), "uint8", lambda sums, word, vector: _accumulated("vrmpybus", sums, vector, word))
_register(
    VRMPY["int8"],
    (GROUP,),
    "int8",
    lambda sums, word, vector: _accumulated("vrmpybv", sums, vector, tirx.Broadcast(word, LANES)),
)
_register(VRMPY_VECTORS, (LANES, GROUP), "int8", functools.partial(_accumulated, "vrmpybv"))
