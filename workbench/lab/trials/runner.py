"""The worker's side of timing kernels: operands, the reference, the check and the clock."""

import functools
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm

from workbench.common.errors import CheckError
from workbench.common.precisions import BFLOAT16
from workbench.compiler.graph.nodes import BYTES
from workbench.compiler.ir import nodes_of, parameters_at
from workbench.compiler.spaces.workload import Workload
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.device import Device, OwnCpu
from workbench.lab.devices.device_worker import DeviceService
from workbench.lab.timing.clock import Runner, Timed, in_turns, median_ms
from workbench.runtime.arrays import ALIGNMENT, aligned_bytes
from workbench.runtime.checking import Arrays, check, require_informative, safe_margins
from workbench.runtime.targets import parse_target

# A candidate that is CUT_SHORT_RATIO times as slow as the best is dropped. One within CAREFUL_RATIO is timed longer.
CUT_SHORT_RATIO, CAREFUL_RATIO = 1.5, 1.1
QUICK_SECONDS, CAREFUL_SECONDS = 0.008, 0.03
SLOW_MS = 100  # a call this long evens out its own noise
MAX_ROUNDED_SHARE = 0.002  # of a quantised output's values
MAX_ROUNDS = 200  # in a race of fast kernels
MAX_RING_BYTES, MAX_RING_LENGTH = 128 * 1024 * 1024, 500
MAX_HELD_BYTES = 1024 * 1024 * 1024  # of the workloads that a worker keeps, since a search goes back and forth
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
    function: tvm.tirx.PrimFunc,
    quantised_weights: Mapping[int, np.ndarray] | None = None,
    numbers: Mapping[str, int] = {},
) -> tuple[list[Any], list[int]]:
    """Return random inputs and junk-filled outputs, the same in every worker, and the positions of the outputs.

    A kernel whose sizes vary gets those of the call with these `numbers`, as ints among the arrays.
    """
    random, written = np.random.default_rng(0), {each.buffer for each in nodes_of(tvm.tirx.BufferStore, function.body)}
    arrays, outputs = list[Any](), [number for number, buffer in enumerate(function.params) if buffer in written]
    for number, buffer in enumerate(parameters_at(function, numbers)):
        if isinstance(buffer, int):
            arrays.append(buffer)
            continue
        shape, dtype = tuple(int(size) for size in buffer.shape), np.dtype(str(buffer.dtype))
        if number in outputs:
            arrays.append(junk(buffer))
        elif quantised_weights and number in quantised_weights:
            arrays.append(np.ascontiguousarray(quantised_weights[number]).reshape(shape))
        elif quantised_weights is not None and dtype.name in (*BYTES, "int16"):  # the last holds widened bytes
            values = random.integers(0, 256, shape, "uint8")
            arrays.append(values.view("uint8" if dtype.kind == "u" else "int8").astype(dtype))
        elif "float" in dtype.name:
            # Small, so that a clipped activation does not hide the sums. A divisor near zero would magnify rounding.
            values = 0.1 * random.standard_normal(shape, "float32")
            arrays.append(np.asarray(values + np.copysign(np.float32(0.02), values), dtype))
        else:  # valid as an index or a mask
            arrays.append(np.asarray(random.integers(0, 2, shape), dtype))
    return arrays, outputs


class Operands:
    """A function's tensors on a device. The outputs have guards around them, as do the inputs with `guard_inputs`."""

    def __init__(
        self, device: Device, buffers: Sequence[Any], arrays: Arrays, outputs: Sequence[int], guard_inputs: bool
    ) -> None:
        self._junk = {number: arrays[number] for number in outputs}
        self._held = {
            n: array
            for n, array in enumerate(arrays)
            if guard_inputs and n not in outputs and not isinstance(array, int)
        }
        self._names, self._guards, self.tensors = [each.name for each in buffers], {}, []
        for number, (array, buffer) in enumerate(zip(arrays, buffers, strict=True)):
            if isinstance(array, int):
                tensor = array
            elif number in outputs or guard_inputs:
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


