"""Kernels that measure one limit of a CPU each: its arithmetic, or the rate at which it reads."""

import functools
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import tirx

from workbench.common.precisions import BFLOAT16
from workbench.compiler.kernels.blocks import STORES_BFLOAT16, Operand, Stages
from workbench.compiler.kernels.cpu.dots import Dot
from workbench.compiler.kernels.cpu.instructions import WORD
from workbench.compiler.kernels.cpu.kernel import compute_locally
from workbench.compiler.kernels.kernel import as_register_tile
from workbench.compiler.kernels.loop_writer import LoopWriter
from workbench.compiler.targets.cpu import Cpu
from workbench.runtime.example import Example

PROBE_BYTES = 64 * 1024 * 1024  # a probe reads at least this much, so that its call does not count


class Probe(NamedTuple):
    """A kernel whose speed is bound by one limit of the machine and nothing else."""

    module: tvm.IRModule
    example: Example
    work: int  # FLOPs or bytes


def arithmetic_probe(cpu: Cpu, sums: int = 0) -> Probe:
    """Return a probe that only multiplies and adds, in most of the registers or in this many."""
    steps, shape = 10_000, (16 * cpu.threads, sums or cpu.registers * 3 // 4, cpu.lanes)
    data = np.random.default_rng(0).uniform(1, 2, shape).astype("float32")
    # x -> x * 0.5 + c settles at 2c. Each sum starts from its own value, or LLVM would merge them.
    module = _sums_in_registers(
        data.size,
        shape,
        steps,
        lambda source, thread, vector, lane, step: source[lane],
        lambda source, total, term: total * 0.5 + term,
        lambda source, thread, vector, lane: source[(thread * shape[1] + vector) * cpu.lanes + lane],
    )
    example = Example((data.ravel(),), (np.broadcast_to(2 * data[0, 0], shape).ravel(),), 1e-4)
    return Probe(module, example, 2 * data.size * steps)


def dot_probe(cpu: Cpu, dot: Dot) -> Probe:
    """Return a probe that repeats one register tile of a micro-kernel, on ones."""
    assert dot.emit
    lanes, steps, jobs = cpu.lanes, 10_000, 16 * cpu.threads
    rows, vectors = (6, 4) if cpu.registers > 16 else (5, 2)
    data, size = np.ones(1024 * dot.terms, dot.weights).view("int32"), rows * vectors * lanes
    code = LoopWriter([Operand(data.size, "int32"), Operand(jobs * size, dot.sums)])
    source, result = code.buffers
    with code.jobs("job", jobs, parallel=True) as job:
        sums = code.allocate("sums", (size,), dot.sums)
        with code.register_tile({"vector": rows * vectors, "lane": lanes}) as (vector, lane):
            code.assign(sums, [vector * lanes + lane], 0)
        with code.loop("step", steps) as step:
            for place in range(rows * vectors):
                at, word = tirx.Ramp(place * lanes, 1, lanes), source[step % 64 * rows + place // vectors]
                weights = tirx.reinterpret(f"int8x{WORD * lanes}", source[tirx.Ramp(place % vectors * lanes, 1, lanes)])
                data_words = tirx.Broadcast(word, lanes)
                code.assign(
                    sums,
                    [at],
                    (dot.emit_pair or dot.emit)(sums[at], data_words, weights if dot.emit_pair else [weights]),
                )
        with code.loop("each", size) as at:
            code.assign(result, [job * size + at], sums[at])
    example = Example((data,), (np.full(jobs * size, dot.terms * steps, dot.sums),), 0)
    function = code.function().with_attr(STORES_BFLOAT16, 1) if dot.weights == BFLOAT16 else code.function()
    return Probe(tvm.IRModule({"main": function}), example, 2 * dot.terms * jobs * size * steps)


def memory_probe(cpu: Cpu, size: int, is_one_stream: bool, row: int = 1) -> Probe:
    """Return a probe that sums `size` bytes, which each thread reads as one stream or as eight.

    With `row`, it walks down the columns of a matrix whose rows have that many vectors. It reads a small size often.
    """
    data, streams = np.broadcast_to(np.float32(1), size // 4), 8  # only the device's copy takes memory
    shape, steps = (cpu.threads, streams, cpu.lanes), data.size // (cpu.threads * streams * cpu.lanes)
    apart, stride, passes = *((1, streams) if is_one_stream else (steps, 1)), max(PROBE_BYTES // size, 1)

    def term(source: Any, thread: Any, vector: Any, lane: Any, step: Any) -> Any:
        at = (vector * apart + step % (steps // row) * stride) * row + step // (steps // row) % row
        return source[(thread * streams * steps + at) * cpu.lanes + lane]

    example = Example((data,), (np.full(shape, passes * steps, "float32").ravel(),), 1e-4)
    return Probe(_sums_in_registers(data.size, shape, passes * steps, term), example, passes * data.nbytes)


def _sums_in_registers(size: int, shape: tuple[int, int, int], steps: int, *formulas: Any) -> tvm.IRModule:
    """Return a kernel that reduces its input in registers. `formulas` are `Stages.reduce`'s, with the input first."""
    stages = Stages([Operand(size, "float32"), Operand(int(np.prod(shape)), "float32")])
    (source, result), axes = stages.buffers, dict(zip(("thread", "vector", "lane"), shape, strict=True))
    bound: list[Any] = [functools.partial(each, source) for each in formulas]
    sums = stages.reduce("sums", axes, {"step": steps}, *bound)

    def store(thread: Any, vector: Any, lane: Any) -> Any:
        return tirx.BufferStore(result, sums[thread, vector, lane], [(thread * shape[1] + vector) * shape[2] + lane])

    stages.store("result", axes, store)
    sch = tvm.s_tir.Schedule(stages.function())
    thread, *tile = sch.get_loops(sch.get_sblock("result"))
    as_register_tile(sch, tile)
    *tile, step = compute_locally(sch, "sums", thread, 3)
    sch.reorder(step, *tile)
    as_register_tile(sch, tile)
    sch.parallel(thread)
    sch.decompose_reduction(sch.get_sblock("sums"), step)
    return sch.mod
