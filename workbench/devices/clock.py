"""The one timing loop."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

FLUSH_BYTES = 256 * 1024 * 1024  # more than any last-level cache that one core can use


@functools.cache
def _flush_buffer() -> np.ndarray:
    return np.ones(FLUSH_BYTES // 8, np.int64)


def time_calls(call: Callable[[], Any], seconds: float, least: int, flush_cache: bool = False) -> list[float]:
    """Milliseconds for each of at least `least` calls, going on until `seconds` have passed."""
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < least or time.perf_counter() < deadline:
        if flush_cache:
            _flush_buffer()[::8] += 1
        start = time.perf_counter()
        call()
        samples.append((time.perf_counter() - start) * 1e3)
    return samples
