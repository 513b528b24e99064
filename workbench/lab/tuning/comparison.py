"""Compares searches, by their trials and by new measurements of the models that they made. It imports no TVM."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import stats

from workbench.common.statistics import ERROR_RATE, SMALLEST_DIFFERENCE, Interval, verdict

SEARCH = ["strategy", "repeat"]
SECONDS = ["search_s", "build_s", "check_s", "run_s"]
STATISTICS = ["mean", "median", "max", "min", "std"]
MIN_REPEATS, TOO_FEW_SEEDS = 3, "too few seeds"
PAIR_COLUMNS = ["strategy", "against", "seeds", "seeds_won", "time_ratio", "low", "high", "verdict"]
PAIR_COLUMNS += ["trials_to_match", "trials_low", "trials_high", "minutes_to_match"]


def curves(
    trials: pd.DataFrame, kernels: pd.DataFrame, baseline_ms: Mapping[str, float], from_default: bool
) -> pd.DataFrame:
    """Estimate the model's time after each trial, from every kernel's best schedule so far.

    A search's curve starts once each of its tasks has a schedule, which is at trial 0 if they start `from_default`.

    Args:
        kernels: By task, its `calls`, and their `total_ms` in the model with some schedule, if that is known.
        baseline_ms: That schedule's time alone. A trial's ratio to it scales the task's `total_ms`.
    """
    parts = []
    for (strategy, repeat), search in trials.groupby(SEARCH, sort=False):
        search = search.set_index("trial")
        if (times := search.pivot(columns="task", values="latency_ms").dropna(axis=1, how="all")).columns.empty:
            continue
        default_ms = kernels.total_ms[times.columns]
        alone = times.bfill().iloc[0] if from_default else pd.Series(baseline_ms, times.columns, float)
        times *= (default_ms / alone).fillna(kernels.calls)[times.columns]
        if from_default:
            times = pd.concat([default_ms.to_frame(0).T, times])
        latency = times.cummin().ffill().dropna().sum(axis=1) + kernels.total_ms.drop(times.columns).sum()
        seconds = search.elapsed_s.reindex(latency.index, fill_value=0.0)
        parts += [(strategy, repeat, *row) for row in zip(latency.index, seconds, latency, strict=True)]
    return pd.DataFrame(parts, columns=[*SEARCH, "trial", "elapsed_s", "latency_ms"]).assign(measured_ms=np.nan)


def checkpoints(curve: pd.DataFrame, count: int) -> list[int]:
    """Return the trials after which a search's model is built and timed: its last, a third of that, a ninth..."""
    marks = (int(curve.trial.max()) // 3**power for power in range(count))
    return [mark for mark in marks if mark >= max(curve.trial.min(), 1)]


def corrected(curve: pd.DataFrame) -> pd.Series:
    """Bend a search's estimates so that they pass through the times that were measured on its whole model."""
    known = curve.dropna(subset="measured_ms")
    return curve.latency_ms * np.interp(curve.trial, known.trial, known.measured_ms / known.latency_ms)


def searches(trials: pd.DataFrame, fresh_ms: Mapping[tuple[str, int], Sequence[float]]) -> pd.DataFrame:
    """Return a row for each search: where its time went, and the latency of its program in `fresh_ms`."""
    rows = []
    for (strategy, repeat), samples in fresh_ms.items():
        ours = trials[(trials.strategy == strategy) & (trials["repeat"] == repeat)]
        counts = len(ours), (ours.status != "ok").sum()
        latencies = (getattr(np, name)(samples) if samples else np.nan for name in STATISTICS)
        rows.append((strategy, repeat, *counts, max(ours.elapsed_s, default=0.0), *ours[SECONDS].sum(), *latencies))
    columns = [*SEARCH, "trials", "failed", "elapsed_s", *SECONDS, *(f"{name}_ms" for name in STATISTICS)]
    return pd.DataFrame(rows, columns=columns)


def finals(curves: pd.DataFrame) -> pd.DataFrame:
    """Return the last row of each search whose model was timed at its end."""
    return curves.groupby(SEARCH, sort=False).tail(1).dropna(subset="measured_ms")


def strategies(curves: pd.DataFrame) -> pd.DataFrame:
    """Compare each pair of strategies seed by seed: their final times, and when one reached the other's.

    `trials_to_match` is infinite if it never did, and NaN if the other's search gained too little to set a goal.
    """
    ends, rows = finals(curves).pivot(index="repeat", columns="strategy", values="measured_ms"), []
    by_search = dict(list(curves.groupby(SEARCH, sort=False)))
    for ours, other in itertools.permutations(finals(curves).strategy.unique(), 2):
        if (pairs := ends[[ours, other]].dropna()).empty:
            continue
        ratio = _ratio_over_seeds(pairs[ours] / pairs[other], comparisons=ends.shape[1] - 1)
        outcome = TOO_FEW_SEEDS if np.isnan(ratio.low) else verdict(ratio)
        counts, seconds = np.transpose(
            [_matched(by_search[ours, seed], by_search[other, seed]) for seed in pairs.index]
        )
        needed = Interval(np.nan, np.nan, np.nan) if np.isnan(counts).any() else Interval.of(counts)
        spread = (needed.low, needed.high) if len(pairs) >= MIN_REPEATS else (np.nan, np.nan)
        seeds, times = (len(pairs), (pairs[ours] < pairs[other]).sum()), (ratio.median, ratio.low, ratio.high)
        rows.append((ours, other, *seeds, *times, outcome, needed.median, *spread, np.median(seconds) / 60))
    return pd.DataFrame(rows, columns=PAIR_COLUMNS)


def _matched(ours: pd.DataFrame, other: pd.DataFrame) -> tuple[float, float]:
    """Return the trial and the second at which our search reached the time at which the other ended."""
    theirs = corrected(other)
    if min(each.iloc[0] / each.iloc[-1] for each in (theirs, other.latency_ms)) < 1 + SMALLEST_DIFFERENCE:
        return np.nan, np.nan
    reached = ours[corrected(ours) <= theirs.iloc[-1] * (1 + 1e-9)]
    return min(reached.trial, default=np.inf), min(reached.elapsed_s, default=np.inf)


def _ratio_over_seeds(ratios: pd.Series, comparisons: int) -> Interval:
    """Return Student's interval on the logarithms. Results vary between seeds, so too few seeds give no interval."""
    logs = np.log(ratios)
    if len(logs) < MIN_REPEATS:
        return Interval(math.exp(logs.mean()), np.nan, np.nan)
    margin = stats.t.ppf(1 - ERROR_RATE / comparisons / 2, len(logs) - 1) * logs.sem()
    return Interval(math.exp(logs.mean()), math.exp(logs.mean() - margin), math.exp(logs.mean() + margin))
