"""The one timing loop."""

import math
import random
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from workbench.lab.timing.clock import Timed

# A machine's speed changes within tens of milliseconds, so a fast program's turn is short.
TURN_SECONDS = 0.01
MAX_SPIN_SECONDS, IDLE_SECONDS = 1, 0.012

T = TypeVar("T")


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
