"""The inputs that a user's kernel is checked on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from workbench.common.errors import CheckError, InputError
from workbench.compiler.ir import constant_size, nodes_of
from workbench.compiler.kernels.function import signature
from workbench.lab.own_kernels.definition import calls_of
from workbench.runtime.arrays import as_array
from workbench.runtime.checking import Outputs, is_blank
from workbench.runtime.example import Example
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


def index_limit(function: tirx.PrimFunc, buffer: Any, only_direct: bool = False) -> int | None:
    """Return the length of the shortest axis that this buffer's values index, or None if they index nothing.

    With `only_direct`, an index that is computed from the values does not count.
    """

    def uses_buffer(index: Any) -> bool:
        bare = index.value if isinstance(index, tirx.Cast) else index
        parts = [bare] if only_direct else nodes_of(tvm.ir.TensorLoad, index)
        return any(isinstance(each, tvm.ir.TensorLoad) and each.source.same_as(buffer) for each in parts)

    accesses = [(each.source, each.indices) for each in nodes_of(tvm.ir.TensorLoad, function.body)]
    accesses += [(each.buffer, each.indices) for each in nodes_of(tirx.BufferStore, function.body)]
    axes = [axis for source, indices in accesses for axis in zip(source.shape, indices, strict=True)]
    return min((constant_size(size) or 1 for size, index in axes if uses_buffer(index)), default=None)


def index_limits(function: tirx.PrimFunc, example: Outputs) -> dict[int, int]:
    """Return the limit of each input that holds indices, unless its example already exceeds it, as padding may."""
    if nodes_of(tirx.IfThenElse, function.body) or calls_of(function, "if_then_else"):
        return {}  # the function may test them itself
    limits = {n: index_limit(function, function.params[n], only_direct=True) for n in range(len(example))}
    return {n: limit for n, limit in limits.items() if limit and 0 <= example[n].min() <= example[n].max() < limit}


def usable(made: list[Example], keep_first: bool) -> list[Example]:
    """Drop the examples that lie outside the function's domain, and refuse a reference that proves nothing."""
    finite = [all(np.isfinite(output).all() for output in each.expected) for each in made]
    kept = [each for number, each in enumerate(made) if finite[number] or (keep_first and not number)] or made
    if all(is_blank(each.expected) for each in kept):
        raise CheckError(
            "The reference's output is all zero or not finite, so matching it would prove nothing. "
            "An output starts as junk, so a sum needs `T.init()`; other values to check on go in `inputs`."
        )
    return kept
