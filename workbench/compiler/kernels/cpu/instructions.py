"""The instructions that add up several products in each lane, as TensorIR calls."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx

from workbench.compiler.kernels.expressions import add_all

WORD = 4  # bytes
# Takes a vector of sums, the data in each of its lanes, and the vectors of weights for that data.
Emit = Callable[[Any, Any, list[Any]], Any]
# Takes a group's words of data, each in every lane, and its packed vectors of weights. It returns the steps that add
# their products to a vector of sums. A tile takes each step for all its sums before the next, to hide the latency.
EmitGroup = Callable[[list[Any], list[Any]], list[Callable[[Any], Any]]]

X86_NAMES = {  # for 256 and 512 bits
    "vpdpbusd": ("avx512.vpdpbusd.256", "avx512.vpdpbusd.512"),
    "vpdpwssd": ("avx512.vpdpwssd.256", "avx512.vpdpwssd.512"),
    "vpmaddubsw": ("avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"),
    "vpsignb": ("avx2.psign.b",),
    "vpmaddwd": ("avx2.pmadd.wd", "avx512.pmaddw.d.512"),
}


def _lanes(vector: Any) -> int:
    return int(vector.ty.dtype.lanes)


def _as(dtype: str, vector: Any) -> Any:
    """Returns the same bits as a vector of another type."""
    return tirx.reinterpret(f"{dtype}x{vector.ty.dtype.itemsize // np.dtype(dtype).itemsize}", vector)


def _all(value: int, like: Any) -> Any:
    return tirx.Broadcast(tirx.const(value, str(like.ty.dtype).partition("x")[0]), _lanes(like))


def _x86(name: str, dtype: str, *operands: Any) -> Any:
    size = operands[0].ty.dtype.itemsize
    result = f"{dtype}x{size // np.dtype(dtype).itemsize}"
    return tirx.call_llvm_pure_intrin(result, f"llvm.x86.{X86_NAMES[name][size == 64]}", *operands)


def _neon(name: str, sums: Any, *operands: Any) -> Any:
    return tirx.call_llvm_pure_intrin("int32x4", f"llvm.aarch64.neon.{name}", sums, *(_as("int8", x) for x in operands))


def vpdpbusd(sums: Any, unsigned: Any, signed: list[Any]) -> Any:
    return _x86("vpdpbusd", "int32", sums, _as("int8", unsigned), _as("int8", *signed))


def sdot(sums: Any, words: Any, weights: list[Any]) -> Any:
    return _neon("sdot", sums, *weights, words)


def smmla_on_two_rows(sums: Any, rows: Any, weights: Any) -> Any:
    """Multiplies eight bytes of each of two rows by those of two columns. The sums are a 2x2 matrix."""
    return _neon("smmla", sums, rows, weights)


def smmla(sums: Any, words: Any, weights: list[Any]) -> Any:
    """Serves a row that has no partner: it stands in the upper row for two columns, and in the lower for two more."""
    for places, columns in zip(((0, 2), (2, 0)), weights, strict=True):
        sums = smmla_on_two_rows(sums, tirx.Shuffle([words, _all(0, words)], places), columns)
    return sums


def _pairs(unsigned: Any, signed: Any) -> Any:
    return _x86("vpmaddubsw", "int16", _as("int8", unsigned), _as("int8", signed))


def _widened(pairs: Any) -> Any:
    return _x86("vpmaddwd", "int32", pairs, _all(1, pairs))


def byte_pairs(sums: Any, words: Any, weights: list[Any]) -> Any:
    return sums + _widened(_pairs(words, *weights))


def signed_pairs(sums: Any, weights: Any, words: list[Any]) -> Any:
    """Moves the weights' signs to the data. A pair of products then fits 16 bits, if no datum is -128."""
    weights, data = _as("int8", weights), _as("int8", *words)
    sizes = tirx.call_llvm_pure_intrin(str(weights.ty.dtype), "llvm.abs", weights, tirx.const(False, "bool"))
    if _lanes(data) == 64:  # AVX-512 has no vpsignb, but subtracts under a mask
        return byte_pairs(sums, sizes, [tirx.Select(weights < _all(0, weights), _all(0, data) - data, data)])
    return byte_pairs(sums, sizes, [_x86("vpsignb", "int8", data, weights)])


def short_pairs(sums: Any, words: Any, weights: list[Any]) -> Any:
    data = _as("uint16", words)
    for half, own in zip((data & _all(0xFF, data), data >> _all(8, data)), weights, strict=True):
        sums = sums + _x86("vpmaddwd", "int32", _as("int16", half), own)
    return sums


def vpdpwssd(sums: Any, words: Any, weights: list[Any]) -> Any:
    return _as("uint32", _x86("vpdpwssd", "int32", _as("int32", sums), _as("int16", words), *weights))


def shorts(sums: Any, words: Any, weights: list[Any]) -> Any:
    return sums + _as("uint32", _x86("vpmaddwd", "int32", _as("int16", words), *weights))


def wrapped(instruction: str) -> Emit:
    """TVM cannot pass bfloat16 to LLVM, so this calls a wrapper, which `passes/bfloat16_lowering.py` defines."""

    def emit(sums: Any, words: Any, weights: list[Any]) -> Any:
        lanes = _lanes(sums)
        name, pairs = f"workbench_{instruction}_{lanes}", tirx.reinterpret(f"int32x{lanes}", *weights)
        return tirx.call_pure_extern(f"float32x{lanes}", name, sums, pairs, words)

    return emit


def _nibbles(vectors: list[Any]) -> list[Any]:
    """Splits each vector into the lower and the upper halves of its bytes."""
    return [half & _all(0x0F0F0F0F, each) for each in vectors for half in (each, each >> _all(4, each))]


def in_chain(emit: Emit) -> EmitGroup:
    """Sums a group with an instruction whose first factor may be unsigned, as the weights are here."""

    def step(weights: Any, data: Any, sums: Any) -> Any:
        return emit(sums, weights, [data])

    def group(data: list[Any], weights: list[Any]) -> list[Callable[[Any], Any]]:
        pairs = zip(_nibbles(weights) if len(weights) < len(data) else weights, data, strict=True)
        return [functools.partial(step, *pair) for pair in pairs]

    return group


def nibble_pairs(data: list[Any], weights: list[Any]) -> list[Callable[[Any], Any]]:
    """A whole group's products with nibbles just fit 16 bits."""
    return [functools.partial(operator.add, _widened(add_all(map(_pairs, _nibbles(weights), data))))]
