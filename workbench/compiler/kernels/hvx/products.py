"""Products of 8-bit integers. `vrmpy` adds four of them to each of 32 lanes; the schedules are in the notebook."""

from typing import Any

import numpy as np
from tvm import s_tir, tirx
from tvm.script import tirx as T

from workbench.common.errors import InputError
from workbench.compiler.kernels.blocks import Stages
from workbench.compiler.kernels.hvx.elementwise import VECTOR_BYTES

LANES, GROUP = 32, 4
# For `tensorize`: four signed bytes times a vector of signed or unsigned ones, and two signed vectors.
VRMPY = {"int8": "workbench.vrmpy_int8", "uint8": "workbench.vrmpy_uint8"}
VRMPY_VECTORS = "workbench.vrmpy_vectors"


def _aligned(name: str, shape: tuple[int, ...], dtype: str) -> Any:
    return tirx.decl_buffer(shape, dtype, name, data_alignment=VECTOR_BYTES)


def _wide(value: Any) -> Any:
    return value.astype("int32")


def dot(vectors: int) -> tirx.PrimFunc:
    """Of two int8 tensors. The block `sums` keeps a sum for each lane, and `total` adds those up."""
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


def _by_scalar(dtype: str) -> tuple[tirx.PrimFunc, tirx.PrimFunc]:
    def product(sums: Any, word: Any, vector: Any) -> Any:
        if dtype == "uint8":
            return _accumulated("vrmpybus", sums, vector, word)
        return _accumulated("vrmpybv", sums, vector, tirx.Broadcast(word, LANES))

    @T.prim_func(s_tir=True)
    def meaning(a: T.handle, b: T.handle, c: T.handle) -> None:
        word = T.match_buffer(a, (4,), "int8", offset_factor=1)
        vector = T.match_buffer(b, (32, 4), dtype, offset_factor=1)
        sums = T.match_buffer(c, (32,), "int32", offset_factor=1, scope="local")
        with T.sblock("root"):
            T.reads(sums[0:32], word[0:4], vector[0:32, 0:4])
            T.writes(sums[0:32])
            for lane, byte in T.grid(32, 4):
                with T.sblock("update"):
                    j, n = T.axis.remap("SR", [lane, byte])
                    sums[j] = sums[j] + T.cast(word[n], "int32") * T.cast(vector[j, n], "int32")

    @T.prim_func(s_tir=True)
    def instruction(a: T.handle, b: T.handle, c: T.handle) -> None:
        word = T.match_buffer(a, (4,), "int8", offset_factor=1)
        vector = T.match_buffer(b, (32, 4), dtype, offset_factor=1)
        sums = T.match_buffer(c, (32,), "int32", offset_factor=1, scope="local")
        with T.sblock("root"):
            T.reads(sums[0:32], word[0:4], vector[0:32, 0:4])
            T.writes(sums[0:32])
            sums[T.ramp(0, 1, 32)] = product(
                sums[T.ramp(0, 1, 32)],
                T.reinterpret("int32", word.vload([0], "int8x4")),
                T.reinterpret("int32x32", vector.vload([0, 0], dtype + "x128")),
            )

    return meaning, instruction


def _by_vector() -> tuple[tirx.PrimFunc, tirx.PrimFunc]:
    @T.prim_func(s_tir=True)
    def meaning(a: T.handle, b: T.handle, c: T.handle) -> None:
        left = T.match_buffer(a, (32, 4), "int8", offset_factor=1)
        right = T.match_buffer(b, (32, 4), "int8", offset_factor=1)
        sums = T.match_buffer(c, (32,), "int32", offset_factor=1, scope="local")
        with T.sblock("root"):
            T.reads(sums[0:32], left[0:32, 0:4], right[0:32, 0:4])
            T.writes(sums[0:32])
            for lane, byte in T.grid(32, 4):
                with T.sblock("update"):
                    j, n = T.axis.remap("SR", [lane, byte])
                    sums[j] = sums[j] + T.cast(left[j, n], "int32") * T.cast(right[j, n], "int32")

    @T.prim_func(s_tir=True)
    def instruction(a: T.handle, b: T.handle, c: T.handle) -> None:
        left = T.match_buffer(a, (32, 4), "int8", offset_factor=1)
        right = T.match_buffer(b, (32, 4), "int8", offset_factor=1)
        sums = T.match_buffer(c, (32,), "int32", offset_factor=1, scope="local")
        with T.sblock("root"):
            T.reads(sums[0:32], left[0:32, 0:4], right[0:32, 0:4])
            T.writes(sums[0:32])
            sums[T.ramp(0, 1, 32)] = _accumulated(
                "vrmpybv",
                sums[T.ramp(0, 1, 32)],
                T.reinterpret("int32x32", left.vload([0, 0], "int8x128")),
                T.reinterpret("int32x32", right.vload([0, 0], "int8x128")),
            )

    return meaning, instruction


for _dtype, _name in VRMPY.items():
    s_tir.TensorIntrin.register(_name, *_by_scalar(_dtype), override=True)
s_tir.TensorIntrin.register(VRMPY_VECTORS, *_by_vector(), override=True)
