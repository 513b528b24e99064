"""The one timing loop."""

import functools
import time
from collections.abc import Callable, Sequence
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


def time_in_turns(
    calls: Sequence[Callable[[], Any]], seconds: float, least: int, flush_cache: bool = False
) -> np.ndarray:
    """Milliseconds by call and round. The order changes each round, so that no call always follows another."""
    rounds, order = list[np.ndarray](), np.random.default_rng(0)
    deadline = time.perf_counter() + seconds
    while len(rounds) < least or time.perf_counter() < deadline:
        rounds.append(np.empty(len(calls)))
        for number in order.permutation(len(calls)):
            (rounds[-1][number],) = time_calls(calls[number], 0, 1, flush_cache)
    return np.array(rounds).T
