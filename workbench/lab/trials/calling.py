"""Calls one scheduled function on a device, with junk in its outputs and guards around them."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm

from workbench.common.errors import CheckError
from workbench.lab.devices.device import GUARD, Device
from workbench.lab.timing.clock import Runner, Timed
from workbench.runtime.checking import Arrays
from workbench.runtime.targets import parse_target

# NaN in every float type, so that a stray read spoils the result. A copy of it past an output differs from GUARD.
INPUT_GUARD = np.resize(np.array([0xF5, 0xFF], np.uint8), GUARD.size)


def junk(buffer: Any) -> np.ndarray:
    """Return what an output holds before the kernel runs, so that an unwritten element fails the check."""
    dtype = np.dtype(str(buffer.dtype))
    return np.full([int(size) for size in buffer.shape], np.nan if dtype.kind == "f" else 77).astype(dtype)


class Operands:
    """A function's tensors on a device. The outputs have guards around them, as do the inputs with `guard_inputs`."""

    def __init__(
        self, device: Device, buffers: Sequence[Any], arrays: Arrays, outputs: Sequence[int], guard_inputs: bool
    ) -> None:
        self._junk = {number: arrays[number] for number in outputs}
        self._held = {n: array for n, array in enumerate(arrays) if guard_inputs and n not in outputs}
        self._names, self._guards, self.tensors = [each.name for each in buffers], {}, []
        for number, (array, buffer) in enumerate(zip(arrays, buffers, strict=True)):
            if number in outputs:
                tensor, self._guards[number] = device.guarded_tensor(array, buffer.scope())
            elif guard_inputs:
                tensor, self._guards[number] = device.guarded_tensor(array, buffer.scope(), INPUT_GUARD)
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
        return [self.tensors[number].numpy() for number in self._junk], milliseconds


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

    def timed(arrays: Arrays) -> Timed:
        run(*arrays)
        return call

    return Runner(run, timed)
