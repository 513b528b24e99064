"""The micro-kernels of integer products. Each adds, in every lane, the products of a word of four bytes of data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from workbench.compiler.targets.cpu import Cpu

WORD = 4  # bytes
DOT = "workbench.dot"  # on a function: the name of the micro-kernel that its weights are packed for
# Takes a vector of sums, the word in each of its lanes, and the vectors of weights for that word.
Emit = Callable[[Any, Any, list[Any]], Any]


@dataclass(frozen=True)
class Dot:
    name: str
    weights: str  # their type
    # How a word's weights lie in memory, outermost first: 0 is a pair of its bytes, 1 a byte of the pair, 2 the lane.
    order: tuple[int, int, int]
    spare_registers: int = 0  # beyond those of a float32 tile

    def offset(self, byte: int, lane: Any, lanes: int) -> Any:
        at, sizes, found = (byte // 2, byte % 2, lane), (2, 2, lanes), 0
        for axis in self.order:
            found = found * sizes[axis] + at[axis]
        return found


VNNI = Dot("vpdpbusd", "int8", (2, 0, 1))
SDOT = Dot("sdot", "int8", (2, 0, 1))
BYTE_PAIRS = Dot("vpmaddubsw", "int8", (2, 0, 1), spare_registers=2)
SHORT_PAIRS = Dot("vpmaddwd", "int16", (1, 2, 0), spare_registers=5)
SHORTS = Dot("shorts", "int16", (2, 0, 1), spare_registers=1)  # one vpmaddwd, for a word of two 16-bit values
PLAIN = Dot("plain", "int16", (0, 1, 2))  # LLVM makes what it can of this: on ARM, smlal


def dot_for(cpu: Cpu, words: np.ndarray | None, lanes: int) -> Dot:
    """Returns the fastest exact micro-kernel. `words` holds the weights, if known, as [..., pair, byte, column]."""
    if lanes < cpu.lanes or not cpu.integer_products:
        return PLAIN
    if cpu.integer_products != BYTE_PAIRS.name:
        return VNNI if cpu.integer_products == VNNI.name else SDOT
    # It adds each pair of products in 16 bits, with saturation.
    is_safe = words is not None and np.abs(words.astype("int16").sum(axis=-2)).max() * 255 < 2**15
    return BYTE_PAIRS if is_safe else SHORT_PAIRS


def _lanes(vector: Any) -> int:
    return int(vector.ty.dtype.lanes)


def _as(dtype: str, count: int, vector: Any) -> Any:
    return tirx.reinterpret(f"{dtype}x{count}", vector)


def _x86(name: str, dtype: str, count: int, *operands: Any) -> Any:
    """Calls an x86 instruction whose result has `count` lanes."""
    is_wide = count * np.dtype(dtype).itemsize == 64
    return tirx.call_llvm_pure_intrin(f"{dtype}x{count}", f"llvm.x86.{X86_NAMES[name][is_wide]}", *operands)


X86_NAMES = {  # for 256 and 512 bits
    "vpdpbusd": ("avx512.vpdpbusd.256", "avx512.vpdpbusd.512"),
    "vpmaddubsw": ("avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"),
    "vpmaddwd": ("avx2.pmadd.wd", "avx512.pmaddw.d.512"),
}


def _vnni(sums: Any, words: Any, weights: list[Any]) -> Any:
    return _x86("vpdpbusd", "int32", _lanes(sums), sums, _as("int8", WORD * _lanes(sums), words), *weights)


def _sdot(sums: Any, words: Any, weights: list[Any]) -> Any:
    return tirx.call_llvm_pure_intrin("int32x4", "llvm.aarch64.neon.sdot", sums, *weights, _as("int8", 16, words))


def _byte_pairs(sums: Any, words: Any, weights: list[Any]) -> Any:
    lanes = _lanes(sums)
    pairs = _x86("vpmaddubsw", "int16", 2 * lanes, _as("int8", WORD * lanes, words), *weights)
    return sums + _x86("vpmaddwd", "int32", lanes, pairs, tirx.Broadcast(tirx.const(1, "int16"), 2 * lanes))


def _short_pairs(sums: Any, words: Any, weights: list[Any]) -> Any:
    lanes = _lanes(sums)
    shorts = _as("uint16", 2 * lanes, words)
    mask, shift = (tirx.Broadcast(tirx.const(each, "uint16"), 2 * lanes) for each in (0xFF, 8))
    for data, own in zip((shorts & mask, shorts >> shift), weights, strict=True):
        sums = sums + _x86("vpmaddwd", "int32", lanes, _as("int16", 2 * lanes, data), own)
    return sums


def _shorts(sums: Any, words: Any, weights: list[Any]) -> Any:
    lanes = _lanes(sums)
    return sums + _as("uint32", lanes, _x86("vpmaddwd", "int32", lanes, _as("int16", 2 * lanes, words), *weights))


EMITTERS: dict[str, Emit] = {
    VNNI.name: _vnni,
    SDOT.name: _sdot,
    BYTE_PAIRS.name: _byte_pairs,
    SHORT_PAIRS.name: _short_pairs,
    SHORTS.name: _shorts,
}
