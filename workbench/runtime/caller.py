"""Calls a VM on numpy arrays. TVM's own conversions would take longer than a small program does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from workbench.runtime.arrays import ALIGNMENT, aligned_copy
from workbench.runtime.manifest import Manifest
from workbench.runtime.threads import fork_safe_lock

LARGE_BYTES = 32 * 1024  # copying a smaller tensor is quicker than sharing it
MEMORY_SCOPES = 5  # buffers, and four layouts of texture
_item = tvm_ffi.get_global_func("ffi.ArrayGetItem")  # `[]` would first ask for the length, in a call of its own


def open_vm(module: tvm.runtime.Module, device: Any, target: tvm.target.Target) -> relax.VirtualMachine:
    """A program with textures numbers each memory scope as a device, and TVM would take the second for the CPU."""
    return relax.VirtualMachine(module, [device] * (MEMORY_SCOPES if "texture" in target.keys else 1))


class Caller:
    """Serves one call at a time."""

    def __init__(self, vm: relax.VirtualMachine, device: Any, weights: Sequence[Any], manifest: Manifest) -> None:
        self._vm, self._main = vm, vm["main"]  # the function does not keep its VM alive
        self._device, self._weights, self._on_cpu = device, weights, device == tvm.cpu()
        self._fresh = set(manifest.fresh if self._on_cpu else ())  # the results that need no copy
        self._any_alignment = manifest.any_alignment
        self._count = 0  # of the results. Asking for it would be one more call into TVM
        self._buffers: dict[int, tuple[np.ndarray, Any]] = {}
        self._running = fork_safe_lock()  # a child that is forked during a call could find TVM's allocator locked

    def __call__(self, inputs: Sequence[np.ndarray], state: list[Any]) -> tuple[np.ndarray, ...]:
        """Run `main`, with `state` as its first weights. `state` is then set to the new values, or their journals."""
        tensors = [self._tensor(number, array) for number, array in enumerate(inputs)]
        with self._running:
            results = self._main(*tensors, *state, *self._weights[len(state) :])
        if state:
            results, passing = list(results), {each.data_ptr() for each in tensors}
            results, after = results[: -len(state)], results[-len(state) :]
            state[:] = (each.copyto(self._device) if each.data_ptr() in passing else each for each in after)
        if not self._fresh:
            return as_arrays(results, self._on_cpu)
        self._count, arrays = self._count or len(results), []
        for number in range(self._count):
            array = np.from_dlpack(results[number] if state else _item(results, number))
            arrays.append(array if array.nbytes >= LARGE_BYTES and number in self._fresh else array.copy())
        return tuple(arrays)

    def _tensor(self, number: int, array: np.ndarray) -> Any:
        if not self._on_cpu or not array.size:
            return tvm.runtime.tensor(array, self._device)
        is_plain = array.nbytes >= LARGE_BYTES and array.flags.carray
        if is_plain and (self._any_alignment or not array.ctypes.data % ALIGNMENT):
            return tvm_ffi.from_dlpack(array)
        buffer, tensor = self._buffers.get(number, (None, None))
        if buffer is None or buffer.shape != array.shape or buffer.dtype != array.dtype:
            buffer = aligned_copy(array)
            tensor = tvm.runtime.from_dlpack(buffer)
            self._buffers[number] = buffer, tensor
        else:
            buffer[...] = array
        return tensor


def as_arrays(result: Any, on_cpu: bool = False) -> tuple[np.ndarray, ...]:
    """Copy the tensors that a VM returned, since they may be its inputs or weights."""
    if isinstance(result, tvm_ffi.Tensor):
        return (np.from_dlpack(result).copy() if on_cpu else result.numpy(),)
    return tuple(array for number in range(len(result)) for array in as_arrays(result[number], on_cpu))
