"""The one clock and the one timing loop."""

import functools
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from workbench.runtime.checking import Arrays
from workbench.runtime.example import Example
from workbench.runtime.inputs import other_inputs

FLUSH_BYTES = 256 * 1024 * 1024  # more than any last-level cache that one core can use
# A machine's speed changes within tens of milliseconds, so a fast program's turn is short.
TURN_SECONDS = 0.01
MAX_SPIN_SECONDS, IDLE_SECONDS = 1, 0.012

T = TypeVar("T")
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
    timed: Callable[[Arrays], Timed] | None = None  # times the inputs of the last run, without copying them
    kernel_ms: Callable[[], list[float]] | None = None  # runs it, and returns the time of each kernel call
    observe: Callable[[], Any] | None = None  # a race calls it after each turn, and keeps what it returns

    def check(self, example: Example) -> float:
        """Return the error on an example. A run on other inputs first leaves junk in every buffer that is reused."""
        self.run(*other_inputs(example.inputs))
        return example.check(self.run(*example.inputs))

    def timer(self, inputs: Arrays, flush_cache: bool = False) -> Timed:
        """Return a function that times one call. Without `timed`, that is from numpy arrays in to arrays out."""
        if not self.timed:
            return clocked(lambda: self.run(*inputs), flush_cache)
        self.run(*inputs)
        return self.timed(inputs)


def in_turns(
    turns: Sequence[Callable[[], T]], rounds: int, seconds: float = 0, max_rounds: float = math.inf
) -> list[list[T]]:
    """Call each function once a round, and return each one's results.

    There are at least `rounds` rounds, and more until `seconds` or `max_rounds` is reached. The order is shuffled
    each round, so that the machine's drift affects all alike.
    """
    results: list[list[T]] = [[] for _ in turns]
    done, order, deadline = 0, random.Random(), time.perf_counter() + seconds
    while done < rounds or (done < max_rounds and time.perf_counter() < deadline):
        for number in order.sample(range(len(turns)), len(turns)):
            results[number].append(turns[number]())
        done += 1
    return results


def median_ms(timed: Timed, calls: int, seconds: float) -> float:
    """Return the median time of at least this many calls, over at least this many seconds."""
    return float(np.median(in_turns([timed], calls, seconds)))


def wait_until_idle() -> None:
    """Wait until this process's thread pools stop spinning, since they would slow whatever is timed next."""
    for _ in range(int(MAX_SPIN_SECONDS / IDLE_SECONDS)):
        used = time.process_time()
        time.sleep(IDLE_SECONDS)
        if time.process_time() - used < IDLE_SECONDS / 10:
            break
