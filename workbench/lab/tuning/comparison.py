"""Tables that compare searches, by their trials and by new measurements of the programs that they found."""

import itertools
import math
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import stats

from workbench.common.statistics import ERROR_RATE, SMALLEST_DIFFERENCE, Interval, verdict

SECONDS = ["search_s", "build_s", "check_s", "run_s"]
STATISTICS = ["mean", "median", "max", "min", "std"]
MIN_REPEATS = 3


def curves(
    trials: pd.DataFrame,
    untuned: pd.DataFrame,
    flops: int,
    baseline_ms: Mapping[str, float],
    from_default: bool,
    confirmed_ms: Mapping[str, float] | None = None,
) -> pd.DataFrame:
    """Estimate the model's time after each trial, with every kernel's best schedule so far.

    A trial times its kernel alone. Its ratio to the default schedule's time alone scales the kernel's time in the
    profile `untuned`. The best of many trials is partly luck, so no kernel counts as faster than `confirmed_ms`.
    """
    valid, default_ms = trials[trials.status == "ok"], dict(baseline_ms)
    if from_default:
        default_ms |= valid.groupby("task").latency_ms.first().to_dict()

    def in_model(task: str, latency_ms: float) -> float:
        alone = default_ms.get(task, untuned.total_ms[task] / untuned.calls[task])
        return max(untuned.total_ms[task] * latency_ms / alone, (confirmed_ms or {}).get(task, 0))

    rows = []
    for (strategy, repeat), search in valid.groupby(["strategy", "repeat"], sort=False):
        best = untuned.total_ms.to_dict()
        if not from_default:
            best |= {task: in_model(task, time) for task, time in search.groupby("task").latency_ms.first().items()}
        for trial in search.itertuples():
            best[trial.task] = min(best[trial.task], in_model(trial.task, trial.latency_ms))
            latency = sum(best.values())
            rows.append((strategy, repeat, trial.trial, trial.elapsed_s, latency, flops / latency / 1e6))
    return pd.DataFrame(rows, columns=["strategy", "repeat", "trial", "elapsed_s", "latency_ms", "gflops"])


def searches(trials: pd.DataFrame, fresh_ms: Mapping[tuple[str, int], Sequence[float]]) -> pd.DataFrame:
    """Return a row for each search: where its time went, and the latency of its program in `fresh_ms`."""
    rows = []
    for (strategy, repeat), samples in fresh_ms.items():
        ours = trials[(trials.strategy == strategy) & (trials["repeat"] == repeat)]
        counts = len(ours), (ours.status != "ok").sum()
        latencies = (getattr(np, name)(samples) if samples else np.nan for name in STATISTICS)
        rows.append((strategy, repeat, *counts, max(ours.elapsed_s, default=0.0), *ours[SECONDS].sum(), *latencies))
    columns = ["strategy", "repeat", "trials", "failed", "elapsed_s", *SECONDS, *(f"{name}_ms" for name in STATISTICS)]
    return pd.DataFrame(rows, columns=columns)


def strategies(searches: pd.DataFrame, curves: pd.DataFrame) -> pd.DataFrame:
    """Compare each pair of strategies: the ratio of their final times, and the trials to match the other's best."""
    rows = []
    measured = searches[searches.trials > 0].dropna(subset="median_ms")
    finals = measured.groupby("strategy", sort=False).median_ms.apply(np.array)
    for ours, other in itertools.permutations(finals.index, 2):
        goal = curves[curves.strategy == other].groupby("repeat").latency_ms.last().median() * (1 + SMALLEST_DIFFERENCE)
        needed = [
            min(search.trial[search.latency_ms <= goal], default=np.inf)
            for _, search in curves[curves.strategy == ours].groupby("repeat")
        ]
        ratio = _ratio_over_seeds(finals[ours], finals[other], math.comb(len(finals), 2))
        outcome = "too few repeats" if np.isnan(ratio.low) else verdict(ratio)
        rows.append((ours, other, ratio.median, ratio.low, ratio.high, outcome, np.median(needed or [np.inf])))
    return pd.DataFrame(
        rows, columns=["strategy", "against", "time_ratio", "low", "high", "verdict", "trials_to_match"]
    )


def summary(searches: pd.DataFrame, strategies: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each strategy: medians over its repeats, and its time divided by the best strategy's."""
    table = (
        searches[searches.trials > 0]
        .groupby("strategy", sort=False)
        .agg(
            repeats=("repeat", "size"),
            trials=("trials", "median"),
            failed=("failed", "sum"),
            elapsed_s=("elapsed_s", "median"),
            median_ms=("median_ms", "median"),
            best_ms=("median_ms", "min"),
            worst_ms=("median_ms", "max"),
        )
        .sort_values("median_ms")
        .reset_index()
    )
    against_best = strategies[strategies.against.isin(table.strategy[:1])]
    return table.merge(against_best, "left", "strategy")


def _ratio_over_seeds(ours: np.ndarray, other: np.ndarray, comparisons: int) -> Interval:
    """Return Welch's interval on the log times. Results vary between seeds, so too few seeds give no interval."""
    ratio = float(np.exp(np.log(ours).mean() - np.log(other).mean()))
    if min(len(ours), len(other)) < MIN_REPEATS:
        return Interval(ratio, np.nan, np.nan)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # seeds may all find one program
        test = stats.ttest_ind(np.log(ours), np.log(other), equal_var=False)
        low, high = np.exp(test.confidence_interval(1 - ERROR_RATE / comparisons))
    return Interval(ratio, float(low), float(high))
