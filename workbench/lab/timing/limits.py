"""Measures the machine's ceilings: fused multiply-adds, 8-bit products and memory bandwidth."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from workbench.compiler.kernels.blocks import Operand, Stages
from workbench.compiler.kernels.cpu.dots import EMITTERS, WORD, dot_for
from workbench.compiler.kernels.cpu.integer_gemm import INTEGER
from workbench.compiler.kernels.cpu.kernel import PIPELINE, as_register_tile, compute_locally
from workbench.compiler.kernels.nests import loop, register_tile
from workbench.compiler.targets.cpu import Cpu
from workbench.lab.devices.device_worker import DeviceService, on_device
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.timing.turns import in_turns
from workbench.lab.trials.calling import open_function
from workbench.runtime.example import Example
from workbench.runtime.targets import is_gpu, parse_target

STREAM_BYTES = 512 * 1024 * 1024
REMOTE_STREAM_BYTES = 64 * 1024 * 1024  # it has to be sent, and boards have small caches


@dataclass(frozen=True)
class Limits:
    peak_gflops: float
    bandwidth_gb_s: float
    integer_gops: float = np.nan  # of 8-bit products, where the program has some and the CPU an instruction for them

    @classmethod
    def unknown(cls) -> "Limits":
        return cls(np.nan, np.nan)

    def peak_of(self, family: str) -> float:
        return self.highest if family.startswith(INTEGER) else self.peak_gflops

    @property
    def highest(self) -> float:
        return float(np.fmax(self.peak_gflops, self.integer_gops))


@dataclass(frozen=True)
class Probe:
    """A kernel that does nothing but press against one ceiling."""

    module: tvm.IRModule
    example: Example
    work: int  # FLOPs or bytes


def measure_limits(spec: DeviceSpec, integers: bool = False) -> Limits:
    """Return a CPU's limits, with its 8-bit peak if `integers`. Each is measured once in a process for each device."""
    if is_gpu(target := parse_target(spec.target)):
        return Limits.unknown()
    integer_peak = _measure_peak(spec, integer_probe) if integers and Cpu.of(target).integer_products else np.nan
    return Limits(_measure_peak(spec, arithmetic_probe), measure_bandwidth(spec), integer_peak)


@functools.cache
def _measure_peak(spec: DeviceSpec, probe: Callable[[Cpu], Probe]) -> float:
    timeout = spec.timeout_for()
    return on_device(spec, _Prober, lambda worker: worker.call(_Prober.peak, probe, spec.target, timeout=timeout))


@functools.cache
def measure_bandwidth(spec: DeviceSpec) -> float:
    """Return the fastest rate at which the CPU reads memory, in GB/s."""
    size = REMOTE_STREAM_BYTES if spec.tracker else STREAM_BYTES
    timeout = spec.timeout_for(2 * size)
    return on_device(spec, _Prober, lambda worker: worker.call(_Prober.bandwidth, spec.target, size, timeout=timeout))


