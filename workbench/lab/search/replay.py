"""Replays a search on recorded times, in place of a device. It may pick only the configurations in the table."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import stats

from workbench.common.errors import InputError
from workbench.common.statistics import ERROR_RATE
from workbench.compiler.spaces.knobs import LATENCY, Point, Space, configurations, measurements
from workbench.lab.search.minimizing import search, trial_table
from workbench.lab.search.strategy import Strategy


class Recording:
    """The time of each configuration in a table. One that was measured several times has its median."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table = configurations(measurements(table))
        if not table[LATENCY].notna().any():
            raise InputError("it holds no configuration with both knobs and a time")
        self.space = Space.of(table)
        points, places = np.unique(self.space.points(table), axis=0, return_inverse=True)
        medians = table[LATENCY].groupby(places.ravel()).median()
        self.times: dict[Point, float | None] = {
            tuple(point): None if np.isnan(time) else time for point, time in zip(points.tolist(), medians, strict=True)
        }
        self.optimum_ms = float(medians.min())

    def replay(self, strategy: Strategy, trials: int, seed: int, history: Sequence[pd.DataFrame]) -> pd.DataFrame:
        """Return the trials, with the column `share`: the optimum's time divided by the best time so far."""
        found = search(self.times.__getitem__, self.space, strategy, trials, seed, history)
        table = trial_table(self.space, list(found))
        return table.assign(share=(self.optimum_ms / table.best_ms).fillna(0))


def mean_with_interval(shares: Sequence[float]) -> tuple[float, float, float]:
    """Return the mean over seeds and the ends of its 95% t-interval, which are NaN with fewer than three seeds."""
    mean, count = float(np.mean(shares)), len(shares)
    half = stats.t.ppf(1 - ERROR_RATE / 2, count - 1) * stats.sem(shares) if count >= 3 else np.nan
    return mean, float(np.maximum(mean - half, 0)), float(np.minimum(mean + half, 1))
