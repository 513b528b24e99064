"""Calls a VM on numpy arrays. TVM's own conversions would take longer than a small program does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from workbench.runtime.arrays import ALIGNMENT, aligned_copy
from workbench.runtime.threads import fork_safe_lock

LARGE_BYTES = 1024 * 1024
MEMORY_SCOPES = 5  # buffers, and four layouts of texture


def open_vm(module: tvm.runtime.Module, device: Any, target: tvm.target.Target) -> relax.VirtualMachine:
    """A program with textures numbers each memory scope as a device, and TVM would take the second for the CPU."""
    return relax.VirtualMachine(module, [device] * (MEMORY_SCOPES if "texture" in target.keys else 1))


class Caller:
    """Serves one call at a time."""

    def __init__(self, vm: relax.VirtualMachine, device: Any, weights: Sequence[Any]) -> None:
        self._vm, self._main = vm, vm["main"]  # the function does not keep its VM alive
        self._device, self._weights, self._on_cpu = device, weights, device == tvm.cpu()
        self._buffers: dict[int, tuple[np.ndarray, Any]] = {}
        self._running = fork_safe_lock()  # a child that is forked during a call could find TVM's allocator locked

    def __call__(self, inputs: Sequence[np.ndarray], state: list[Any]) -> tuple[np.ndarray, ...]:
        """Run `main`, with `state` as its first weights. `state` is then set to the new values, or their journals."""
        tensors = [self._tensor(number, array) for number, array in enumerate(inputs)]
        with self._running:
            results = self._main(*tensors, *state, *self._weights[len(state) :])
        if not state:
            return as_arrays(results, self._on_cpu)
        results, passing = list(results), {each.data_ptr() for each in tensors}
        state[:] = (
            each.copyto(self._device) if each.data_ptr() in passing else each for each in results[-len(state) :]
        )
        return as_arrays(results[: -len(state)], self._on_cpu)

    def _tensor(self, number: int, array: np.ndarray) -> Any:
        if not self._on_cpu or not array.size:
            return tvm.runtime.tensor(array, self._device)
        if array.nbytes >= LARGE_BYTES and array.flags.carray and not array.ctypes.data % ALIGNMENT:
            return tvm.runtime.from_dlpack(array)
        buffer, tensor = self._buffers.get(number, (None, None))
        if buffer is None or buffer.shape != array.shape or buffer.dtype != array.dtype:
            buffer = aligned_copy(array)
            tensor = tvm.runtime.from_dlpack(buffer)
            self._buffers[number] = buffer, tensor
        else:
            buffer[...] = array
        return tensor


def is_journal(result: Any) -> bool:
    """Tell a journal, which is a matrix, from a new value of a state, which is flat.

    The VM returns a journal for a state that a kernel updates in place. Each row of it holds the number of a row
    that was written, and then the bits that were there before.
    """
    return len(result.shape) == 2


def undo(state: Sequence[Any], results: Sequence[Any]) -> None:
    """Put back the rows that a call wrote in place."""
    for tensor, result in zip(state, results, strict=True):
        if is_journal(result):
            array, journal = np.from_dlpack(tensor), np.from_dlpack(result)
            rows, firsts = np.unique(journal[:, 0], return_index=True)  # a row may have been written twice
            array.view(f"u{array.itemsize}").reshape(-1, journal.shape[1] - 1)[rows] = journal[firsts, 1:]


def as_arrays(result: Any, on_cpu: bool = False) -> tuple[np.ndarray, ...]:
    """Copy the tensors that a VM returned, since they may be its inputs or weights."""
    if isinstance(result, tvm_ffi.Tensor):
        return (np.from_dlpack(result).copy() if on_cpu else result.numpy(),)
    return tuple(array for number in range(len(result)) for array in as_arrays(result[number], on_cpu))
