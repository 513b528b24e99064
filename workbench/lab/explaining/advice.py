"""Names what limits the hottest part of a kernel, and words what to try."""

import re
from statistics import median_high
from typing import Literal

from workbench.common.tables import counted
from workbench.compiler.kernels.assembly import is_move, vector_bytes
from workbench.compiler.targets.cpu import Cpu
from workbench.lab.explaining.bounds import ACCESSES, ARITHMETIC, CHAIN, Part
from workbench.lab.explaining.caches import ALIASED, STREAMED
from workbench.lab.explaining.tracing import Trace

Bound = Literal["compute", "latency", "loads", "memory", "scalar", "spills"]
# Arithmetic is the floor under every kernel. Unless the time is this near to it, a bound close below is the one to fix.
NEAR_THE_FLOOR = 0.75
MANY_SPILLS = 0.25  # of a loop's loads and stores
_BUILDS_VECTORS = re.compile(r"vp?(gather|scatter)|vinsertps|vpinsr|vextractps|vpextr|ld1\s+\{[^}]*\}\[")


def binding(part: Part, explained: float) -> str:
    """Return the name of the bound that limits a part. `explained` is the share of the time that all bounds explain."""
    first, second, *_ = sorted(part.ms, key=part.ms.__getitem__, reverse=True)
    is_close = part.ms[second] > part.ms[first] * (0.5 if second in part.misses else 0.8)
    return second if first == ARITHMETIC and is_close and explained < NEAR_THE_FLOOR else first


def diagnose(part: Part, limit: str, explained: float, trace: Trace, cpu: Cpu) -> tuple[Bound, str]:
    """Return the kind of fault, and what to try against it."""
    if limit in part.misses:
        return "memory", _for_memory(part, limit, trace)
    if fault := in_the_code(part, trace, cpu, explained if limit == ARITHMETIC else 0):
        return fault
    if limit == CHAIN:
        sums = max(round(part.ms[CHAIN] / max(part.ms[ARITHMETIC], part.ms[ACCESSES])), 2)
        return "latency", (
            f"Each iteration waits for the last one's {_commonest(list(part.chain))}. "
            f"Keep about {sums} times as many independent sums, in a larger tile or with rfactor, and unroll over them."
        )
    if limit == ACCESSES:
        moves = f"{counted(part.code.loads, 'load')} and {counted(part.code.stores, 'store')}"
        if trace.split_accesses[part.numbers].sum() > part.blocks[0].runs * (part.code.loads + part.code.stores) / 2:
            return "loads", f"Most of the hot loop's {moves} straddle two cache lines. Pad the rows to whole vectors."
        work = counted(sum(map(_computes_on_data, part.instructions)), "arithmetic instruction")
        return "loads", (
            f"The hot loop makes {moves} for {work}. "
            "Use each loaded value more often: keep a larger tile of results in registers, and store it once."
        )
    if slow := [each for each in part.instructions if re.match(r"[vf]?(div|sqrt)", each)]:
        return "compute", (
            f"The arithmetic units are the limit, and {_commonest(slow)} is their slowest instruction. "
            "Move it out of the loop, or multiply by a reciprocal."
        )
    if 0 < (width := _width(part)) < 4 * cpu.lanes:
        return "compute", f"The arithmetic units are busy, but with {_use_whole_vectors(width, cpu)}"
    return "compute", (
        "The arithmetic units are the limit, so a better schedule has little to gain. "
        "Try fewer operations, a narrower type or more threads."
    )


def in_the_code(part: Part, trace: Trace, cpu: Cpu, busy: float = 0) -> tuple[Bound, str] | None:
    """Return a fault that the instructions show by themselves. `busy` is the share of the time that they compute."""
    code, instructions = part.code, part.instructions
    if called := re.findall(r"(?:call\w*|bl)\s+\*?(?!mem)(\w+)", code.text if part.trips else ""):
        return "scalar", (
            f"The hot loop calls {called[0]} for one value at a time. "
            "Write it with exp, log, tanh or a polynomial, and vectorise the loop."
        )
    if 4 * sum(bool(_BUILDS_VECTORS.match(each)) for each in instructions) > len(instructions) or any(
        re.match(r"vp?(gather|scatter)", each) for each in instructions
    ):
        return "loads", (
            "The hot loop moves its vectors one lane at a time, because the lanes do not lie side by side in memory. "
            "Vectorise the axis that is contiguous, or pack a copy with cache_read and transform_layout."
        )
    if (width := _width(part)) <= 4:
        return "scalar", (
            "The hot loop works on one value at a time. Make the loop over a contiguous axis the innermost, "
            f"split it by {cpu.lanes} and vectorise it; for a sum, use rfactor first."
        )
    if code.spills > MANY_SPILLS * (code.loads + code.stores) and busy < NEAR_THE_FLOOR:
        return "spills", (
            f"{code.spills} of the hot loop's {code.loads + code.stores} loads and stores go to the stack, because its "
            f"values do not fit in the {cpu.registers} vector registers. Use a smaller tile, or unroll less."
        )
    if width <= cpu.lanes:
        return "scalar", f"The hot loop has {_use_whole_vectors(width, cpu)}"
    if 4 * sum(not vector_bytes(each) for each in instructions) > 3 * len(instructions) > 60:
        return "scalar", (
            "Most of the hot loop's instructions compute indices and test them. "
            "Split its loops by factors of their lengths, and keep divisions and conditions out of the innermost."
        )
    return None


def _for_memory(part: Part, level: str, trace: Trace) -> str:
    kind, depth = int(part.misses[level].argmax()), list(part.misses).index(level)
    operand = trace.operands[max(part.numbers, key=lambda block: trace.misses[block, depth, kind])][kind]
    if kind != STREAMED:
        crowded = " Its rows crowd into a few sets of the cache, so padding them helps too." * (kind == ALIASED)
        return (
            f"The hot loop walks through {operand} with a stride, and waits for each line from the {level}. "
            f"Reorder the loops so that the innermost follows its rows, or pack a block with cache_read.{crowded}"
        )
    if (passes := trace.misses[:, depth].sum() / trace.operand_lines) > 1.5:
        times = f"{passes:,.0f}" if passes > 10 else f"{passes:.1f}"
        return (
            f"The kernel fetches {times} times its operands' size from the {level}, mostly of {operand}. "
            "Tile the loops so that the data of one block fits in a nearer cache, or fuse the stages that share it."
        )
    return (
        f"The kernel streams its operands from the {level} once, and no schedule moves less. "
        "Fuse it with the kernel before or after it, or store a narrower type."
    )


def _computes_on_data(instruction: str) -> bool:
    return bool(vector_bytes(instruction)) and not is_move(instruction)


def _width(part: Part) -> int:
    """Return the usual number of bytes that the part's arithmetic works on, or its copies if it has none."""
    on_data = list(filter(_computes_on_data, part.instructions)) or filter(vector_bytes, part.instructions)
    return median_high(list(map(vector_bytes, on_data)) or [0])


def _use_whole_vectors(width: int, cpu: Cpu) -> str:
    return f"vectors of {width} bytes, where the registers hold {4 * cpu.lanes}. Vectorise {cpu.lanes} floats at once."


def _commonest(instructions: list[str]) -> str:
    names = [each.split()[0] for each in instructions if not is_move(each)] or ["store"]
    return f"`{max(names, key=names.count)}`"
