"""Where a tuned program's gain came from."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from workbench.common.statistics import Interval
from workbench.compiler.plan import Plan
from workbench.lab.profiling.timelines import Timeline
from workbench.lab.tuning.algorithms import layer_times

ALGORITHM, SCHEDULE = "algorithm", "schedule"
COLUMNS = ["kind", "where", "change", "before_ms", "after_ms", "saved_ms", "low_ms", "high_ms"]


def gains(
    default: Plan, chosen: Plan, replaced: Iterable[str], untuned: Timeline, between: Timeline, tuned: Timeline
) -> pd.DataFrame:
    """A row for each change. `between` has the chosen algorithms and default schedules; all three took turns."""
    changes: list[tuple[Any, ...]] = [
        (ALGORITHM, key, f"{choice.taken} → {taken}", *layer_times(default, key, [untuned, between]))
        for key, choice in default.choices.items()
        if default.in_order and (taken := chosen.algorithms.get(key, choice.taken)) != choice.taken
    ]
    changes += [(SCHEDULE, name, "tuned", between.kernel_ms(name), tuned.kernel_ms(name)) for name in replaced]
    rows = []
    for *named, before, after in changes:
        saved = Interval.of(before - after)
        rows.append((*named, np.median(before), np.median(after), saved.median, saved.low, saved.high))
    return pd.DataFrame(rows, columns=COLUMNS).sort_values("saved_ms", ascending=False, ignore_index=True)