class _Loaded:
    """One workload's operands on a device, its expected outputs, and the kernel that candidates are timed beside."""

    def __init__(self, device: Device, workload: Workload, expected: list[np.ndarray], tolerance: float) -> None:
        self.workload, self._device, self._expected, self._tolerance = workload, device, expected, tolerance
        function, self._operands, rings = workload.module["main"], list[Operands](), []
        self.bytes = 2 * workload.operand_bytes
        for numbers in workload.calls:
            buffers = list(function.params)
            if example := workload.example:
                outputs, self._tolerance = list(range(len(example.inputs), len(buffers))), example.tolerance
                arrays = [*example.inputs, *(junk(buffers[number]) for number in outputs)]
            else:
                arrays, outputs = operands(function, workload.quantised_weights, numbers)
            self._operands.append(Operands(device, buffers, arrays, outputs, guard_inputs=example is not None))
            rings.append(self._argument_ring(arrays, self._operands[-1].tensors))
        self._rings = list(map(itertools.cycle, rings))  # shared, so that no call finds its weights cached
        self._margins = [safe_margins(each, self._tolerance) for each in expected]
        self.baseline: Timed | None = None

    def timer(self, kernel: Any) -> Timed:
        first, *others = calls = [self._device.timed(kernel, "main", ring) for ring in self._rings]
        return (lambda: sum(call() for call in calls)) if others else first

    def run(self, kernel: Any) -> tuple[list[np.ndarray], float]:
        """Call a kernel once at each size. Return its outputs and its time."""
        outputs, milliseconds = list[np.ndarray](), 0.0
        for each in self._operands:
            found, taken = each.outputs_of(self._device.timed(kernel, "main", itertools.repeat(each.tensors)))
            outputs, milliseconds = outputs + found, milliseconds + taken
        if not self.workload.example:  # TVM's own maths may round a quantised value the other way
            outputs = list(map(_within_a_step, outputs, self._expected))
        return outputs, milliseconds

    def error_of(self, outputs: Arrays) -> float:
        return check(outputs, self._expected, self._tolerance)

    def require_right(self, outputs: Arrays) -> None:
        """As `error_of`, but far faster for outputs that are plainly right."""
        with np.errstate(all="ignore"):
            triples = zip(outputs, self._expected, self._margins, strict=True)
            if not all(most is not None and (np.abs(found - wanted) <= most).all() for found, wanted, most in triples):
                self.error_of(outputs)

    def _argument_ring(self, arrays: Arrays, tensors: list[Any]) -> Sequence[Sequence[Any]]:
        """Return argument lists with separate weights, which calls then find as cold as in the model."""
        numbers, total = self.workload.weight_operands, min(self.workload.model_weight_bytes, MAX_RING_BYTES)
        sizes = [-(-arrays[number].nbytes // ALIGNMENT) * ALIGNMENT for number in numbers]
        copies = min(total // max(sum(sizes), 1), MAX_RING_LENGTH)
        if not numbers or copies < 2 or not isinstance(self._device, OwnCpu):
            return [tensors]
        # The values of floats do not change a kernel's speed, so all workloads can share them.
        is_shared = all(arrays[number].dtype == "float32" for number in numbers)
        memory = _any_floats(total) if is_shared else aligned_bytes(copies * sum(sizes))
        self.bytes += 0 if is_shared else memory.size
        ring, start = [list(tensors) for _ in range(copies)], 0
        for arguments, (number, size) in itertools.product(ring, zip(numbers, sizes, strict=True)):
            array = arrays[number]
            copy = np.frombuffer(memory, array.dtype, array.size, start).reshape(array.shape)
            if not is_shared:
                copy[...] = array
            arguments[number], start = tvm.runtime.from_dlpack(copy), start + size
        return ring


@functools.lru_cache(maxsize=1)
def _any_floats(size: int) -> np.ndarray:
    memory = aligned_bytes(size // 4 * 4)
    memory.view("float32")[:] = 0.1
    return memory


class KernelRunner(DeviceService):
    """Builds, checks and times candidates, on the operands of the workload that was loaded or selected last."""

    def __init__(self) -> None:
        self._held: dict[int, _Loaded] = {}  # the least recently used first
        self._candidates: list[Timed] = []  # for `race`

    def reference(self, workload: Workload) -> list[np.ndarray]:
        """Return the expected outputs: the example's, or those of the unscheduled kernel built by stock TVM."""
        if workload.example:
            expected = list(workload.example.expected)
        else:
            expected, kernel = [], tvm.tirx.build(workload.module, resolve_target())["main"]
            for numbers in workload.calls:
                arrays, outputs = operands(workload.module["main"], workload.quantised_weights, numbers)
                kernel(*(tensors := [each if isinstance(each, int) else tvm.runtime.tensor(each) for each in arrays]))
                expected += [_comparable(tensors[number]) for number in outputs]
        require_informative(expected)
        return expected

    def load(self, workload: Workload, expected: list[np.ndarray], tolerance: float) -> list[int]:
        """Load a workload, and return the identities of those that `select` can now return to."""
        room = MAX_HELD_BYTES if isinstance(self.device, OwnCpu) else 0  # a board or a GPU may have little memory
        while sum(each.bytes for each in self._held.values()) > room:
            del self._held[next(iter(self._held))]
        self._current = _Loaded(self.device, workload, expected, tolerance)
        if workload.baseline is not None:
            self.build(workload.baseline)
            self._current.require_right(self._current.run(self._kernel)[0])
            self.keep_as_baseline()
        self._held[workload.identity] = self._current
        return list(self._held)

    def select(self, identity: int) -> None:
        self._held[identity] = self._current = self._held.pop(identity)

    def build(self, module: tvm.IRModule, upload: bool = True) -> None:
        self._built = self._compiled(module)
        if upload:
            self.upload()

    def build_baseline(self, module: tvm.IRModule) -> None:
        """Replace the kernel that candidates are timed beside."""
        self._current.baseline = self._current.timer(self.device.load(self._compiled(module)))

    def upload(self) -> None:
        self._kernel = self.device.load(self._built)

    def keep_as_baseline(self) -> None:
        self._current.baseline = self._current.timer(self._kernel)

    def baseline_ms(self) -> float:
        return median_ms(self._current.baseline, 3, 5 * CAREFUL_SECONDS) if self._current.baseline else 0.0

    def measure(self, best_ms: float | None, baseline_ms: float) -> tuple[float, float, str]:
        """Check and time the uploaded kernel. Return its latency, the seconds spent timing it, and a comment."""
        outputs, first_ms = self._current.run(self._kernel)
        self._current.require_right(outputs)
        started, best_ms, samples = time.perf_counter(), best_ms or np.inf, list[float]()
        # A far slower baseline would take most of the time, and so large a gain shows without it.
        call, baseline = (
            self._current.timer(self._kernel),
            self._current.baseline if baseline_ms < 3 * first_ms else None,
        )

        def with_more(rounds: int, seconds: float) -> float:
            times = np.array(in_turns([call, baseline] if baseline else [call], rounds, seconds))
            samples.extend(times[0] / times[1] * baseline_ms if baseline else times[0])
            return float(np.median(samples))

        # The first call is cold, so one that looks too slow gets a second unless it is slow by any measure.
        latency = first_ms if first_ms > 2 * CUT_SHORT_RATIO * best_ms + 2 else with_more(1, 0)
        if latency > CUT_SHORT_RATIO * best_ms + 0.2:
            return latency, time.perf_counter() - started, "cut short"
        if latency < SLOW_MS and (latency := with_more(1, QUICK_SECONDS)) < CAREFUL_RATIO * best_ms:
            latency = with_more(3, CAREFUL_SECONDS)
            if latency < best_ms < np.inf:  # a new best is rare, and a false one would stay
                latency = with_more(8, 2 * CAREFUL_SECONDS)
        return latency, time.perf_counter() - started, ""

    def enter(self, module: tvm.IRModule) -> float:
        """Build and check a candidate for `race`, on the operands now loaded, and return its error."""
        self.build(module)
        error = self._current.error_of(self._current.run(self._kernel)[0])
        self._candidates.append(self._current.timer(self._kernel))
        return error

    def race(self, rounds: int, seconds: float) -> list[list[float]]:
        """Time the candidates that were entered since the last race."""
        entered, self._candidates = self._candidates, []
        return in_turns(entered, rounds, seconds, MAX_ROUNDS)

    def _compiled(self, module: tvm.IRModule) -> Any:
        workload = self._current.workload
        return self.device.build(module, parse_target(workload.target), workload.pipeline)
