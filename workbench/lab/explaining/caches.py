"""Simulates the data caches: each is set-associative, and evicts the line that was used least recently."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from workbench.common import host
from workbench.compiler.kernels.blocks import Operand
from workbench.compiler.kernels.loop_writer import LoopWriter
from workbench.compiler.targets.cpu import Cpu

LINE, PAGE_LINES = 64, 64
USUAL_WAYS = 8
BATCH = 2**18  # accesses that are simulated in one call
# The columns of a site's counts. Its last address is one, and then come the misses of each kind, for each level.
ACCESSES, LINES, ADDRESS, MISSES = range(4)
# The hardware fetches a stream ahead. A stride that is a multiple of ALIASING bytes crowds into a few sets and banks.
KINDS = STREAMED, STRIDED, ALIASED = range(3)
ALIASING = 1024
SCATTER = 0x1E3779B97F4A7C15  # spreads page numbers evenly

Level = tuple[int, int]  # a cache's sets and ways


def levels_of(cpu: Cpu) -> tuple[Level, ...]:
    """Return this machine's caches, from the first level on."""
    sizes = filter(None, [cpu.l1_bytes, cpu.l2_bytes, host.cache_bytes(3)])
    ways = [host.cache_ways(level) or USUAL_WAYS for level in (1, 2, 3)]
    return tuple((size // LINE // count, count) for size, count in zip(sizes, ways, strict=False))


class Caches:
    """Counts the misses of each site, which is a place in the code that reads or writes memory."""

    def __init__(self, levels: Sequence[Level], sites: int) -> None:
        self._simulate = _simulator(tuple(levels), sites + 1)
        self._tensors = [
            tvm.runtime.tensor(np.zeros(size, "int64"))
            for size in (3 * BATCH + 1, sum(sets * ways for sets, ways in levels), (sites + 1) * _columns(levels))
        ]
        # The number of accesses that wait to be simulated, and then the address, bytes and site of each.
        self.waiting, _, counts = map(np.from_dlpack, self._tensors)
        self._counts = counts.reshape(sites + 1, -1)

    def flush(self) -> None:
        self._simulate(*self._tensors)

    def sweep(self, address: int, size: int) -> None:
        """Read a whole tensor, on behalf of no site."""
        self.flush()
        self.waiting[:4] = 1, address, size, len(self._counts) - 1
        self.flush()

    def take_counts(self) -> np.ndarray:
        """Return the counts by site since they were last taken."""
        self.flush()
        counts, self._counts[:] = self._counts[:-1].copy(), 0
        return counts


def _columns(levels: Sequence[Level]) -> int:
    return MISSES + len(KINDS) * len(levels)


@functools.lru_cache(maxsize=1)
def _simulator(levels: tuple[Level, ...], sites: int) -> Any:
    starts, columns = np.cumsum([0, *(sets * ways for sets, ways in levels)]).tolist(), _columns(levels)
    code = LoopWriter([Operand(size, "int64") for size in (3 * BATCH + 1, starts[-1], sites * columns)])
    waiting, tags, counts = code.buffers
    carried, held, kind = (code.allocate(name, (1,), "int64") for name in ("carried", "held", "kind"))
    missed = code.allocate("missed", (2,), "int64")  # the last two lines that the first level lacked
    code.fill(missed, {"lane": 2})

    def place(level: int, line: Any, way: Any) -> Any:
        """Past the first level, a page lies wherever the operating system put it."""
        sets, ways = levels[level]
        page = (line // PAGE_LINES * SCATTER >> 32) & 0xFFFFFF if level else line // PAGE_LINES
        return starts[level] + (page * PAGE_LINES + line % PAGE_LINES) % sets * ways + way

    def look_up(level: int, line: Any, row: Any) -> None:
        """Move the line to the front of its set. If it was not there, go on to the next level."""
        code.assign(carried, [0], tags[place(level, line, 0)])
        with code.when(carried[0] != line):
            code.assign(tags, [place(level, line, 0)], line)
            with code.loop("way", levels[level][1] - 1) as way, code.when(carried[0] != line):
                code.assign(held, [0], tags[place(level, line, way + 1)])
                code.assign(tags, [place(level, line, way + 1)], carried[0])
                code.assign(carried, [0], held[0])
        with code.when(carried[0] != line):
            if not level:
                is_aliased = tirx.any(*((line - missed[n]) % (ALIASING // LINE) == 0 for n in range(2)))
                code.assign(kind, [0], tirx.Select(is_aliased, ALIASED, STRIDED).astype("int64"))
                code.assign(missed, [1], missed[0])
                code.assign(missed, [0], line)
                for beside in (line - 1, line + 1):
                    with code.loop("way", levels[0][1]) as way, code.when(tags[place(0, beside, way)] == beside):
                        code.assign(kind, [0], STREAMED)
            code.accumulate(counts, [row + MISSES + len(KINDS) * level + kind[0]], 1)
            if level + 1 < len(levels):
                look_up(level + 1, line, row)

    with code.loop("access", waiting[0].astype("int32")) as access:
        address, size, site = (waiting[3 * access + field] for field in (1, 2, 3))
        code.accumulate(counts, [site * columns + ACCESSES], 1)
        with code.loop("line", ((address % LINE + size + LINE - 1) // LINE).astype("int32")) as step:
            code.accumulate(counts, [site * columns + LINES], 1)
            look_up(0, address // LINE + step, site * columns)
        code.assign(counts, [site * columns + ADDRESS], address)
    code.assign(waiting, [0], 0)
    return tvm.tirx.build(code.function(), "llvm")["main"]
