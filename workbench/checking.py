"""No time without a check: compares outputs with a reference."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from workbench.errors import CheckError

# The largest error allowed, as a share of the reference's largest value.
TOLERANCES = {"float32": 1e-4, "float16_acc32": 5e-2, "float16": 2e-1}

Arrays = Sequence[np.ndarray]


class Example(NamedTuple):
    """Inputs with their reference outputs, kept so that a program can be checked wherever it is timed."""

    inputs: tuple[np.ndarray, ...]
    expected: tuple[np.ndarray, ...]
    tolerance: float

    def save(self, path: Path) -> None:
        np.savez(path, *self.inputs, *self.expected, inputs=len(self.inputs), tolerance=self.tolerance)

    @classmethod
    def load(cls, path: Path) -> "Example":
        with np.load(path) as stored:
            arrays, count = tuple(stored[f"arr_{n}"] for n in range(len(stored) - 2)), int(stored["inputs"])
            return cls(arrays[:count], arrays[count:], float(stored["tolerance"]))


def relative_error(actual: Arrays, expected: Arrays) -> float:
    """The worst error over all outputs. Where the reference is NaN or infinite the output must be too."""
    if [array.shape for array in actual] != [array.shape for array in expected]:
        found, wanted = ([array.shape for array in arrays] for arrays in (actual, expected))
        raise CheckError(f"wrong output: shapes {found} where the reference has {wanted}")
    worst = 0.0
    for found_array, wanted_array in zip(actual, expected, strict=True):
        kind = np.result_type(wanted_array, np.float32)
        values, reference = found_array.astype(kind, copy=False), wanted_array.astype(kind, copy=False)
        if not (finite := np.isfinite(reference)).all():
            if not np.array_equal(values[~finite], reference[~finite], equal_nan=True):
                return np.inf
            values, reference = values[finite], reference[finite]
        if reference.size and (error := float(np.abs(values - reference).max())):
            largest = float(np.abs(reference).max())
            worst = max(worst, error / largest if largest and np.isfinite(error) else np.inf)
    return worst


def check(actual: Arrays, expected: Arrays, tolerance: float) -> float:
    error = relative_error(actual, expected)
    if error > tolerance:
        raise CheckError(f"wrong output: off by {error:.2g} of the largest reference value; the limit is {tolerance:g}")
    return error


def require_informative(expected: Arrays, on_other_inputs: Arrays | None = None) -> None:
    """Refuse a reference that a wrong program could match."""
    if not any(np.any(array[np.isfinite(array)]) for array in expected):
        raise CheckError("the reference output is all zero or not finite, so matching it would prove nothing")
    if on_other_inputs is not None and relative_error(on_other_inputs, expected) < 10 * TOLERANCES["float32"]:
        raise CheckError("the reference output ignores its input, so matching it would prove nothing")


def other_inputs(inputs: Arrays) -> tuple[np.ndarray, ...]:
    """Different inputs that are as valid as these: token ids and masks keep their values, and change places."""
    random = np.random.default_rng(1)
    shuffled = (random.permutation(array.reshape(-1)).reshape(array.shape) for array in inputs)
    return tuple(array * array.dtype.type(0.5) if array.dtype.kind == "f" else array for array in shuffled)
