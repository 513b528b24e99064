"""The one timing loop."""

import math
import random
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from workbench.lab.timing.clock import Timed

T = TypeVar("T")


def in_turns(
    turns: Sequence[Callable[[], T]], rounds: int, seconds: float = 0, max_rounds: float = math.inf
) -> list[list[T]]:
    """What each turn gave in each round: at least `rounds`, and more until `seconds` or `max_rounds` are reached.

    The order changes each round, so that none always follows another, and the machine's drift falls on all alike.
    """
    results: list[list[T]] = [[] for _ in turns]
    done, order, deadline = 0, random.Random(), time.perf_counter() + seconds
    while done < rounds or (done < max_rounds and time.perf_counter() < deadline):
        for number in order.sample(range(len(turns)), len(turns)):
            results[number].append(turns[number]())
        done += 1
    return results


def median_ms(timed: Timed, calls: int, seconds: float) -> float:
    return float(np.median(in_turns([timed], calls, seconds)))
