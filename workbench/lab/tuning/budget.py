"""Divides the trials among the tasks. The shares do not depend on the strategy, so all strategies get the same."""

import math
from collections import Counter
from collections.abc import Mapping

import pandas as pd

from workbench.compiler.spaces.tasks import Task
from workbench.lab.timing.limits import Limits

# With fewer trials than this a search learns nothing, so small budgets go to few tasks.
TRIALS_PER_TURN = 16
MIN_ROOM = 0.04


def priority(total_ms: float, executed_gflops: float, peak_gflops: float) -> float:
    """Estimate the time that tuning could save: the task's time, times its distance from the peak."""
    room = 1 if math.isnan(peak_gflops) else 1 - executed_gflops / peak_gflops
    # Kernels that move data are far from the peak, but no schedule brings them near it.
    return total_ms * min(max(room, MIN_ROOM), 0.5)


def priorities(kernels: pd.DataFrame, tasks: Mapping[str, Task], limits: Limits) -> dict[str, float]:
    """Rank the kernels of a profile. Only those with fixed shapes and more than one schedule can be tuned."""
    return {
        name: priority(row.total_ms, row.executed_gflops, limits.peak_of(row.family))
        for name, row in kernels.iterrows()
        if all(operand.size for operand in tasks[name].kernel.operands) and tasks[name].space_size > 1
    }


def next_share(
    priorities: Mapping[str, float], spent: Mapping[str, int], remaining: int, trials_per_turn: int = TRIALS_PER_TURN
) -> tuple[str, int]:
    """Return the task whose turn it is, and its number of trials. A task's priority falls with each of its turns."""
    name = max(priorities, key=lambda name: priorities[name] / (1 + spent.get(name, 0) // trials_per_turn) ** 1.5)
    return name, min(trials_per_turn - spent.get(name, 0) % trials_per_turn, remaining)


def planned_trials(
    priorities: Mapping[str, float], spent: Counter[str], trials: int, trials_per_turn: int
) -> Counter[str]:
    """Return the trials that each task will have had in the end, unless a space runs out."""
    planned = spent.copy()
    while (remaining := trials - planned.total()) > 0:
        name, count = next_share(priorities, planned, remaining, trials_per_turn)
        planned[name] += count
    return planned
