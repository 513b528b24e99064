"""Reads a kernel's assembly, for x86, ARM or Hexagon, and counts what its innermost loop does."""

import re
from collections import Counter
from dataclasses import dataclass, field

from workbench.compiler.kernels.hvx import assembly as hexagon

_FMA = re.compile(
    r"^(vfn?m(add|sub)|vpdp|vpmadd|fml[as]|fn?m(add|sub)|[su]dot|vfma|vmla)|\+= *(vr?mpy|vdmpy|sfmpy|mpy)"
)
_VECTOR = re.compile(r"%[xyz]mm|\b[vq]\d+")
_STACK = re.compile(r"\(%rsp\)|\[(sp|x29)(, #-?\d+)?\]|\(r(29|30)\+#")


@dataclass(frozen=True)
class InnerLoop:
    """Instructions in one pass. `spills` move registers to or from the stack, and are among the loads and stores."""

    instructions: int
    fmas: int
    loads: int
    stores: int
    spills: int
    text: str = field(repr=False)


def readable(assembly: str) -> str:
    """Without directives, comments or debugging data."""
    code = re.split(r"\.section\s+\.debug_", assembly)[0]
    lines = (re.split(r"//|\s#\s|\s@\s", line)[0].rstrip().replace("{vex}\t", "") for line in code.splitlines())
    return "\n".join(line for line in lines if line.strip() and not re.match(r"\s+\.|\.L(?!BB)|#", line))


def inner_loop(assembly: str, is_hexagon: bool, marked: str = "") -> InnerLoop | None:
    """Of the loops that hold no other, the one that does most work, or else has most multiply-adds.

    Assembly does not say how often a loop runs. `marked` is a second build that does, so the answer is the loop most
    like that build's busiest.
    """

    def loops_of(code: str) -> list[InnerLoop]:
        texts = [each.text for each in hexagon.innermost_loops(code)] if is_hexagon else _innermost_loops(code)
        has_frame = bool(re.search(r"movq\s+%rsp, %rbp", code))
        return sorted((_counted(text, has_frame) for text in texts), key=_weight, reverse=True)

    loops = loops_of(assembly)
    if not (busiest := next(iter(loops_of(marked)), None)):
        return next(iter(loops), None)
    wanted = _mix(busiest)
    return min(loops, key=lambda each: ((_mix(each) - wanted) + (wanted - _mix(each))).total(), default=None)


def _weight(loop: InnerLoop) -> tuple[int, ...]:
    work = max(map(int, re.findall(r"^work_(\d+):", loop.text, re.MULTILINE)), default=0)
    return work, loop.fmas, len(_VECTOR.findall(loop.text)), loop.instructions


def _mix(loop: InnerLoop) -> Counter[str]:
    """Its instructions, without the registers and offsets that differ from one build to another."""
    return Counter(re.sub(r"%[re]\w+|-?\d+", "", each) for each in hexagon.Loop(loop.text).instructions)


def _innermost_loops(assembly: str) -> list[str]:
    lines = assembly.splitlines()
    labels = {line[:-1]: number for number, line in enumerate(lines) if line.endswith(":")}
    jumps = ((number, re.search(r"\s(\.?LBB\w+)$", line)) for number, line in enumerate(lines))
    spans = {labels[found[1]]: end for end, found in jumps if found and labels.get(found[1], end) < end}.items()
    innermost = [(a, b) for a, b in spans if not any(a < c and d <= b for c, d in spans)]
    texts = ("\n".join(lines[start : end + 1]) for start, end in innermost)
    return [text for text in texts if not re.search(r"\bretq?\b", text)]  # a jump back to a shared exit is no loop


def _counted(text: str, has_frame: bool) -> InnerLoop:
    instructions = hexagon.Loop(text).instructions
    kinds = [_access(each) for each in instructions]
    on_stack = [bool(_STACK.search(each)) or (has_frame and "(%rbp)" in each) for each in instructions]
    spills = sum(bool(kind) and stack for kind, stack in zip(kinds, on_stack, strict=True))
    fmas = sum(bool(_FMA.search(each)) for each in instructions)
    return InnerLoop(len(instructions), fmas, kinds.count("load"), kinds.count("store"), spills, text)


def _access(instruction: str) -> str:
    if re.match(r"lea|nop|prefetch|prfm", instruction):
        return ""
    if re.search(r"\(%|\(,%", instruction):  # x86, where the destination comes last
        return "store" if re.search(r"\)( \{%k\d\})?$", instruction) and "cmp" not in instruction else "load"
    if re.search(r"mem\w*\(", instruction):
        return "store" if re.search(r"mem\w*\(.*\)\S* = ", instruction) else "load"
    return "load" if re.match(r"v?ld", instruction) else "store" if re.match(r"v?st", instruction) else ""
