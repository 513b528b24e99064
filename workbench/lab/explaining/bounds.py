"""Turns a trace into lower bounds on the time of each part of a kernel's code."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from workbench.common.precisions import BFLOAT16, INT8
from workbench.compiler.kernels import assembly
from workbench.compiler.kernels.assembly import InnerLoop, instructions_in, is_move, vector_bytes
from workbench.compiler.targets.cpu import Cpu
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.explaining import machine, pipeline
from workbench.lab.explaining.tracing import Trace

ARITHMETIC, CHAIN, ACCESSES = "arithmetic units", "longest chain", "loads and stores"
WINDOW = 200  # instructions that a core has in flight. The chains of loops shorter than that overlap
FASTEST_LOAD = 0.5  # cycles, for a value narrower than a vector. A store takes twice as long as a load
NEGLIGIBLE = 0.001  # of all instructions
NARROW_PRODUCTS = {"vpdp": INT8, "vdpbf": BFLOAT16}


@dataclass
class Block:
    """Instructions that run equally often."""

    instructions: list[str]
    runs: float


@dataclass
class Part:
    """An innermost loop, or the code between two of them."""

    code: InnerLoop
    blocks: list[Block]
    trips: float  # the iterations for each time that the loop is entered; 0 if it is no loop
    numbers: list[int]  # of its blocks in the IR
    ms: dict[str, float] = field(default_factory=dict)  # by bound
    misses: dict[str, np.ndarray] = field(default_factory=dict)  # by level of memory, the time of each kind
    chain: Sequence[str] = ()

    @property
    def instructions(self) -> list[str]:
        return instructions_in(self.code.text)


def level_names(count: int) -> list[str]:
    return [*(f"L{level} cache" for level in range(2, count + 1)), "main memory"]


def bounded_parts(trace: Trace, threads: int) -> list[Part]:
    """Return the parts of the code with their bounds, where `threads` share the work."""
    parts, rates = list(_parts(trace)), machine.measure(threads)
    widest = 4 * Cpu.of(resolve_target()).lanes
    everything = sum(len(block.instructions) * block.runs for part in parts for block in part.blocks)
    busy = [
        (part, block)
        for part in parts
        for block in part.blocks
        if len(block.instructions) * block.runs > NEGLIGIBLE * everything
    ]
    for part in parts:
        part.ms = dict.fromkeys((ARITHMETIC, CHAIN, ACCESSES), 0.0)
        part.ms[ACCESSES] = trace.split_accesses[part.numbers].sum() * rates.load / 1e6
        lines = trace.misses[part.numbers].sum(0) * rates.lines / 1e6
        part.misses = dict(zip(level_names(len(lines)), lines, strict=True))
        part.ms |= {name: times.sum() for name, times in part.misses.items()}

    def working(block: Block, on_vectors: bool) -> list[str]:
        kept = (each for each in block.instructions if not is_move(each) and not re.match(r"call|ret|bl\s", each))
        return [each for each in kept if bool(vector_bytes(each)) == on_vectors]

    summaries = iter(pipeline.simulate([working(block, each) for _, block in busy for each in (True, False)]))
    for (part, block), vectors, integers in zip(busy, summaries, summaries, strict=True):
        width = max(map(vector_bytes, block.instructions))
        cycle, text = rates.wide_cycle if width == widest else rates.cycle, " ".join(block.instructions)
        if narrow := next((dtype for start, dtype in NARROW_PRODUCTS.items() if start in text), None):
            cycle = machine.narrow_cycle(threads, narrow) if width == widest else cycle
        issue = len(block.instructions) / max(vectors["DispatchWidth"], integers["DispatchWidth"], 6)
        slowest = max(vectors["BlockRThroughput"] * cycle, max(integers["BlockRThroughput"], issue) * rates.cycle)
        part.ms[ARITHMETIC] += block.runs * slowest / 1e6
        part.ms[ACCESSES] += block.runs * _access_time(block.instructions, rates, widest) / 1e6

    loops = [part for part in parts if part.trips and part.ms[ARITHMETIC]]
    chains = [(part, chain) for part in loops for chain in pipeline.chains(part.instructions)]
    for (part, chain), summary in zip(chains, pipeline.simulate([chain for _, chain in chains]), strict=True):
        exposed = min(part.trips * part.code.instructions / WINDOW, 1)
        time = part.blocks[0].runs * pipeline.cycles(summary) * rates.cycle * exposed / 1e6
        if time > part.ms[CHAIN]:
            part.ms[CHAIN], part.chain = time, chain
    return parts


def _access_time(instructions: Sequence[str], rates: machine.Machine, widest: int) -> float:
    """Return the nanoseconds of the loads, or those of the stores if they take longer."""
    times = {"": 0.0, "load": 0.0, "store": 0.0}
    for each in instructions:
        narrow = min(rates.load, FASTEST_LOAD * rates.cycle)
        time = rates.load if vector_bytes(each) == widest and not re.search("broadcast|1to", each) else narrow
        lanes = vector_bytes(each) // 4 if re.match("vp?(gather|scatter)", each) else 1
        times[assembly.memory_access(each)] += lanes * time
    return max(times["load"], 2 * times["store"])


def _parts(trace: Trace) -> Iterator[Part]:
    lines = assembly.readable(re.sub(r"\t\.pseudoprobe\t1 (\d+) .*", r"block_\1:", trace.assembly)).splitlines()
    loops = assembly.loop_spans(lines)
    cuts = sorted({0, len(lines), *(edge for first, last in loops for edge in (first, last + 1))})
    entries, seen = 1.0, set[int]()
    for start, end in itertools.pairwise(cuts):
        text, is_loop = "\n".join(lines[start:end]) + "\n", (start, end - 1) in loops
        blocks, numbers = list[Block](), list[int]()
        for piece in re.split(r"(?m)^(?=\.?LBB)|(?<=\tj\w\w\t)\S+\n", text):
            own = [int(number) for number in re.findall(r"block_(\d+):", piece)]
            # LLVM's back end may cut a block in two, and then numbers only the first piece.
            runs = trace.runs[own[0]] if own else blocks[-1].runs if blocks and is_loop else 0
            if instructions := instructions_in(piece):
                blocks.append(Block([each for each in instructions if not re.fullmatch(r"j\w\w", each)], runs))
            numbers += [number for number in own if number not in seen]
            seen.update(own)
        blocks = [each for each in blocks if each.runs and each.instructions]
        if blocks:
            code = assembly.counted(re.sub(r"block_\d+:\n", "", text).rstrip(), trace.assembly)
            yield Part(code, blocks, float(np.maximum(blocks[0].runs / entries, 1)) * is_loop, numbers)
            entries = entries if is_loop else blocks[-1].runs
