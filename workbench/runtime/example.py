"""A program's example: inputs with their reference outputs, kept so that it can be checked wherever it is timed."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from workbench.common.migrations import bounded_allowance
from workbench.runtime.checking import Allowance, Arrays, check


@dataclass(frozen=True)
class Example:
    inputs: tuple[np.ndarray, ...]
    expected: tuple[np.ndarray, ...]
    tolerance: float
    allowances: tuple[Allowance, ...] = ()
    # The first exports hold no allowances, and are judged as they were then: by each output's largest value.
    is_coarse: bool = False
    is_quantised: bool = False  # whether the reference is a quantised model

    def check(self, actual: Arrays) -> float:
        if self.is_coarse and (error := coarse_error(actual, self.expected)) <= self.tolerance:
            return error
        return check(actual, self.expected, self.tolerance, self.allowances)

    def save(self, path: Path) -> None:
        extra = {} if self.is_coarse else {"allowances": np.array(self.allowances)}
        extra |= {"is_quantised": np.array(self.is_quantised)}
        np.savez(path, *self.inputs, *self.expected, inputs=len(self.inputs), tolerance=self.tolerance, **extra)  # type: ignore[arg-type]

    @classmethod
    def load(cls, path: Path) -> "Example":
        with np.load(path) as stored:
            arrays = tuple(stored[f"arr_{n}"] for n in range(sum(name.startswith("arr_") for name in stored)))
            count, is_coarse = int(stored["inputs"]), "allowances" not in stored
            settings = float(stored["tolerance"]), _allowances_in(stored), is_coarse
            return cls(arrays[:count], arrays[count:], *settings, bool(stored.get("is_quantised", False)))


def stored_allowances(path: Path) -> tuple[Allowance, ...]:
    """Read the allowances of a saved example, without its arrays."""
    with np.load(path) as stored:
        return _allowances_in(stored)


def _allowances_in(stored: np.lib.npyio.NpzFile) -> tuple[Allowance, ...]:
    return tuple(Allowance(*bounded_allowance(row.tolist())) for row in stored.get("allowances", ()))


def coarse_error(actual: Arrays, expected: Arrays) -> float:
    """Return the worst difference, as a share of its output's largest value."""
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return np.inf
    worst = 0.0
    for found, wanted in zip(actual, expected, strict=True):
        finite = np.isfinite(wanted)
        if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True) or not np.isfinite(found[finite]).all():
            return np.inf
        largest = np.abs(wanted[finite].astype(float)).max(initial=1e-300)
        worst = max(worst, np.abs(found[finite].astype(float) - wanted[finite]).max(initial=0) / largest)
    return float(worst)