def arithmetic_probe(cpu: Cpu) -> Probe:
    steps, shape = 10_000, (16 * cpu.threads, cpu.registers * 3 // 4, cpu.lanes)
    data = np.random.default_rng(0).uniform(1, 2, shape).astype("float32")
    stages = Stages([Operand(data.size, "float32")] * 2)
    source = stages.buffers[0]
    # x -> x * 0.5 + c settles at 2c. Each sum starts from its own value, or LLVM would merge them.
    sums = stages.reduce(
        "sums",
        dict(zip(("thread", "vector", "lane"), shape, strict=True)),
        {"step": steps},
        lambda thread, vector, lane, step: source[lane],
        lambda total, term: total * 0.5 + term,
        lambda thread, vector, lane: source[(thread * shape[1] + vector) * cpu.lanes + lane],
    )
    return _probe(stages, sums, data, np.broadcast_to(2 * data[0, 0], shape), 2 * data.size * steps)


def integer_probe(cpu: Cpu) -> Probe:
    """A register tile of the quickest micro-kernel, on weights that stay in registers."""
    dot, lanes, steps, jobs = dot_for(cpu, np.ones((2, 1), "int8"), cpu.lanes), cpu.lanes, 10_000, 16 * cpu.threads
    rows, vectors = (6, 4) if cpu.registers > 16 else (5, 2)
    data, size = np.full(1024, 0x01010101, "int32"), rows * vectors * lanes
    stages = Stages([Operand(data.size, "int32"), Operand(jobs * size, "int32")])
    source, result = stages.buffers

    def job(number: Any) -> list[Any]:
        sums, tile = (
            tirx.decl_buffer((size,), "int32", "sums", scope="local"),
            {"vector": rows * vectors, "lane": lanes},
        )

        def update(step: Any, place: int) -> Any:
            at, word = tirx.Ramp(place * lanes, 1, lanes), source[step % 64 * rows + place // vectors]
            weights = tirx.reinterpret(f"int8x{WORD * lanes}", source[tirx.Ramp(place % vectors * lanes, 1, lanes)])
            return tirx.BufferStore(sums, EMITTERS[dot.name](sums[at], tirx.Broadcast(word, lanes), [weights]), [at])

        return [
            tirx.AllocBuffer(sums),
            register_tile(tile, lambda vector, lane: tirx.BufferStore(sums, tirx.const(0), [vector * lanes + lane])),
            loop("step", steps, lambda step: [update(step, place) for place in range(rows * vectors)]),
            loop("each", size, lambda at: tirx.BufferStore(result, sums[at], [number * size + at])),
        ]

    stages.add(loop("job", jobs, job, tirx.ForKind.PARALLEL))
    example = Example((data,), (np.full(jobs * size, WORD * steps, "int32"),), 0)
    return Probe(tvm.IRModule({"main": stages.function()}), example, 2 * WORD * jobs * size * steps)


def _memory_probe(cpu: Cpu, size: int, is_one_stream: bool) -> Probe:
    """Some cores read one stream fastest, and others several."""
    data, streams = np.broadcast_to(np.float32(1), size // 4), 8  # only the device's copy takes memory
    shape, steps = (cpu.threads, streams, cpu.lanes), data.size // (cpu.threads * streams * cpu.lanes)
    apart, stride = (1, streams) if is_one_stream else (steps, 1)
    stages = Stages([Operand(data.size, "float32"), Operand(int(np.prod(shape)), "float32")])
    source = stages.buffers[0]
    sums = stages.reduce(
        "sums",
        dict(zip(("thread", "vector", "lane"), shape, strict=True)),
        {"step": steps},
        lambda thread, vector, lane, step: source[
            (thread * streams * steps + vector * apart + step * stride) * cpu.lanes + lane
        ],
    )
    return _probe(stages, sums, data, np.full(shape, steps, "float32"), data.nbytes)


def _probe(stages: Stages, sums: Any, data: np.ndarray, expected: np.ndarray, work: int) -> Probe:
    _, vectors, lanes = expected.shape

    def store(thread: Any, vector: Any, lane: Any) -> Any:
        at = (thread * vectors + vector) * lanes + lane
        return tvm.tirx.BufferStore(stages.buffers[1], sums[thread, vector, lane], [at])

    stages.store("result", dict(zip(("thread", "vector", "lane"), expected.shape, strict=True)), store)
    sch = tvm.s_tir.Schedule(stages.function())
    thread, *tile = sch.get_loops(sch.get_sblock("result"))
    as_register_tile(sch, tile)
    *tile, step = compute_locally(sch, "sums", thread, 3)
    sch.reorder(step, *tile)
    as_register_tile(sch, tile)
    sch.parallel(thread)
    sch.decompose_reduction(sch.get_sblock("sums"), step)
    return Probe(sch.mod, Example((data.reshape(-1),), (expected.reshape(-1),), 1e-4), work)


class _Prober(DeviceService):
    """A ceiling is the best that was seen, so both take their fastest call."""

    def peak(self, probe: Callable[[Cpu], Probe], target: str) -> float:
        return self._rate(probe(Cpu.of(parse_target(target))), target, seconds=1.5)

    def bandwidth(self, target: str, size: int) -> float:
        probes = (_memory_probe(Cpu.of(parse_target(target)), size, each) for each in (False, True))
        return max(self._rate(probe, target, seconds=0.2) for probe in probes)

    def _rate(self, probe: Probe, target: str, seconds: float) -> float:
        runner = open_function(probe.module, target, PIPELINE, probe.example.inputs, self.device)
        probe.example.check(runner.run())
        assert runner.timed
        return probe.work / min(in_turns([runner.timed(())], 3, seconds)[0]) / 1e6
