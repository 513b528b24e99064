"""Measures the rates that turn a kernel's counts of cycles, loads and cache lines into time."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tvm

from workbench.compiler.kernels.assembly import busiest_loop, instructions_in, is_move
from workbench.compiler.kernels.cpu.dots import dots_for
from workbench.compiler.kernels.cpu.kernel import PIPELINE
from workbench.compiler.kernels.cpu.probes import Probe, arithmetic_probe, dot_probe, memory_probe
from workbench.compiler.targets.cpu import Cpu
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.explaining import pipeline
from workbench.lab.explaining.caches import LINE, PAGE_LINES, levels_of
from workbench.lab.timing.limits import STREAM_BYTES, STREAM_SECONDS, best_rate


@dataclass(frozen=True)
class Machine:
    """Times are in nanoseconds, with all the threads at work."""

    cycle: float
    wide_cycle: float  # what llvm-mca calls a cycle of the widest vectors. It takes Zen 5 for Zen 4, which splits them
    load: float  # of one vector from the first cache
    lines: tuple[tuple[float, ...], ...]  # from each further level and then memory, for each kind of miss


@functools.cache
def measure(threads: int) -> Machine:
    cpu, spec = Cpu.of(target := resolve_target(threads=threads)), DeviceSpec(str(target))
    sizes = [sets * ways * LINE for sets, ways in levels_of(cpu)]
    # For each thread, in powers of two. Others share the last cache, so its probe stays well inside it.
    shares = [sizes[0] * 2 // 3, sizes[1] // 2, *(size // 4 // threads for size in sizes[2:]), STREAM_BYTES // threads]
    first, *others = (threads << size.bit_length() - 1 for size in shares)

    def read(size: int, *how: Any) -> float:
        return 1 / best_rate(spec, memory_probe, STREAM_SECONDS, size, *how)

    vector = 4 * cpu.lanes
    rows = [count * LINE // vector for count in (PAGE_LINES + 1, PAGE_LINES)]
    lines = [
        (LINE * min(read(size, False), read(size, True)), *(vector * read(size, True, row) for row in rows))
        for size in others
    ]
    cycles = (_cycle(threads, 1, arithmetic_probe, sums) for sums in (1, 0))
    return Machine(next(cycles), next(cycles), vector * read(first, True), tuple(lines))


@functools.cache
def narrow_cycle(threads: int, dtype: str) -> float:
    """Return the time of what llvm-mca calls a cycle of products in this type. For some it is three times off."""
    dot = dots_for(Cpu.of(resolve_target()), (dtype, dtype))[0]
    return _cycle(threads, dot.terms, dot_probe, dot)


def _cycle(threads: int, terms: int, make_probe: Callable[..., Probe], *arguments: Any) -> float:
    """Divide the measured time of a probe's loop by llvm-mca's cycles. Each of its lanes adds `terms` products."""
    cpu = Cpu.of(target := resolve_target(threads=threads))
    module = make_probe(Cpu.of(resolve_target(threads=1)), *arguments).module
    loop = busiest_loop(tvm.tirx.build(module, resolve_target(threads=1), pipeline=PIPELINE).inspect_source("asm"))
    assert loop
    (summary,) = pipeline.simulate([[each for each in instructions_in(loop.text) if not is_move(each)]])
    rate = best_rate(DeviceSpec(str(target)), make_probe, STREAM_SECONDS, *arguments)
    return 2 * terms * cpu.lanes * loop.fmas / rate / pipeline.cycles(summary)
