"""Reads a kernel's assembly, for x86, ARM or Hexagon, and counts what its innermost loops do."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from workbench.compiler.kernels.hvx import VECTOR_BYTES

HVX_KINDS = ("hvx_loads", "hvx_stores", "hvx_other", "scalar")
_STORE_BYTES = {"vmem": VECTOR_BYTES, "vmemu": VECTOR_BYTES, "memb": 1, "memh": 2, "memw": 4, "memd": 8}
_FMA = re.compile(
    r"^(vfn?m(add|sub)|vpdp|vdpbf|vpmadd|fml[as]|fn?m(add|sub)|([su]|bf)dot|smmla|vfma|vmla)"
    r"|\+= *(vr?mpy|vdmpy|sfmpy|mpy)"
)
_VECTOR = re.compile(r"%[xyz]mm|\b[vq]\d+")
_STACK = re.compile(r"\(%rsp\)|\[(sp|x29)(, #-?\d+)?\]|\(r(29|30)\+#")
_HEXAGON_STORE = re.compile(r"(?:if \(.*?\) )?(\w+)\((.*)\)(?::nt)? = ")


@dataclass(frozen=True)
class InnerLoop:
    """The instructions of one iteration. `spills` are the loads and stores that go to the stack."""

    instructions: int
    fmas: int
    loads: int
    stores: int
    spills: int
    text: str = field(repr=False)

    @property
    def packets(self) -> int:
        """On Hexagon, the number of instruction packets."""
        return self.text.count("}")

    @property
    def vectors_stored(self) -> float:
        """On Hexagon, how many vectors of output an iteration writes. Stores to the stack do not count."""
        stores = filter(None, map(_HEXAGON_STORE.match, instructions_in(self.text)))
        return sum(_STORE_BYTES.get(each[1], 0) for each in stores if not re.match("r(29|30)", each[2])) / VECTOR_BYTES

    @property
    def hvx_mix(self) -> dict[str, int]:
        """On Hexagon, the number of instructions of each kind."""
        kinds = Counter(map(_hvx_kind, instructions_in(self.text)))
        return {kind: kinds[kind] for kind in HVX_KINDS}


def readable(assembly: str) -> str:
    """Remove directives, comments and debugging data."""
    code = re.split(r"\.section\s+\.debug_", assembly)[0]
    lines = (re.split(r"//|\s#\s|\s@\s", line)[0].rstrip().replace("{vex}\t", "") for line in code.splitlines())
    return "\n".join(line for line in lines if line.strip() and not re.match(r"\s+\.|\.L(?!BB)|#", line))


def innermost_loops(assembly: str) -> list[InnerLoop]:
    """Return the loops that contain no other loop."""
    lines = readable(assembly).splitlines()
    return [counted("\n".join(lines[start : end + 1]), assembly) for start, end in loop_spans(lines)]


def loop_spans(lines: Sequence[str]) -> list[tuple[int, int]]:
    """Return the first and the last line of each innermost loop."""
    labels = {line[:-1]: number for number, line in enumerate(lines) if line.endswith(":")}
    ends: dict[int, int] = {}  # the last line of each loop, by its first
    for number, line in enumerate(lines):
        if found := re.search(r"loop0\((\.L\w+)", line):  # Hexagon's hardware loop
            start = labels[found[1]]
            ends[start] = next((at for at in range(start, len(lines)) if "endloop0" in lines[at]), start)
        elif (found := re.search(r"\s(\.?LBB\w+)$", line)) and labels.get(found[1], number) < number:
            last = next(at for at in range(number, len(lines)) if "}" in lines[at]) if "jump" in line else number
            ends[labels[found[1]]] = last  # on Hexagon, the jump's whole packet belongs to the loop
    innermost = [(a, b) for a, b in ends.items() if not any(a < c and d <= b for c, d in ends.items())]
    # A jump back to a shared exit is no loop.
    return [(a, b) for a, b in innermost if not re.search(r"\bretq?\b|return|jumpr r31", "\n".join(lines[a : b + 1]))]


def busiest_loop(assembly: str, marked: str = "") -> InnerLoop | None:
    """Return the innermost loop that does the most work, or None if there is no loop.

    Assembly does not say how often a loop runs. `marked` is a second build whose labels `work_N:` do, and the result is
    the loop most like that build's busiest. Without it, the result is the loop with the most multiply-adds.
    """
    loops = sorted(innermost_loops(assembly), key=_weight, reverse=True)
    if not (marked_loops := innermost_loops(marked)):
        return next(iter(loops), None)
    wanted = _opcodes(max(marked_loops, key=_weight))
    return min(loops, key=lambda each: ((_opcodes(each) - wanted) + (wanted - _opcodes(each))).total(), default=None)


def uses_hvx_floats(assembly: str) -> bool:
    return bool(re.search(r"\bv\d+(:\d+)?\.(qf16|qf32|hf|sf)\b", assembly))


def instructions_in(text: str) -> list[str]:
    lines = (line.strip() for line in text.splitlines())
    return [line for line in lines if line and line[0] not in "{}." and not line.endswith(":")]


def _weight(loop: InnerLoop) -> tuple[int, ...]:
    work = max(map(int, re.findall(r"^work_(\d+):", loop.text, re.MULTILINE)), default=0)
    return work, loop.fmas, len(_VECTOR.findall(loop.text)), loop.instructions


def _opcodes(loop: InnerLoop) -> Counter[str]:
    """Count a loop's instructions, without the registers and offsets that differ from one build to another."""
    return Counter(re.sub(r"%[re]\w+|-?\d+", "", each) for each in instructions_in(loop.text))


