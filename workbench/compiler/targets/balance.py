"""How fast a CPU's memory is beside its arithmetic, which decides where an algorithm with larger weights pays."""

import contextlib
import functools
import math

import tvm
from tvm.target import Target, codegen

from workbench.common.files import cache_folder, slug, write_atomically
from workbench.compiler.kernels.cpu.kernel import PIPELINE
from workbench.compiler.kernels.cpu.probes import Probe, arithmetic_probe, memory_probe
from workbench.compiler.targets.cpu import Cpu
from workbench.compiler.targets.resolving import resolve_target
from workbench.runtime.arrays import aligned_copy
from workbench.runtime.runnable import reason_not_runnable
from workbench.runtime.targets import describe, parse_target
from workbench.runtime.threads import use_threads

# A cycle is the time in which each FMA unit takes one vector. These are cycles for each byte of weights.
USUAL_CYCLES = 0.22  # for another machine's CPU; fitted on Zen 3
FEWEST_CYCLES, MOST_CYCLES = 0.05, 0.45
STEP = 1.25  # a measured value is rounded to this factor, so that machines of one kind agree
BESIDE_WORK = 1.3  # a kernel that also computes reads this much more slowly than a probe; fitted on Zen 5
PROBE_BYTES, REPEATS = 2**28, 7


def memory_cycles(target: Target) -> float:
    """One core of this machine is measured once, and the result is kept, so that a model always compiles alike."""
    is_own = str(target.attrs.get("mcpu", "")) == codegen.llvm_get_system_cpu() and not reason_not_runnable(target)
    return _remembered(str(resolve_target(target, threads=1))) if is_own else USUAL_CYCLES


@functools.cache
def _remembered(target: str) -> float:
    path = cache_folder() / "machine" / slug(describe(parse_target(target)))
    with contextlib.suppress(OSError, ValueError):
        return _rounded(float(path.read_text()))
    cycles = _rounded(BESIDE_WORK * _measured(parse_target(target)))
    with contextlib.suppress(OSError):
        write_atomically(path, f"{cycles}\n")
    return cycles


def _rounded(cycles: float) -> float:
    steps = round(math.log(min(max(FEWEST_CYCLES, cycles), MOST_CYCLES) / USUAL_CYCLES, STEP))
    return USUAL_CYCLES * STEP**steps


def _measured(target: Target) -> float:
    cpu = Cpu.of(target)
    use_threads(1)

    def rate(probe: Probe) -> float:
        (data,), (expected,) = probe.example.inputs, probe.example.expected
        tensors = tvm.runtime.from_dlpack(aligned_copy(data)), tvm.runtime.empty(expected.shape)
        with tvm.transform.PassContext():  # not that of the model, which may be dumping its passes
            library = tvm.tirx.build(probe.module, target, pipeline=PIPELINE)
        return probe.work / library.time_evaluator("main", tvm.cpu(), number=1, repeat=REPEATS)(*tensors).min

    bandwidth = max(rate(memory_probe(cpu, PROBE_BYTES, is_one_stream)) for is_one_stream in (False, True))
    return rate(arithmetic_probe(cpu)) / (2 * cpu.lanes * cpu.fma_units) / bandwidth
