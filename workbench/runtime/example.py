"""A program's example: inputs with their reference outputs, kept so that it can be checked wherever it is timed."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from workbench.common.errors import CheckError, first_line
from workbench.common.migrations import bounded_allowance, first_release_measure
from workbench.runtime.checking import Allowance, Arrays, check


@dataclass(frozen=True)
class Example:
    inputs: tuple[np.ndarray, ...]
    expected: tuple[np.ndarray, ...]
    tolerance: float
    allowances: tuple[Allowance, ...] = ()
    is_quantised: bool = False  # whether the reference is a quantised model
    # For an example that an earlier release saved: the measure of error that it was checked by, which also passes it.
    earlier_measure: Callable[[Arrays, Arrays], float] | None = None

    def check(self, actual: Arrays) -> float:
        """Return the worst error, or raise CheckError."""
        if self.earlier_measure and (error := self.earlier_measure(actual, self.expected)) <= self.tolerance:
            return error
        return check(actual, self.expected, self.tolerance, self.allowances)

    def fault(self, actual: Arrays) -> str:
        """Return what is wrong with the outputs, or an empty string if they pass."""
        try:
            self.check(actual)
        except CheckError as error:
            return str(error)
        return ""

    def save(self, path: Path) -> None:
        extra = {} if self.earlier_measure else {"allowances": np.array(self.allowances)}
        extra |= {"is_quantised": np.array(self.is_quantised)}
        np.savez(path, *self.inputs, *self.expected, inputs=len(self.inputs), tolerance=self.tolerance, **extra)  # type: ignore[arg-type]

    @classmethod
    def load(cls, path: Path) -> "Example":
        """Read what `save` wrote. A damaged file raises ValueError."""
        try:
            with np.load(path) as stored:
                arrays = tuple(stored[f"arr_{n}"] for n in range(sum(name.startswith("arr_") for name in stored)))
                allowed = tuple(Allowance(*bounded_allowance(row.tolist())) for row in stored.get("allowances", ()))
                count, tolerance = int(stored["inputs"]), float(stored["tolerance"])
                is_quantised, measure = bool(stored.get("is_quantised", False)), first_release_measure(stored)
                return cls(arrays[:count], arrays[count:], tolerance, allowed, is_quantised, measure)
        except (EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path.name} is damaged: {first_line(error)}") from error
