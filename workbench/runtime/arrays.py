"""Arrays from any library's tensors, and the aligned memory that kernels want."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.common.errors import InputError, first_line


def as_array(value: Any) -> np.ndarray:
    """Convert an array or tensor of numpy, PyTorch or TVM. PyTorch's bfloat16, which numpy lacks, becomes float32."""
    if type(value) is np.ndarray:
        return value
    try:
        if hasattr(value, "detach"):
            is_bfloat16 = value.element_size() == 2 and str(value.dtype) == "torch.bfloat16"
            return (value.float() if is_bfloat16 else value).numpy(force=True)
        return np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    except (TypeError, ValueError) as error:  # a sparse tensor, a ragged list
        raise InputError(f"a tensor has a type that is not supported: {first_line(error)}") from error


def writable_view(inputs: Sequence[Any], number: int) -> np.ndarray:
    """Return a view of the caller's own memory, for an input that the model writes into."""
    array = as_array(inputs[number])
    if not array.size or np.isscalar(inputs[number]):  # a plain number is passed by value
        return np.array(array)
    is_own = np.may_share_memory(array, as_array(inputs[number]))  # a conversion that copies gives two arrays
    if not (is_own and array.flags.writeable):
        raise InputError(f"the model writes into input {number}; pass a writable numpy array or a tensor on the CPU")
    for other, value in enumerate(inputs):
        if other != number and np.shares_memory(array, as_array(value)):
            raise InputError(f"the model writes into input {number}, which shares memory with input {other}; copy one")
    return array


def shapes_of(arrays: Sequence[np.ndarray]) -> tuple[tuple[int, ...], ...]:
    return tuple(each.shape for each in arrays)


def resized(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Crop or repeat the array along each axis, to give it this shape."""
    if not array.size:
        return np.zeros(shape, array.dtype)
    for axis, size in enumerate(shape):
        array = array if size == array.shape[axis] else array.take(np.arange(size), axis, mode="wrap")
    return array.copy()


ALIGNMENT = 64
HUGE_PAGE = 2 * 1024 * 1024


def aligned_bytes(size: int) -> np.ndarray:
    """Allocate aligned memory. numpy asks Linux for huge pages for large arrays, which saves TLB misses."""
    alignment = HUGE_PAGE if size > HUGE_PAGE else ALIGNMENT
    block = np.empty(size + 2 * alignment, np.uint8)
    return block[-block.ctypes.data % alignment :][:size]


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def pack_weights(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, list[tuple[int, int, str]]]:
    """Pack the weights into one block in order of use, so that prefetching past one layer fetches the next."""
    offsets = np.cumsum([0, *(-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays)]).tolist()
    block = aligned_bytes(offsets[-1])
    for array, start, end in zip(arrays, offsets, offsets[1:], strict=False):
        block[start + array.nbytes : end] = 0
        block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
    return block, [(start, array.size, array.dtype.name) for array, start in zip(arrays, offsets, strict=False)]


def as_arrays_of_numbers(inputs: Sequence[Any]) -> tuple[np.ndarray, ...]:
    arrays = tuple(map(as_array, inputs))
    if any(array.dtype.kind not in "biuf" for array in arrays):
        raise InputError("each input must be a tensor or array of numbers")
    return arrays


def describe_arrays(arrays: Sequence[np.ndarray]) -> str:
    """Give their types and shapes, as in "float32 [1, 3], int64 [1]"."""
    return ", ".join(f"{each.dtype} {list(each.shape)}" for each in arrays)
