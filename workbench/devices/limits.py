"""Measures the machine's two ceilings: fused multiply-adds and memory bandwidth."""

import contextlib
import functools
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm

from workbench.checking import check
from workbench.compiler.program import aligned_bytes, use_threads
from workbench.devices.clock import time_calls
from workbench.devices.worker import Worker
from workbench.schedules import lowering
from workbench.schedules.blocks import Operand, Stages
from workbench.schedules.kernel import as_register_tile, compute_locally
from workbench.targets import Cpu

STREAM_BYTES = 512 * 1024 * 1024


@dataclass(frozen=True)
class Limits:
    peak_gflops: float
    bandwidth_gb_s: float


def measure_limits(target: tvm.target.Target) -> Limits:
    with contextlib.closing(Worker(_Probe, str(target), threads=Cpu.of(target).threads)) as worker:
        return Limits(*(worker.call(method, timeout=120) for method in ("peak", "bandwidth")))


class _Probe:
    """A ceiling is the best that was seen, so both take their fastest call."""

    def __init__(self, target: str) -> None:
        self._target = tvm.target.Target(json.loads(target))
        self._cpu = Cpu.of(self._target)
        use_threads(self._cpu.threads)

    def peak(self) -> float:
        cpu, steps = self._cpu, 10_000
        shape = (16 * cpu.threads, cpu.registers * 3 // 4, cpu.lanes)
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
        expected = np.broadcast_to(2 * data[0, 0], shape)
        return 2 * data.size * steps / self._fastest_ms(stages, sums, data, expected, seconds=1.5) / 1e6

    def bandwidth(self) -> float:
        cpu, streams = self._cpu, 8
        data = aligned_bytes(STREAM_BYTES).view("float32")
        data[:] = 1
        shape, steps = (cpu.threads, streams, cpu.lanes), data.size // (cpu.threads * streams * cpu.lanes)
        stages = Stages([Operand(data.size, "float32"), Operand(int(np.prod(shape)), "float32")])
        source = stages.buffers[0]
        sums = stages.reduce(
            "sums",
            dict(zip(("thread", "vector", "lane"), shape, strict=True)),
            {"step": steps},
            lambda thread, vector, lane, step: source[((thread * streams + vector) * steps + step) * cpu.lanes + lane],
        )
        return data.nbytes / self._fastest_ms(stages, sums, data, np.full(shape, steps), seconds=0.3) / 1e6

    def _fastest_ms(self, stages: Stages, sums: Any, data: np.ndarray, expected: np.ndarray, seconds: float) -> float:
        _, vectors, lanes = expected.shape

        def store(thread: Any, vector: Any, lane: Any) -> Any:
            return tvm.tirx.BufferStore(
                stages.buffers[1], sums[thread, vector, lane], [(thread * vectors + vector) * lanes + lane]
            )

        stages.store("result", dict(zip(("thread", "vector", "lane"), expected.shape, strict=True)), store)
        sch = tvm.s_tir.Schedule(stages.function())
        thread, *tile = sch.get_loops(sch.get_sblock("result"))
        as_register_tile(sch, tile)
        *tile, step = compute_locally(sch, "sums", thread, 3)
        sch.reorder(step, *tile)
        as_register_tile(sch, tile)
        sch.parallel(thread)
        sch.decompose_reduction(sch.get_sblock("sums"), step)
        output = tvm.runtime.tensor(np.full(expected.size, np.nan, "float32"))
        source = tvm.runtime.from_dlpack(data) if data.nbytes >= STREAM_BYTES else tvm.runtime.tensor(data.reshape(-1))
        call = functools.partial(lowering.build(sch.mod, self._target)["main"], source, output)
        call()
        check([output.numpy().reshape(expected.shape)], [expected], 1e-4)
        return min(time_calls(call, seconds, least=3))
