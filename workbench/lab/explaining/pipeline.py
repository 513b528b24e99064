"""Models the core's pipeline with llvm-mca: the cycles of arithmetic, and of the longest chain of instructions."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import coo_array, csgraph

from workbench.common.host import run_tool
from workbench.compiler.kernels.assembly import memory_access

ITERATIONS = 100
_X86_REGISTER = re.compile(r"%(?:[xyz](mm\d+)|(k\d|r\d+)|[re]?([abcd])[xlh]|[re]?(si|di|bp|sp))")
_ARM_REGISTER = re.compile(r"\b(?:[vqdshb](\d+)|[xw](\d+))\b")
# Of the instructions with separate sources, these also read their destination.
_ACCUMULATES = re.compile(
    r"vfn?m|vpdp|vdp|vpternlog|vperm[it]2|f?ml[as]|[su]ml[as]l|([su]|bf)dot|smmla|movk|bs[lf]|bi[tf]"
)
_ONLY_WRITES = re.compile(r"mov|lea|cvt|set|pop|[rs][ah][lr]x")  # of x86's instructions with two operands
_WRITES_NOTHING = re.compile(r"cmp|test|v?u?comi|kortest|j|b\.|cb|tb|b$|fcmp|tst|prefetch|prfm|nop|push|call|ret")


def simulate(regions: Sequence[Sequence[str]]) -> list[dict[str, Any]]:
    """Return llvm-mca's summary of each list of instructions, as if it were a loop. A load waits for earlier stores."""
    distinct = list(dict.fromkeys(filter(None, map(tuple, regions))))
    if not distinct:
        return [defaultdict(float) for _ in regions]
    text = "".join("# LLVM-MCA-BEGIN\n" + "\n".join(each) + "\n# LLVM-MCA-END\n" for each in distinct)
    views = "--json", "--resource-pressure=false", "--instruction-info=false", f"--iterations={ITERATIONS}"
    options = "-mcpu=native", "--noalias=false", "--skip-unsupported-instructions=any"
    report = json.loads(run_tool("llvm-mca", *options, *views, folder=Path(), stdin=text))
    summaries = dict(zip(distinct, (each["SummaryView"] for each in report["CodeRegions"]), strict=True))
    return [summaries.get(tuple(each), defaultdict(float)) for each in regions]


def cycles(summary: dict[str, Any]) -> float:
    """Return the cycles of one simulated iteration."""
    return summary["TotalCycles"] / ITERATIONS


def chains(loop: Sequence[str]) -> list[list[str]]:
    """Return the groups of instructions that wait for each other from one iteration to the next."""
    uses = list(map(_reads_and_writes, loop))
    moving = set().union(*(writes for _, writes in uses))
    for instruction, (reads, writes) in zip(loop, uses, strict=True):
        # A place in memory that does not move carries a value, as a register does.
        if (place := re.search(r"\S*\(.*\)|\[.*\]", instruction)) and not _registers(place[0]) & moving:
            (writes if memory_access(instruction) == "store" else reads).add(place[0])
    last: dict[str, int] = {}
    edges = set()
    for number, (reads, writes) in [*enumerate(uses)] * 2:
        edges |= {(last[name], number) for name in reads if name in last}
        last |= dict.fromkeys(writes, number)
    if not edges:
        return []
    graph = coo_array((np.ones(len(edges)), tuple(np.array(list(edges)).T)), (len(loop),) * 2)
    groups = csgraph.connected_components(graph, connection="strong")[1]
    cyclic = {groups[first] for first, second in edges if groups[first] == groups[second]}
    return [[each for each, own in zip(loop, groups, strict=True) if own == group] for group in cyclic]


def _registers(text: str) -> set[str]:
    if "%" in text:
        return {"".join(groups) for groups in _X86_REGISTER.findall(text)}
    return {f"v{vector}" if vector else f"x{whole}" for vector, whole in _ARM_REGISTER.findall(text)}


def _reads_and_writes(instruction: str) -> tuple[set[str], set[str]]:
    name, *rest = instruction.split(None, 1)
    operands = re.split(r", (?![^(\[{]*[)\]}])", rest[0]) if rest else []
    everything = _registers(instruction)
    # ARM can move an address on as it loads or stores.
    stepped = _registers(found[1]) if (found := re.search(r"\[(\w+)[^]]*\][!,]", instruction)) else set()
    if not operands or _WRITES_NOTHING.match(name) or memory_access(instruction) == "store":
        return everything, stepped
    if "%" in instruction:
        sources, (target, _, mask) = operands[:-1], operands[-1].partition(" ")
        is_short_form = not (name.startswith(("v", "k")) or _ONLY_WRITES.match(name) or len(operands) > 2)
        reads_target = is_short_form or _ACCUMULATES.match(name) or (mask and "{z}" not in mask)
        reads = _registers(" ".join([*sources, mask]))
    else:
        count = 2 if name == "ldp" else 1
        target, reads = " ".join(operands[:count]), _registers(" ".join(operands[count:]))
        reads_target = _ACCUMULATES.match(name) or target.endswith("]")
    if "xor" in name and len(set(operands[:2])) == 1:  # it gives zero, whatever the register held
        return set(), _registers(target)
    return reads | (_registers(target) if reads_target else set()), _registers(target) | stepped
