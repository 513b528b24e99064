"""The worker's side of timing kernels: operands, the reference, the check and the clock."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from workbench.checking import Example, check, require_informative
from workbench.compiler.program import ALIGNMENT, aligned_bytes
from workbench.devices.clock import Timed, time_calls, time_in_turns
from workbench.devices.device import OwnCpu
from workbench.devices.places import Served
from workbench.targets import parse_target, resolve_target

# A first call this many times slower than the best ends the trial, and one this close earns a longer look.
HOPELESS, PROMISING = 1.5, 1.1
QUICK_SECONDS, CAREFUL_SECONDS = 0.015, 0.06
MOST_RING_BYTES = 128 * 1024 * 1024


@dataclass(frozen=True)
class Workload:
    identity: int
    module: tvm.IRModule  # unscheduled. Built by stock TVM for this machine, it is the reference
    target: str
    pipeline: str
    weight_operands: tuple[int, ...] = ()
    model_weight_bytes: int = 0
    # A good schedule that is timed in turns with every candidate. A shared machine's speed drifts by more than
    # candidates differ, so a latency is the ratio to this one, times its latency when the search began.
    yardstick: tvm.IRModule | None = None
    example: Example | None = None  # in place of random inputs and that reference

    @property
    def operand_bytes(self) -> int:
        buffers = self.module["main"].params
        return sum(int(np.prod([int(size) for size in each.shape])) * each.dtype.itemsize for each in buffers)


def operands(function: tvm.tirx.PrimFunc) -> tuple[list[np.ndarray], list[int]]:
    """Random inputs and junk-filled outputs, the same in every worker, and which of them are the outputs."""
    random, written = np.random.default_rng(0), set[Any]()
    tvm_ffi.structural_walk(function.body, (tvm.tirx.BufferStore, lambda store: written.add(store.buffer)))
    arrays = []
    for buffer in function.params:
        shape, dtype = tuple(int(size) for size in buffer.shape), np.dtype(str(buffer.dtype))
        if buffer in written:
            arrays.append(np.full(shape, np.nan if dtype.kind == "f" else 77).astype(dtype))
        elif dtype.kind == "f":  # small, so that a clipped activation does not hide the sums
            arrays.append(np.asarray(0.1 * random.standard_normal(shape, "float32"), dtype))
        else:  # valid as an index or a mask
            arrays.append(np.asarray(random.integers(0, 2, shape), dtype))
    return arrays, [number for number, buffer in enumerate(function.params) if buffer in written]


class Bench(Served):
    def reference(self, workload: Workload) -> list[np.ndarray]:
        if workload.example:
            expected = list(workload.example.expected)
        else:
            arrays, outputs = operands(workload.module["main"])
            tensors = [tvm.runtime.tensor(array) for array in arrays]
            tvm.tirx.build(workload.module, resolve_target())["main"](*tensors)
            expected = [tensors[number].numpy() for number in outputs]
        require_informative(expected)
        return expected

    def load(self, workload: Workload, expected: list[np.ndarray], tolerance: float) -> None:
        self._workload, self._expected, self._tolerance = workload, expected, tolerance
        self._arrays, self._outputs = operands(function := workload.module["main"])
        if workload.example:
            self._arrays[: len(workload.example.inputs)] = workload.example.inputs
            self._tolerance = workload.example.tolerance
        pairs = zip(self._arrays, function.params, strict=True)
        self._tensors = [self.device.tensor(array, buffer.scope()) for array, buffer in pairs]
        self._ring = itertools.cycle(self._argument_ring())  # shared, so no kernel meets weights just used
        self._yardstick: Timed | None = None
        if workload.yardstick is not None:
            self.build(workload.yardstick)
            self.upload()
            self._yardstick = self._checked()[0]

    def build(self, module: tvm.IRModule) -> None:
        self._built = self.device.build(module, parse_target(self._workload.target), self._workload.pipeline)

    def upload(self) -> None:
        self._kernel = self.device.load(self._built)

    def yardstick_ms(self) -> float:
        return float(np.median(time_calls(self._yardstick, 5 * CAREFUL_SECONDS, 3))) if self._yardstick else 0.0

    def measure(self, best_ms: float | None, yardstick_ms: float) -> tuple[float, float, str]:
        call, latency, _ = self._checked()
        started, best_ms = time.perf_counter(), best_ms or np.inf

        def timed(seconds: float, least: int) -> float:
            if not self._yardstick:
                return float(np.median(time_calls(call, seconds, least)))
            ours, theirs = time_in_turns([call, self._yardstick], seconds, least)
            return float(np.median(ours / theirs)) * yardstick_ms

        # The first call is cold, so one that looks hopeless gets a second unless it is slow by any measure.
        if latency > 10 * best_ms + 5 or (latency := timed(0, 1)) > HOPELESS * best_ms + 0.2:
            return latency, time.perf_counter() - started, "cut short"
        if (latency := timed(QUICK_SECONDS, 3)) < PROMISING * best_ms:
            latency = timed(CAREFUL_SECONDS, 5)
        return latency, time.perf_counter() - started, ""

    def enter(self, module: tvm.IRModule) -> float:
        """Build and check a candidate for `race`, on the operands now loaded. Returns its error."""
        self.build(module)
        self.upload()
        call, _, error = self._checked()
        self._entrants = [*getattr(self, "_entrants", []), call]
        return error

    def race(self, rounds: int) -> np.ndarray:
        entrants, self._entrants = self._entrants, []
        return time_in_turns(entrants, 0, rounds)

    def _checked(self) -> tuple[Timed, float, float]:
        """The kernel's timer, its first time and its error."""
        for number in self._outputs:
            self._tensors[number].copyfrom(self._arrays[number])
        call = self.device.timed(self._kernel, "main", self._ring)
        first_ms = call()
        outputs = [self._tensors[number].numpy() for number in self._outputs]
        return call, first_ms, check(outputs, self._expected, self._tolerance)

    def _argument_ring(self) -> Sequence[Sequence[Any]]:
        """Copies of the weights, used in turn, so that they are as far from the cache as they are in the model."""
        numbers = self._workload.weight_operands
        sizes = [-(-self._arrays[number].nbytes // ALIGNMENT) * ALIGNMENT for number in numbers]
        copies = min(self._workload.model_weight_bytes, MOST_RING_BYTES) // max(sum(sizes), 1)
        if not numbers or copies < 2 or not isinstance(self.device, OwnCpu):
            return [self._tensors]
        ring, memory, start = [], aligned_bytes(min(copies, 2000) * sum(sizes)), 0
        while start < memory.size:
            ring.append(list(self._tensors))
            for number, size in zip(numbers, sizes, strict=True):
                array = self._arrays[number]
                copy = np.frombuffer(memory, array.dtype, array.size, start).reshape(array.shape)
                copy[...] = array
                ring[-1][number], start = tvm.runtime.from_dlpack(copy), start + size
        return ring
