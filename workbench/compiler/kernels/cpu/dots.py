"""The table of micro-kernels. Each adds, in every lane, the products of one step of a sum, with one instruction set.

All of them share `Gemm`'s tiling and search space. To add one, write its instruction in `instructions.py`, give it a
row in `TABLE`, and have `Cpu.of` report the instruction.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import tirx

from workbench.common.precisions import BFLOAT16, GROUP, GROUPED_BITS, INT4, INT8, INT8_GROUPED
from workbench.compiler.kernels.access import Index
from workbench.compiler.kernels.cpu import instructions
from workbench.compiler.kernels.cpu.instructions import WORD, in_chain, nibble_pairs, wrapped
from workbench.compiler.kernels.expressions import add_all, cast
from workbench.compiler.targets.cpu import Cpu

DOT = "workbench.dot"  # on a function or a loop: the name of the micro-kernel that its weights are packed for
FLOATS, BYTES, PAIRS, SHORTS = (("float32",) * 2, (INT8,) * 2, (BFLOAT16,) * 2, ("int16",) * 2)
PREFIXES = {"float32": "", BFLOAT16: "bf16_", "int16": "int8_"}  # of the families, where it is not the type's name
NARROW_TYPES = {"int8_": INT8, "int4_": INT8, "bf16_": BFLOAT16}  # whose instruction a family's kernels take
# A group of rounded data is its bytes, then their scale, then the sum of the values times `GroupDot.sum_factor`.
STEP_WORDS = GROUP // WORD
GROUP_WORDS = STEP_WORDS + 2
Word = Callable[[int], Any]  # gives each of the elements of data that one step of the depth reads


@dataclass(frozen=True)
class Dot:
    name: str
    types: tuple[str, str]  # of the data and the weights
    needs: str  # one of a CPU's `instructions`, or nothing
    # An `Emit`, or an `EmitGroup` for a `GroupDot`. Without one, LLVM makes what it can of the plain products.
    emit: Callable[..., Any] | None = field(compare=False, repr=False)
    terms: int  # the products in a step
    weights: str  # the type that they are stored in
    sums: str = "int32"
    # How a step's weights lie in memory, outermost first: 0 is a pair of its terms, 1 a term of the pair, 2 the lane.
    order: tuple[int, int, int] = (2, 0, 1)
    spare_registers: int = 0  # beyond those of a float32 tile
    registers: tuple[int, int] = (1, 1)  # for each sum of a tile, and for each of its vectors of weights
    words: tuple[int, int] = (1, 1)  # of data, and of each lane's weights, in a step
    unrolled: int = 4  # steps, by default
    emit_pair: Callable[..., Any] | None = field(default=None, compare=False, repr=False)  # takes two rows at once

    @property
    def prefix(self) -> str:
        """What goes before the family of its kernels."""
        return PREFIXES.get(self.types[1], f"{self.types[1]}_")

    @property
    def lane_elements(self) -> int:
        """How many elements of the packed weights each lane reads in a step."""
        return self.terms

    def term(self, word: Word, buffers: Sequence[Any], packed: Index, lane: Index, lanes: int, sums: str) -> Any:
        """Returns what one step adds, in plain arithmetic. `packed` is the number of its vector of weights."""
        start = packed * lanes * self.terms
        places = (start + self._offset(part, lane, lanes) for part in range(self.terms))
        return add_all(cast(word(part), sums) * cast(buffers[1][place], sums) for part, place in enumerate(places))

    def _offset(self, term: int, lane: Any, lanes: int) -> Any:
        at, sizes, found = (term // 2, term % 2, lane), (self.terms // 2, 2, lanes), 0
        for axis in self.order if self.terms > 1 else (2,):
            found = found * sizes[axis] + at[axis]
        return found


@dataclass(frozen=True)
class GroupDot(Dot):
    """Its weights have a scale for each group. A step takes a whole group of rounded data, or else one float.

    Operand 1 holds the weights' steps in words, as [vector, group, word, lane]. Operand 2 holds the scales as
    [vector, group, lane], and with `has_zeros`, operand 3 the zero points likewise.
    """

    is_signed: bool = False  # whether the steps are stored less their middle
    has_zeros: bool = False

    @property
    def bits(self) -> int:
        return GROUPED_BITS[self.types[1]]

    @property
    def prefix(self) -> str:
        return super().prefix if self.emit else f"float_{super().prefix}"

    @property
    def lane_elements(self) -> int:
        return self.words[1]

    @property
    def zero(self) -> int:
        """The stored step that stands for zero, unless each group has its own."""
        return 0 if self.is_signed else 2 ** (self.bits - 1)

    @property
    def sum_factor(self) -> int:
        return -1 if self.has_zeros else -self.zero

    def packed(self, steps: np.ndarray) -> np.ndarray:
        """Packs signed steps [..., depth, column] as words. A word of nibbles has four terms low, and four high."""
        stored = (steps.astype("int16") + self.zero).astype("uint8")
        halves = stored.reshape(*steps.shape[:-2], -1, 8 // self.bits, WORD, steps.shape[-1])
        merged = halves[..., 0, :, :] | halves[..., 1, :, :] << 4 if self.bits == 4 else halves[..., 0, :, :]
        return np.ascontiguousarray(merged.swapaxes(-1, -2)).view("int32")[..., 0]

    def term(self, word: Word, buffers: Sequence[Any], packed: Index, lane: Index, lanes: int, sums: str) -> Any:
        group, in_word = packed * self.terms // GROUP, 32 // self.bits
        scale = cast(buffers[2][group * lanes + lane], sums)
        zero = cast(buffers[3][group * lanes + lane], sums) if self.has_zeros else None
        if not self.emit:
            step = _field(buffers[1][packed // in_word * lanes + lane], packed % in_word, self.bits, self.is_signed)
            return word(0) * ((cast(step, sums) - (self.zero if zero is None else zero)) * scale)
        data = [tirx.reinterpret("int32", word(each)) for each in range(STEP_WORDS)]
        weights = [buffers[1][(packed * self.words[1] + each) * lanes + lane] for each in range(self.words[1])]
        total = cast(self._whole_sum(data, weights), sums) * word(STEP_WORDS)
        if self.sum_factor:
            total += word(STEP_WORDS + 1) if zero is None else word(STEP_WORDS + 1) * zero
        return total * scale

    def _whole_sum(self, data: list[Any], weights: list[Any]) -> Any:
        """Each word gets a name, so that the formula loads it once."""
        names, in_word = [tirx.Var("word", "int32") for _ in (*data, *weights)], 32 // self.bits
        total = add_all(
            _field(names[at // WORD], at % WORD, 8, True)
            * _field(names[len(data) + at // in_word], at % in_word, self.bits, self.is_signed)
            for at in range(GROUP)
        )
        for name, value in zip(names, (*data, *weights), strict=True):
            total = tirx.Let(name, value, total)
        return total


def _field(word: Any, place: Index, bits: int, is_signed: bool) -> Any:
    shift = place % WORD * 8 + place // WORD * 4
    return word << (32 - bits - shift) >> (32 - bits) if is_signed else word >> shift & 2**bits - 1


def _on_groups(weights: str) -> Iterator[GroupDot]:
    step: Any = {"words": (GROUP_WORDS, GROUP * GROUPED_BITS[weights] // 32), "unrolled": 1}
    on_avx2 = nibble_pairs if weights == INT4 else in_chain(instructions.signed_pairs)
    for needs, emit in (
        ("vpdpbusd", in_chain(instructions.vpdpbusd)),
        ("sdot", in_chain(instructions.sdot)),
        ("vpmaddubsw", on_avx2),
    ):
        form = (INT8_GROUPED, weights), needs, emit, GROUP, "int32", "float32"
        registers = (1, STEP_WORDS + 1) if emit is nibble_pairs else (2, 2)
        is_signed = needs != "vpdpbusd" and weights != INT4
        yield GroupDot(f"{needs}_{weights}", *form, registers=registers, is_signed=is_signed, **step)
    plain = ("float32", weights), "", None, 1, "int32", "float32"
    yield GroupDot(f"fma_{weights}", *plain, spare_registers=4, unrolled=8)


FMA = Dot("fma", FLOATS, "", None, 1, "float32", "float32")
BYTE_PAIRS = Dot("vpmaddubsw", BYTES, "vpmaddubsw", instructions.byte_pairs, 4, "int8", spare_registers=2)
_ON_TWO_ROWS: Any = {"registers": (1, 2), "words": (2, 2), "emit_pair": instructions.smmla_on_two_rows}
TABLE = (  # for each pair of types, the fastest first
    FMA,
    Dot("vdpbf16ps", PAIRS, "vdpbf16ps", wrapped("vdpbf16ps"), 2, BFLOAT16, "float32"),
    Dot("bfdot", PAIRS, "bfdot", wrapped("bfdot"), 2, BFLOAT16, "float32"),
    Dot("vpdpbusd", BYTES, "vpdpbusd", instructions.vpdpbusd, 4, "int8"),
    Dot("smmla", BYTES, "smmla", instructions.smmla, 8, "int8", **_ON_TWO_ROWS),
    Dot("sdot", BYTES, "sdot", instructions.sdot, 4, "int8"),
    BYTE_PAIRS,
    Dot("vpmaddwd", BYTES, "vpmaddubsw", instructions.short_pairs, 4, "int16", order=(1, 2, 0), spare_registers=5),
    Dot("plain", BYTES, "", None, 4, "int16", order=(0, 1, 2)),  # on ARM, this becomes smlal
    Dot("vpdpwssd", SHORTS, "vpdpbusd", instructions.vpdpwssd, 2, "int16", "uint32"),
    Dot("shorts", SHORTS, "vpmaddubsw", instructions.shorts, 2, "int16", "uint32", spare_registers=1),  # one vpmaddwd
    *_on_groups(INT4),
    *_on_groups(INT8_GROUPED),
)
DOTS = {each.name: each for each in TABLE}


def dots_for(cpu: Cpu, types: tuple[str, str]) -> list[Dot]:
    """Returns the micro-kernels that this CPU has for these types of data and weights, the fastest first."""
    return [each for each in TABLE if each.types == types and each.needs in ("", *cpu.instructions)]


def narrow_type(families: Iterable[str]) -> str:
    """Returns int8 or bfloat16 if a kernel of these families multiplies that type, and otherwise an empty string."""
    return next((dtype for each in families for prefix, dtype in NARROW_TYPES.items() if each.startswith(prefix)), "")


def integer_dots(cpu: Cpu, words: np.ndarray | None, lanes: int, run: int = WORD) -> list[Dot]:
    """Returns the exact micro-kernels for a sum with `run` adjacent terms, the fastest first.

    `words` holds the weights, if they are known, as [..., pair, byte, column].
    """

    def fits(dot: Dot) -> bool:
        if dot is BYTE_PAIRS:  # it adds each pair of products in 16 bits, with saturation
            return words is not None and np.abs(words.astype("int16").sum(axis=-2)).max() * 255 < 2**15
        return dot.terms == WORD or run % dot.terms == 0

    return [each for each in dots_for(cpu, BYTES) if (lanes == cpu.lanes or not each.emit) and fits(each)]


def bfloat16_dot(cpu: Cpu, run: int, columns: int) -> Dot | None:
    """Returns the micro-kernel for a product with this many adjacent terms and columns, if there is one."""
    return next(iter(dots_for(cpu, PAIRS)), None) if run > 1 and min(columns, cpu.lanes) in (4, 8, 16) else None


def group_dot(cpu: Cpu, weights: str, columns: int, may_round: bool) -> GroupDot:
    """Returns the micro-kernel for weights in groups. It takes whole numbers if it can and `may_round` the data."""
    rounding = dots_for(cpu, (INT8_GROUPED, weights)) if may_round and columns >= cpu.lanes else []
    dot, *_ = *rounding, *dots_for(cpu, ("float32", weights))
    assert isinstance(dot, GroupDot)
    return dot
