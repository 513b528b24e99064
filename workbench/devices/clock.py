"""The one timing loop."""

import functools
import time
from collections.abc import Callable, Sequence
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


def time_calls(timed: Timed, seconds: float, least: int) -> list[float]:
    """Milliseconds for each of at least `least` calls, going on until `seconds` have passed."""
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(samples) < least or time.perf_counter() < deadline:
        samples.append(timed())
    return samples


def time_in_turns(calls: Sequence[Timed], seconds: float, least: int) -> np.ndarray:
    """Milliseconds by call and round. The order changes each round, so that no call always follows another."""
    rounds, order = list[np.ndarray](), np.random.default_rng(0)
    deadline = time.perf_counter() + seconds
    while len(rounds) < least or time.perf_counter() < deadline:
        rounds.append(np.empty(len(calls)))
        for number in order.permutation(len(calls)):
            rounds[-1][number] = calls[number]()
    return np.array(rounds).T
