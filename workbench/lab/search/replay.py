"""Recorded times in place of a device: a search may pick only among the configurations that a table holds."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from scipy import stats

from workbench.common.errors import InputError
from workbench.common.statistics import ERROR_RATE
from workbench.compiler.spaces.knobs import LATENCY, Point, Space, configurations, measurements
from workbench.lab.search.minimizing import trial_table
from workbench.lab.search.plain_search import search
from workbench.lab.search.strategy import Strategy


class Recording:
    def __init__(self, table: pd.DataFrame) -> None:
        """A configuration that was measured several times takes the median."""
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

    def replay(self, create: Callable[[], Strategy], trials: int, seed: int) -> pd.DataFrame:
        """The trials, with `share`: the optimum over the best time so far."""
        table = trial_table(self.space, list(search(self.times.__getitem__, self.space, create, trials, seed)))
        return table.assign(share=(self.optimum_ms / table.best_ms).fillna(0))


def mean_with_interval(shares: Sequence[float]) -> tuple[float, float, float]:
    """Student's 95% interval over seeds, of which it needs three."""
    mean, count = float(np.mean(shares)), len(shares)
    half = stats.t.ppf(1 - ERROR_RATE / 2, count - 1) * stats.sem(shares) if count >= 3 else np.nan
    return mean, float(np.maximum(mean - half, 0)), float(np.minimum(mean + half, 1))
