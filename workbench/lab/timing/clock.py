"""Times one call of a function or a program. `turns.py` repeats the calls."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.runtime.checking import Arrays
from workbench.runtime.example import Example
from workbench.runtime.inputs import other_inputs

FLUSH_BYTES = 256 * 1024 * 1024  # more than any last-level cache that one core can use

Timed = Callable[[], float]  # runs something once, and returns its milliseconds by its device's clock


@functools.cache
def _flush_buffer() -> np.ndarray:
    return np.ones(FLUSH_BYTES // 8, np.int64)


def clocked(call: Callable[[], Any], flush_cache: bool = False) -> Timed:
    """Return a function that times `call` by this process's clock."""

    def timed() -> float:
        if flush_cache:
            _flush_buffer()[::8] += 1
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e3

    return timed


@dataclass(frozen=True)
class Runner:
    """A program that is loaded on a device, ready to be checked and timed."""

    run: Callable[..., Arrays]
    timed: Callable[[Arrays], Timed] | None = None  # times it without copying inputs and outputs
    kernel_ms: Callable[[], list[float]] | None = None  # runs it, and returns the time of each kernel call

    def check(self, example: Example) -> float:
        """Return the error on an example. A run on other inputs first leaves junk in every buffer that is reused."""
        self.run(*other_inputs(example.inputs))
        return example.check(self.run(*example.inputs))

    def timer(self, inputs: Arrays, flush_cache: bool = False) -> Timed:
        """Return a function that times one call. Without `timed`, that is from numpy arrays in to arrays out."""
        return self.timed(inputs) if self.timed else clocked(lambda: self.run(*inputs), flush_cache)
