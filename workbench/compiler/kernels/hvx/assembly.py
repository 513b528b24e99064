"""Reads Hexagon assembly: its inner loop, and what that loop is made of."""

import re
from dataclasses import dataclass

from workbench.compiler.kernels.hvx.elementwise import VECTOR_BYTES

KINDS = ("hvx_loads", "hvx_stores", "hvx_other", "scalar")
STORE_BYTES = {"vmem": VECTOR_BYTES, "vmemu": VECTOR_BYTES, "memb": 1, "memh": 2, "memw": 4, "memd": 8}
_HVX = re.compile(r"\b(v\d+|q[0-3]|vmemu?)\b")
_STORE = re.compile(r"(?:if \(.*?\) )?(\w+)\((.*)\)(?::nt)? = ")


@dataclass(frozen=True)
class Loop:
    text: str

    @property
    def packets(self) -> int:
        return self.text.count("}")

    @property
    def instructions(self) -> list[str]:
        lines = (line.strip() for line in self.text.splitlines())
        return [line for line in lines if line and line[0] not in "{}." and not line.endswith(":")]

    @property
    def vectors(self) -> float:
        """How much output an iteration writes. Stores to the stack are spills."""
        stores = filter(None, map(_STORE.match, self.instructions))
        return sum(STORE_BYTES.get(each[1], 0) for each in stores if not re.match("r(29|30)", each[2])) / VECTOR_BYTES

    @property
    def mix(self) -> dict[str, int]:
        kinds = [_kind(instruction) for instruction in self.instructions]
        return {kind: kinds.count(kind) for kind in KINDS}


def _kind(instruction: str) -> str:
    if "vmem" in instruction:
        return "hvx_stores" if _STORE.match(instruction) else "hvx_loads"
    return "hvx_other" if _HVX.search(instruction) else "scalar"


def readable(assembly: str) -> str:
    """Without directives, comments or debugging labels."""
    lines = (line.partition("//")[0].rstrip() for line in assembly.splitlines())
    return "\n".join(line for line in lines if line and not re.match(r"\s+\.|\.L(?!BB)", line))


def innermost_loops(assembly: str) -> list[Loop]:
    lines = readable(assembly).splitlines()
    labels = {line[:-1]: number for number, line in enumerate(lines) if line.endswith(":")}
    spans = []
    for number, line in enumerate(lines):
        if found := re.search(r"loop0\((\.L\w+)", line):
            start = labels[found[1]]
            spans.append((start, next((n for n in range(start, len(lines)) if "endloop0" in lines[n]), start)))
        elif (found := re.search(r"jump\S* (\.LBB\w+)", line)) and labels[found[1]] < number:
            spans.append((labels[found[1]], next(n for n in range(number, len(lines)) if "}" in lines[n])))
    innermost = [(a, b) for a, b in spans if not any(a <= c and d <= b and (a, b) != (c, d) for c, d in spans)]
    loops = [Loop("\n".join(lines[start : end + 1])) for start, end in innermost]
    return [loop for loop in loops if not re.search("return|jumpr r31", loop.text)]


def inner_loop(assembly: str) -> Loop | None:
    """The innermost loop that writes the most, or None for straight code."""
    return max(
        (each for each in innermost_loops(assembly) if each.vectors), key=lambda each: each.vectors, default=None
    )


def uses_hvx_floats(assembly: str) -> bool:
    return bool(re.search(r"\bv\d+(:\d+)?\.(qf16|qf32|hf|sf)\b", assembly))
