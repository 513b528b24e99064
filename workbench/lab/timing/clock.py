"""Times one call. `measure/turns.py` repeats them."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

FLUSH_BYTES = 256 * 1024 * 1024  # more than any last-level cache that one core can use

Timed = Callable[[], float]  # runs something once, and returns its milliseconds by its device's clock


@functools.cache
def _flush_buffer() -> np.ndarray:
    return np.ones(FLUSH_BYTES // 8, np.int64)


def clocked(call: Callable[[], Any], flush_cache: bool = False) -> Timed:
    """For work that this process does itself."""

    def timed() -> float:
        if flush_cache:
            _flush_buffer()[::8] += 1
        start = time.perf_counter()
        call()
        return (time.perf_counter() - start) * 1e3

    return timed
