"""The worker's side of timing kernels: operands, the reference, the check and the clock."""

import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm

from workbench.common.errors import CheckError
from workbench.common.precisions import BFLOAT16
from workbench.compiler.graph.nodes import BYTES
from workbench.compiler.ir import nodes_of
from workbench.compiler.spaces.workload import Workload
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.device import Device, OwnCpu
from workbench.lab.devices.device_worker import DeviceService
from workbench.lab.timing.clock import Runner, Timed, in_turns, median_ms
from workbench.runtime.arrays import ALIGNMENT, aligned_bytes
from workbench.runtime.checking import Arrays, check, require_informative
from workbench.runtime.targets import parse_target

# A candidate that is CUT_SHORT_RATIO times as slow as the best is dropped. One within CAREFUL_RATIO is timed longer.
CUT_SHORT_RATIO, CAREFUL_RATIO = 1.5, 1.1
QUICK_SECONDS, CAREFUL_SECONDS = 0.015, 0.06
MAX_ROUNDED_SHARE = 0.002  # of a quantised output's values
MAX_ROUNDS = 200  # in a race of fast kernels
MAX_RING_BYTES = 128 * 1024 * 1024
GUARD = np.full(64 * 1024, 0xA5, np.uint8)  # a kernel that writes past its output spoils this, and not the heap
# NaN in every float type, so that a stray read spoils the result. A copy of it past an output differs from GUARD.
INPUT_GUARD = np.resize(np.array([0xF5, 0xFF], np.uint8), GUARD.size)


def junk(buffer: Any) -> np.ndarray:
    """Return what an output holds before the kernel runs, so that an unwritten element fails the check."""
    dtype = np.dtype(str(buffer.dtype))
    return np.full([int(size) for size in buffer.shape], np.nan if "float" in dtype.name else 77).astype(dtype)


def _comparable(tensor: Any) -> np.ndarray:
    """Return a tensor's values. numpy does not take bfloat16 for a float, so that is widened."""
    array = tensor.numpy()
    return array.astype("float32") if array.dtype.name == BFLOAT16 else array


def operands(
    function: tvm.tirx.PrimFunc, quantised_weights: Mapping[int, np.ndarray] | None = None
) -> tuple[list[np.ndarray], list[int]]:
    """Return random inputs and junk-filled outputs, the same in every worker, and the positions of the outputs."""
    random, written = np.random.default_rng(0), {each.buffer for each in nodes_of(tvm.tirx.BufferStore, function.body)}
    arrays = []
    for number, buffer in enumerate(function.params):
        shape, dtype = tuple(int(size) for size in buffer.shape), np.dtype(str(buffer.dtype))
        if buffer in written:
            arrays.append(junk(buffer))
        elif quantised_weights and number in quantised_weights:
            arrays.append(np.ascontiguousarray(quantised_weights[number]).reshape(shape))
        elif quantised_weights is not None and dtype.name in (*BYTES, "int16"):  # the last holds widened bytes
            values = random.integers(0, 256, shape, "uint8")
            arrays.append(values.view("uint8" if dtype.kind == "u" else "int8").astype(dtype))
        elif "float" in dtype.name:  # small, so that a clipped activation does not hide the sums
            arrays.append(np.asarray(0.1 * random.standard_normal(shape, "float32"), dtype))
        else:  # valid as an index or a mask
            arrays.append(np.asarray(random.integers(0, 2, shape), dtype))
    return arrays, [number for number, buffer in enumerate(function.params) if buffer in written]


class Operands:
    """A function's tensors on a device. The outputs have guards around them, as do the inputs with `guard_inputs`."""

    def __init__(
        self, device: Device, buffers: Sequence[Any], arrays: Arrays, outputs: Sequence[int], guard_inputs: bool
    ) -> None:
        self._junk = {number: arrays[number] for number in outputs}
        self._held = {n: array for n, array in enumerate(arrays) if guard_inputs and n not in outputs}
        self._names, self._guards, self.tensors = [each.name for each in buffers], {}, []
        for number, (array, buffer) in enumerate(zip(arrays, buffers, strict=True)):
            if number in outputs or guard_inputs:
                guard = GUARD if number in outputs else INPUT_GUARD
                tensor, self._guards[number] = device.guarded_tensor(array, buffer.scope(), guard)
            else:
                tensor = device.tensor(array, buffer.scope())
            self.tensors.append(tensor)

    def set_inputs(self, arrays: Arrays) -> None:
        for number, array in enumerate(arrays):
            self.tensors[number].copyfrom(array)
            if number in self._held:
                self._held[number] = array

    def outputs_of(self, call: Timed) -> tuple[list[np.ndarray], float]:
        """Fill the outputs with junk and call the kernel once. Return its outputs and its time."""
        for number, array in self._junk.items():
            self.tensors[number].copyfrom(array)
        milliseconds = call()
        for number, is_whole in self._guards.items():
            if not is_whole():
                raise CheckError(f"wrong output: the kernel wrote outside {self._names[number]}")
        for number, array in self._held.items():
            if self.tensors[number].numpy().tobytes() != array.tobytes():
                raise CheckError(f"wrong output: the kernel wrote into its input {self._names[number]}")
        return [_comparable(self.tensors[number]) for number in self._junk], milliseconds


def open_function(
    module: tvm.IRModule, target: str, pipeline: str, inputs: Arrays, device: Device, guard_inputs: bool = False
) -> Runner:
    """Build a function and load it with these inputs. Its times cover only the kernel, without copies."""
    loaded, buffers = device.load(device.build(module, parse_target(target), pipeline)), list(module["main"].params)
    arrays = [*inputs, *map(junk, buffers[len(inputs) :])]
    operands = Operands(device, buffers, arrays, range(len(inputs), len(buffers)), guard_inputs)
    call = device.timed(loaded, "main", itertools.repeat(operands.tensors))

    def run(*arrays: np.ndarray) -> Arrays:
        operands.set_inputs(arrays)
        return tuple(operands.outputs_of(call)[0])

    return Runner(run, lambda _: call)