def counted(text: str, assembly: str) -> InnerLoop:
    """Count the instructions of `text`, which is a part of `assembly`."""
    instructions, has_frame = instructions_in(text), "movq\t%rsp, %rbp" in assembly
    kinds = [memory_access(each) for each in instructions]
    on_stack = [bool(_STACK.search(each)) or (has_frame and "(%rbp)" in each) for each in instructions]
    spills = sum(bool(kind) and stack for kind, stack in zip(kinds, on_stack, strict=True))
    fmas = sum(bool(_FMA.search(each)) for each in instructions)
    return InnerLoop(len(instructions), fmas, kinds.count("load"), kinds.count("store"), spills, text)


def memory_access(instruction: str) -> str:
    if re.match(r"lea|nop|prefetch|prfm", instruction):
        return ""
    if re.search(r"\(%|\(,%", instruction):  # x86, where the destination comes last
        return "store" if re.search(r"\)( \{%k\d\})?$", instruction) and "cmp" not in instruction else "load"
    if re.search(r"mem\w*\(", instruction):  # Hexagon
        return "store" if re.search(r"mem\w*\(.*\)\S* = ", instruction) else "load"
    return "load" if re.match(r"v?ld", instruction) else "store" if re.match(r"v?st", instruction) else ""


def is_move(instruction: str) -> bool:
    """Return whether an instruction only loads, stores or copies a register, and so needs no arithmetic unit."""
    is_copy = re.match(r"v?mov(?!msk)\w*\s+%[xyz]mm\d+, %[xyz]mm\d+$|prefetch|prfm", instruction)
    return bool(
        is_copy or (memory_access(instruction) and re.match(r"v?(mov|p?broadcast|ld|st)|push|pop", instruction))
    )


def vector_bytes(instruction: str) -> int:
    """Return how many bytes of a vector register an instruction works on, or 0 if it uses none."""
    if registers := re.findall(r"%([xyz])mm", instruction):
        is_single = re.match(r"(?!vp|vbroadcast)\w+s[sd]\s|vcvtt?s[sdi]2s|v?mov[dq]\s", instruction)
        return 4 if is_single else 16 << "xyz".index(max(registers))
    return 16 if _VECTOR.search(instruction) else 4 if re.search(r"\b[sdh]\d+\b", instruction) else 0


def _hvx_kind(instruction: str) -> str:
    if "vmem" in instruction:
        return f"hvx_{memory_access(instruction)}s"
    return "hvx_other" if re.search(r"\b(v\d+|q[0-3])\b", instruction) else "scalar"
