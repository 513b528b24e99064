"""The inputs that a user's kernel is checked on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from workbench.common.errors import InputError
from workbench.compiler.ir import constant_size, nodes_of
from workbench.compiler.kernels.function import signature
from workbench.lab.own_kernels.definition import calls_of
from workbench.runtime.arrays import as_array
from workbench.runtime.checking import Outputs
from workbench.runtime.inputs import other_inputs


def conforming(values: Sequence[Any], buffers: Sequence[Any]) -> Outputs:
    """Convert values to contiguous arrays, and raise an `InputError` unless they match the buffers."""
    if len(values) != len(buffers):
        names = ", ".join(each.name for each in buffers)
        raise InputError(
            f"the kernel takes {len(buffers)} input(s), {names}, and returns its outputs; got {len(values)}"
        )
    arrays = tuple(np.asarray(as_array(each), order="C") for each in values)
    for array, buffer, (shape, dtype) in zip(arrays, buffers, signature(buffers), strict=True):
        if (array.shape, array.dtype.name) != (shape, dtype):
            raise InputError(
                f"input {buffer.name} must be {dtype} of shape {list(shape)}, "
                f"got {array.dtype} of shape {list(array.shape)}"
            )
    return arrays


def drawn_inputs(function: tirx.PrimFunc, count: int) -> list[Outputs]:
    """Draw two sets of random inputs. In the second the floats are positive, for logarithms and roots."""
    random, buffers = np.random.default_rng(0), list(function.params)[:count]

    def drawn(buffer: Any, positive: bool) -> np.ndarray:
        ((shape, dtype),) = signature([buffer])
        if (kind := np.dtype(dtype).kind) == "f":
            return np.asarray(random.uniform(0.25, 1, shape) if positive else random.standard_normal(shape), dtype)
        # Wider types keep to a byte's range, so that sums of their products do not overflow.
        low, high = {"b": (0, 2), "u": (0, 256), "i": (-128, 128)}[kind]
        if limit := index_limit(function, buffer):
            low, high = 0, min(limit, np.iinfo(dtype).max) if kind != "b" else 2
        return np.asarray(random.integers(low, high, shape), dtype)

    return [tuple(drawn(each, positive) for each in buffers) for positive in (False, True)]


def offset_inputs(inputs: Outputs) -> list[int]:
    """Return the positions of wide integer inputs. They may be sorted offsets, so a check must not shuffle them."""
    return [number for number, each in enumerate(inputs) if each.dtype.kind != "f" and each.itemsize >= 4]


def given_inputs(inputs: Outputs) -> list[Outputs]:
    """Return the user's inputs, and a second set that is made from them unless they may all be offsets."""
    kept = offset_inputs(inputs)
    return [inputs, other_inputs(inputs, kept)] if len(kept) < len(inputs) else [inputs]


def index_limit(function: tirx.PrimFunc, buffer: Any) -> int | None:
    """Return the length of the shortest axis that this buffer's values index, or None if they index nothing."""
    sizes = [
        size
        for size, index in _indexed_axes(function)
        if any(load.source.same_as(buffer) for load in nodes_of(tvm.ir.TensorLoad, index))
    ]
    return min(sizes, default=None)


def plain_index_limit(function: tirx.PrimFunc, number: int) -> int | None:
    """Return that limit for an input whose values index directly, unless the function may test them itself."""
    if nodes_of(tirx.IfThenElse, function.body) or calls_of(function, "if_then_else"):
        return None
    bare = [(size, index.value if isinstance(index, tirx.Cast) else index) for size, index in _indexed_axes(function)]
    buffer = function.params[number]
    return min(
        (size for size, at in bare if isinstance(at, tvm.ir.TensorLoad) and at.source.same_as(buffer)), default=None
    )


def _indexed_axes(function: tirx.PrimFunc) -> list[tuple[int, Any]]:
    """Return the length and the index of each axis of each read and write."""
    accesses = [(each.source, each.indices) for each in nodes_of(tvm.ir.TensorLoad, function.body)]
    accesses += [(each.buffer, each.indices) for each in nodes_of(tirx.BufferStore, function.body)]
    return [
        (constant_size(size) or 1, index)
        for source, indices in accesses
        for size, index in zip(source.shape, indices, strict=True)
    ]
