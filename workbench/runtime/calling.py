"""What a call of a program does around its VM: it checks the inputs, keeps the state and shapes the outputs.

This needs only numpy, so that a standalone export carries the same code.
"""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.common.errors import InputError
from workbench.runtime.arrays import as_array, shapes_of, writable_view
from workbench.runtime.signature import Signature
from workbench.runtime.structure import NUMBERS, rebuild


@dataclass(frozen=True)
class IndexRange:
    """The values of a tensor must be at least `low` and less than `high`."""

    layer: str
    low: int
    high: int
    refusal: str = ""  # what a value outside means, unless it is an index

    def require(self, values: np.ndarray) -> None:
        if values.size and (values.min() < self.low or values.max() >= self.high):
            outside = values[(values < self.low) | (values >= self.high)]
            cause = self.refusal or f"the index {outside[0]} is out of range; it takes {self.low} to {self.high - 1}"
            raise InputError(f"layer {self.layer} refuses these inputs: {cause}")


@dataclass(frozen=True)
class WrittenInput:
    """A tensor that holds the new value of an input, which the model writes into."""

    input: int


@dataclass(frozen=True)
class TensorSpec:
    shape: list[int | None]
    dtype: str

    def fits(self, array: np.ndarray) -> bool:
        sizes = zip(self.shape, array.shape, strict=False)
        return array.ndim == len(self.shape) and all(wanted in (None, given) for wanted, given in sizes)