def _within_a_step(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return `expected` if only a few quantised values differ from it, each by one. Otherwise return `found`."""
    if expected.dtype.name not in BYTES:
        return found
    apart = np.abs(found.astype("int16") - expected)
    return expected if apart.max() <= 1 and apart.mean() < MAX_ROUNDED_SHARE else found


class KernelRunner(DeviceService):
    """Holds one workload's operands on a device, and builds, checks and times candidates on them."""

    def __init__(self) -> None:
        self._candidates: list[Timed] = []  # for `race`

    def reference(self, workload: Workload) -> list[np.ndarray]:
        """Return the expected outputs: the example's, or those of the unscheduled kernel built by stock TVM."""
        if workload.example:
            expected = list(workload.example.expected)
        else:
            arrays, outputs = operands(workload.module["main"], workload.quantised_weights)
            tensors = [tvm.runtime.tensor(array) for array in arrays]
            tvm.tirx.build(workload.module, resolve_target())["main"](*tensors)
            expected = [_comparable(tensors[number]) for number in outputs]
        require_informative(expected)
        return expected

    def load(self, workload: Workload, expected: list[np.ndarray], tolerance: float) -> None:
        self._workload, self._expected, self._tolerance = workload, expected, tolerance
        buffers = list(workload.module["main"].params)
        if example := workload.example:
            outputs, self._tolerance = list(range(len(example.inputs), len(buffers))), example.tolerance
            self._arrays = [*example.inputs, *(junk(buffers[number]) for number in outputs)]
        else:
            self._arrays, outputs = operands(workload.module["main"], workload.quantised_weights)
        self._operands = Operands(self.device, buffers, self._arrays, outputs, guard_inputs=example is not None)
        self._ring = itertools.cycle(self._argument_ring())  # shared, so that no call finds its weights cached
        self._baseline: Timed | None = None
        if workload.baseline is not None:
            self.build(workload.baseline)
            self._baseline = self._checked()[0]

    def build(self, module: tvm.IRModule, upload: bool = True) -> None:
        self._built = self.device.build(module, parse_target(self._workload.target), self._workload.pipeline)
        if upload:
            self.upload()

    def upload(self) -> None:
        self._kernel = self.device.load(self._built)

    def baseline_ms(self) -> float:
        return median_ms(self._baseline, 3, 5 * CAREFUL_SECONDS) if self._baseline else 0.0

    def measure(self, best_ms: float | None, baseline_ms: float) -> tuple[float, float, str]:
        """Check and time the uploaded kernel. Return its latency, the seconds spent timing it, and a comment."""
        call, latency, _ = self._checked()
        started, best_ms = time.perf_counter(), best_ms or np.inf

        def timed(seconds: float, calls: int) -> float:
            if not self._baseline:
                return median_ms(call, calls, seconds)
            ours, theirs = np.array(in_turns([call, self._baseline], calls, seconds))
            return float(np.median(ours / theirs)) * baseline_ms

        # The first call is cold, so one that looks too slow gets a second unless it is slow by any measure.
        if latency > 10 * best_ms + 5 or (latency := timed(0, 1)) > CUT_SHORT_RATIO * best_ms + 0.2:
            return latency, time.perf_counter() - started, "cut short"
        if (latency := timed(QUICK_SECONDS, 3)) < CAREFUL_RATIO * best_ms:
            latency = timed(CAREFUL_SECONDS, 5)
        return latency, time.perf_counter() - started, ""

    def enter(self, module: tvm.IRModule) -> float:
        """Build and check a candidate for `race`, on the operands now loaded, and return its error."""
        self.build(module)
        call, _, error = self._checked()
        self._candidates.append(call)
        return error

    def race(self, rounds: int, seconds: float) -> list[list[float]]:
        return in_turns(self._candidates, rounds, seconds, MAX_ROUNDS)

    def _checked(self) -> tuple[Timed, float, float]:
        """Check the uploaded kernel. Return its timer, the time of its first call, and its error."""
        call = self.device.timed(self._kernel, "main", self._ring)
        outputs, first_ms = self._operands.outputs_of(call)
        if not self._workload.example:  # TVM's own maths may round a quantised value the other way
            outputs = list(map(_within_a_step, outputs, self._expected))
        return call, first_ms, check(outputs, self._expected, self._tolerance)

    def _argument_ring(self) -> Sequence[Sequence[Any]]:
        """Return argument lists with separate copies of the weights, which calls then find as cold as in the model."""
        numbers = self._workload.weight_operands
        sizes = [-(-self._arrays[number].nbytes // ALIGNMENT) * ALIGNMENT for number in numbers]
        copies = min(self._workload.model_weight_bytes, MAX_RING_BYTES) // max(sum(sizes), 1)
        if not numbers or copies < 2 or not isinstance(self.device, OwnCpu):
            return [self._operands.tensors]
        ring, memory, start = [], aligned_bytes(min(copies, 2000) * sum(sizes)), 0
        while start < memory.size:
            ring.append(list(self._operands.tensors))
            for number, size in zip(numbers, sizes, strict=True):
                array = self._arrays[number]
                copy = np.frombuffer(memory, array.dtype, array.size, start).reshape(array.shape)
                copy[...] = array
                ring[-1][number], start = tvm.runtime.from_dlpack(copy), start + size
        return ring
