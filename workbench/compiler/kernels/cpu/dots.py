"""The micro-kernels for narrow types. Each adds, in every lane, the products of one word of data with its weights."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import tirx

from workbench.common.precisions import BFLOAT16, INT8
from workbench.compiler.targets.cpu import Cpu

WORD = 4  # bytes
DOT = "workbench.dot"  # on a function or a loop: the name of the micro-kernel that its weights are packed for
INTEGER, PAIRED = "int8_", "bf16_"  # before the families of the kernels that multiply bytes, and pairs of bfloat16
NARROW_TYPES = {INTEGER: INT8, PAIRED: BFLOAT16}
# Takes a vector of sums, the word in each of its lanes, and the vectors of weights for that word.
Emit = Callable[[Any, Any, list[Any]], Any]


@dataclass(frozen=True)
class Dot:
    name: str
    emit: Emit | None = field(compare=False, repr=False)  # without one, LLVM makes what it can of the plain products
    terms: int  # the values of data in a word
    weights: str  # their type
    sums: str = "int32"
    # How a word's weights lie in memory, outermost first: 0 is a pair of its terms, 1 a term of the pair, 2 the lane.
    order: tuple[int, int, int] = (2, 0, 1)
    spare_registers: int = 0  # beyond those of a float32 tile

    @property
    def prefix(self) -> str:
        return PAIRED if self.weights == BFLOAT16 else INTEGER

    def offset(self, term: int, lane: Any, lanes: int) -> Any:
        at, sizes, found = (term // 2, term % 2, lane), (self.terms // 2, 2, lanes), 0
        for axis in self.order:
            found = found * sizes[axis] + at[axis]
        return found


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


def _wrapped(instruction: str) -> Emit:
    """TVM cannot pass bfloat16 to LLVM, so this calls a wrapper, which `passes/bfloat16_lowering.py` defines."""

    def emit(sums: Any, words: Any, weights: list[Any]) -> Any:
        lanes = _lanes(sums)
        name = f"workbench_{instruction}_{lanes}"
        return tirx.call_pure_extern(f"float32x{lanes}", name, sums, _as("int32", lanes, *weights), words)

    return emit


VNNI = Dot("vpdpbusd", _vnni, 4, "int8")
SDOT = Dot("sdot", _sdot, 4, "int8")
BYTE_PAIRS = Dot("vpmaddubsw", _byte_pairs, 4, "int8", spare_registers=2)
SHORT_PAIRS = Dot("vpmaddwd", _short_pairs, 4, "int16", order=(1, 2, 0), spare_registers=5)
SHORTS = Dot("shorts", _shorts, 2, "int16", "uint32", spare_registers=1)  # one vpmaddwd
PLAIN = Dot("plain", None, 4, "int16", order=(0, 1, 2))  # on ARM, this becomes smlal
VDPBF16PS = Dot("vdpbf16ps", _wrapped("vdpbf16ps"), 2, BFLOAT16, "float32")
BFDOT = Dot("bfdot", _wrapped("bfdot"), 2, BFLOAT16, "float32")
DOTS = {each.name: each for each in (VNNI, SDOT, BYTE_PAIRS, SHORT_PAIRS, SHORTS, PLAIN, VDPBF16PS, BFDOT)}


def narrow_type(families: Iterable[str]) -> str:
    """Returns int8 or bfloat16 if a kernel of these families multiplies that type, and otherwise an empty string."""
    return next((dtype for each in families for prefix, dtype in NARROW_TYPES.items() if each.startswith(prefix)), "")


def integer_dot(cpu: Cpu, words: np.ndarray | None, lanes: int) -> Dot:
    """Returns the fastest exact micro-kernel. `words` holds the weights, if known, as [..., pair, byte, column]."""
    if lanes < cpu.lanes or not cpu.integer_products:
        return PLAIN
    if cpu.integer_products != BYTE_PAIRS.name:
        return DOTS[cpu.integer_products]
    # It adds each pair of products in 16 bits, with saturation.
    is_safe = words is not None and np.abs(words.astype("int16").sum(axis=-2)).max() * 255 < 2**15
    return BYTE_PAIRS if is_safe else SHORT_PAIRS


def bfloat16_dot(cpu: Cpu, run: int, columns: int) -> Dot | None:
    """Returns the micro-kernel for a product with this many adjacent terms and columns, if there is one."""
    return DOTS.get(cpu.bfloat16_products) if run > 1 and min(columns, cpu.lanes) in (4, 8, 16) else None
