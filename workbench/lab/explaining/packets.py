"""Explains a loop on Hexagon: the slots that each packet fills, and what keeps it from the fewest packets.

The slots and units are those of Qualcomm's Hexagon V68 HVX Programmer's Reference Manual.
"""

import itertools
import re
from collections import Counter
from dataclasses import dataclass

import pandas as pd

from workbench.compiler.kernels.assembly import InnerLoop, instructions_in, memory_access
from workbench.lab.explaining.advice import Bound

LOAD, STORE, UNALIGNED = "vector load", "vector store", "unaligned access"
MULTIPLY, PERMUTE, ARITHMETIC, SCALAR = "vector multiply", "vector permute", "vector arithmetic", "scalar"
SLOTS = range(4)
NEAR = 1.15  # a loop with this many times the packets of its highest bound has reached it


@dataclass(frozen=True, repr=False)
class PacketExplanation:
    """Why a loop takes as many packets as it does. `workbench.plot(why.packets)` draws its slots."""

    bound: Bound
    advice: str
    bounds: pd.DataFrame  # the packets of one iteration, and then the fewest that each resource allows
    packets: pd.DataFrame  # a row for each instruction, with its packet and its slot
    assembly: str

    def __repr__(self) -> str:
        rows = [f"  {row.limit:18}{row.packets:6.1f}" for row in self.bounds[1:].itertuples()]
        heading = f"The hot loop has {self.bounds.packets[0]:.0f} packets (compiled), and is bound by {self.bound}."
        return "\n".join([heading, self.advice, "The fewest packets (modelled):", *rows, "Hot loop:", self.assembly])


def explain_packets(loop: InnerLoop) -> PacketExplanation:
    rows = [
        (number, slot, _kind(instruction), instruction)
        for number, packet in enumerate(re.findall(r"\{(.*?)\}", loop.text, re.DOTALL), start=1)
        for instruction, slot in _in_slots(instructions_in(packet))
    ]
    table = pd.DataFrame(rows, columns=["packet", "slot", "kind", "instruction"]).assign(evidence="compiled")
    counts, multiplies = Counter(table.kind), table.instruction[table.kind == MULTIPLY]
    fewest = {
        "memory slots": max(counts[LOAD], counts[STORE]) + counts[UNALIGNED],
        # A product of two vectors, or into a pair, takes both multipliers.
        "multipliers": sum(0.5 if re.search(r",r\d", each) and ":" not in each else 1 for each in multiplies),
        "permute unit": counts[PERMUTE],
        "all four slots": len(table) / len(SLOTS),
    }
    bounds = pd.DataFrame({"limit": ["the loop", *fewest], "packets": [loop.packets, *fewest.values()]})
    bounds["evidence"] = ["compiled", *["modelled"] * len(fewest)]
    return PacketExplanation(*_diagnosis(loop, counts, fewest), bounds, table, loop.text)


def _diagnosis(loop: InnerLoop, counts: Counter[str], fewest: dict[str, float]) -> tuple[Bound, str]:
    limit = max(fewest, key=fewest.__getitem__)
    if counts[SCALAR] > 3 * (counts.total() - counts[SCALAR]):
        return "scalar", (
            f"{counts[SCALAR]} of its {counts.total()} instructions are scalar. "
            "Vectorise whole vectors of 128 bytes, and give a partial vector a loop of its own."
        )
    if loop.spills > (loop.loads + loop.stores) / 4:
        return "spills", f"{loop.spills} of its loads and stores go to the stack. Use a smaller tile, or unroll less."
    if counts[UNALIGNED] or "valign" in loop.text:
        return "loads", (
            "Its tensors may not be aligned, so loads must be shifted into place, and each unaligned access takes "
            "both memory slots. Declare an alignment of 128 bytes."
        )
    if loop.packets > NEAR * fewest[limit]:
        return "latency", (
            f"Its instructions would fit in {fewest[limit]:g} packets, but they wait for each other's results. "
            "Unroll it, so that independent vectors fill the empty slots."
        )
    if limit == "memory slots":
        return "loads", (
            "It has reached the limit of one vector load and one store in a packet. "
            "To go faster, use each loaded vector for more results, by fusion or with a larger tile."
        )
    return "compute", f"It keeps the {limit.removeprefix('all ')} busy. Only fewer operations would make it faster."


def _kind(instruction: str) -> str:
    if "vmem" in instruction:
        return UNALIGNED if "vmemu" in instruction else LOAD if memory_access(instruction) == "load" else STORE
    if not re.search(r"\b(v\d+|q[0-3])\b", instruction):
        return SCALAR
    if re.search(r"v\w*mp[ya]|vsplat", instruction):
        return MULTIPLY
    return (
        PERMUTE if re.search(r"vl?align|vror|vshuff\(|vdeal|vr?delta|vpack|vunpack|vlut", instruction) else ARITHMETIC
    )


def _in_slots(packet: list[str]) -> list[tuple[str, int]]:
    """Give each instruction a slot that it may take. Slots 0 and 1 reach memory, and 2 and 3 multiply and branch."""

    def allowed(instruction: str) -> range:
        if (kind := _kind(instruction)) in (STORE, UNALIGNED):
            return SLOTS[:1]
        if memory_access(instruction):
            return SLOTS[:2]
        return SLOTS[2:] if kind == MULTIPLY or re.search(r"jump|mpy|\b[al]s[lr]\(|bits", instruction) else SLOTS

    # A comparison and the jump that it decides share one instruction, and so may be a fifth line.
    orders = itertools.permutations([*SLOTS[::-1], *[SLOTS[-1]] * (len(packet) - len(SLOTS))], len(packet))
    best = max(orders, key=lambda slots: sum(slot in allowed(each) for each, slot in zip(packet, slots, strict=True)))
    return list(zip(packet, best, strict=True))