class BaseProgram(ABC):
    """Is called as its model is, and returns numpy arrays. Several threads may call it at once."""

    def __init__(self, manifest: Any, lock: AbstractContextManager[Any]) -> None:
        """Of the manifest, this reads `inputs`, `fixed`, `ranges`, `watched`, `state` and `signature`."""
        self.manifest, self._updating = manifest, lock
        self._state: list[Any] = []
        self._written = [each.input for each in manifest.watched if isinstance(each, WrittenInput)]
        self._is_pure = not (manifest.state or manifest.watched)

    @abstractmethod
    def _first_state(self) -> list[Any]:
        """Copy the starting values of the state, since kernels update them in place."""

    @abstractmethod
    def _execute(self, inputs: Sequence[np.ndarray], state: list[Any]) -> tuple[np.ndarray, ...]:
        """Run the VM, and return its results but for the state. `state` is set to the new values, or their journals."""

    @property
    def signature(self) -> Signature:
        """Where an export has none, its inputs go by position."""
        return self.manifest.signature or self._numbered

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outputs = self.run(*args, **kwargs)
        if (tree := self.signature.outputs) is None:
            return outputs[0] if len(outputs) == 1 else outputs
        return rebuild(tree, iter(outputs))

    def run(self, /, *args: Any, **kwargs: Any) -> tuple[np.ndarray, ...]:
        """Like calling the program, but returns a flat tuple. A call that raises changes no state and no input."""
        inputs = self.signature.flat_inputs(args, kwargs)
        try:
            if self._is_pure:  # this saves a microsecond, which a small kernel feels
                return self._execute(self.checked(inputs), [])
            if not self.manifest.state:
                return self._call(inputs, [], self._written)
            with self._updating:
                self._state = self._state or self._first_state()
                return self._call(inputs, self._state, self._written)
        except InputError as error:
            if kwargs or not self.signature.is_flat:  # the caller does not know the inputs' numbers
                error.args = (
                    re.sub(r"input (\d+)", lambda n: f"input {self.signature.names[int(n[1])]!r}", str(error)),
                )
            raise

    def run_afresh(self, *inputs: Any) -> tuple[np.ndarray, ...]:
        """Run on flat inputs, from the state that the program was compiled with. It changes no state and no input."""
        return self._call(inputs, self._first_state() if self.manifest.state else [])

    def reset(self) -> None:
        """Put the buffers that calls update back to their values at compiling."""
        self._state = []

    def _call(self, inputs: Sequence[Any], state: list[Any], written: Sequence[int] = ()) -> tuple[np.ndarray, ...]:
        """Run the VM. Then update `state`, and the inputs that are numbered in `written`."""
        arrays = self.checked(inputs)
        targets = [writable_view(inputs, number) for number in written] if written else ()
        results = self._execute(arrays, after := list(state))
        try:
            outputs = self.outputs(results, has_state=False)
        except InputError:
            _undo(state, after)
            raise
        if state:
            state[:] = (old if _is_journal(new) else new for old, new in zip(state, after, strict=True))
        for place, target in enumerate(targets, start=len(outputs)):
            target[...] = results[place]
        return outputs

    def outputs(self, results: Sequence[np.ndarray], has_state: bool = True) -> tuple[np.ndarray, ...]:
        """Pick the outputs from what the VM's `main` returned, and check the watched tensors that follow them."""
        count = len(results) - len(self.manifest.watched) - (len(self.manifest.state) if has_state else 0)
        for watched, values in zip(self.manifest.watched, results[count:], strict=False):
            if isinstance(watched, IndexRange):
                watched.require(values)
        return tuple(results[:count])

    def checked(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        """Return the flat inputs as arrays, or raise InputError if the program does not take them."""
        arrays, specs = list(map(as_array, inputs)), self.manifest.inputs
        if [(each.shape, each.dtype) for each in arrays] == self._plain_inputs:
            return arrays  # the usual case, in a tenth of the time
        if len(inputs) != len(specs):
            raise InputError(f"the program takes {len(specs)} input(s), got {len(inputs)}")
        if self.manifest.ranges:
            self.manifest.ranges.numbers(shapes_of(arrays))
        for number, (value, spec) in enumerate(zip(inputs, specs, strict=True)):
            array = arrays[number]
            if spec and type(value) in NUMBERS and np.result_type(value, spec.dtype) == spec.dtype:
                array = array.astype(spec.dtype)
            if spec and not (spec.fits(array) and array.dtype == spec.dtype):
                raise InputError(
                    f"input {number} must be {spec.dtype} of shape {spec.shape}, "
                    f"got {array.dtype} of shape {list(array.shape)}"
                )
            fixed = self.manifest.fixed.get(number)
            if fixed is not None and not np.array_equal(array, np.array(fixed, array.dtype), equal_nan=True):
                raise InputError(
                    f"input {number} decides a shape or a setting, so it is fixed at its example's value, {fixed}; "
                    f"got {array.tolist()}. Compile again for another value"
                )
            arrays[number] = np.asarray(array, order="C")
        return arrays

    @functools.cached_property
    def _plain_inputs(self) -> list[Any] | None:
        """The shapes and types of inputs that need no further check; None if any value is fixed."""
        if self.manifest.fixed:
            return None
        return [(tuple(spec.shape), np.dtype(spec.dtype)) if spec else () for spec in self.manifest.inputs]

    @functools.cached_property
    def _numbered(self) -> Signature:
        return Signature.of_names(f"inputs[{number}]" for number in range(len(self.manifest.inputs)))


def _is_journal(result: Any) -> bool:
    """Tell a journal, which is a matrix, from a new value of a state, which is flat.

    The VM returns a journal for a state that a kernel updates in place. Each row of it holds the number of a row
    that was written, and then the bits that were there before.
    """
    return len(result.shape) == 2


def _undo(state: Sequence[Any], results: Sequence[Any]) -> None:
    """Put back the rows that a call wrote in place."""
    for tensor, result in zip(state, results, strict=True):
        if _is_journal(result):
            array, journal = np.from_dlpack(tensor), np.from_dlpack(result)
            rows, firsts = np.unique(journal[:, 0], return_index=True)  # a row may have been written twice
            array.view(f"u{array.itemsize}").reshape(-1, journal.shape[1] - 1)[rows] = journal[firsts, 1:]
