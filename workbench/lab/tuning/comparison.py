"""Compares searches, from their trials and from fresh measurements of what they found."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from workbench.common.statistics import ERROR_RATE, SMALLEST_DIFFERENCE, Interval, verdict
from workbench.common.tables import number

SECONDS = ["search_s", "build_s", "check_s", "run_s"]
STATISTICS: dict[str, Callable[..., Any]] = {
    "mean": np.mean,
    "median": np.median,
    "max": np.max,
    "min": np.min,
    "std": np.std,
}
MIN_REPEATS = 3


def curves(
    trials: pd.DataFrame,
    untuned: pd.DataFrame,
    flops: int,
    default_ms: Mapping[str, float],
    tuned_ms: Mapping[str, float],
    from_default: bool = False,
) -> pd.DataFrame:
    """After each trial, the model's time with every kernel's best schedule so far.

    A trial times its kernel alone, so it counts by its ratio to the default's time there, `default_ms`. The best of
    many is partly luck, so no kernel counts as faster than `tuned_ms`, where that has been measured in the model.
    A task starts at its untuned time if its search does, or has no trials, and otherwise at its first trial's.
    """

    def in_model(task: str, latency_ms: float) -> float:
        alone = default_ms.get(task, untuned.total_ms[task] / untuned.calls[task])
        return max(untuned.total_ms[task] * latency_ms / alone, tuned_ms.get(task, 0))

    rows = []
    for (strategy, repeat), search in trials[trials.status == "ok"].groupby(["strategy", "repeat"], sort=False):
        best = untuned.total_ms.to_dict()
        if not from_default:
            best |= {task: in_model(task, time) for task, time in search.groupby("task").latency_ms.first().items()}
        for trial in search.itertuples():
            best[trial.task] = min(best[trial.task], in_model(trial.task, trial.latency_ms))
            latency = sum(best.values())
            rows.append((strategy, repeat, trial.trial, trial.elapsed_s, latency, flops / latency / 1e6))
    return pd.DataFrame(rows, columns=["strategy", "repeat", "trial", "elapsed_s", "latency_ms", "gflops"])


def searches(trials: pd.DataFrame, fresh_ms: Mapping[tuple[str, int], Sequence[float]]) -> pd.DataFrame:
    rows = []
    for (strategy, repeat), samples in fresh_ms.items():
        ours = trials[(trials.strategy == strategy) & (trials["repeat"] == repeat)]
        rows.append(
            [
                strategy,
                repeat,
                len(ours),
                (ours.status != "ok").sum(),
                max(ours.elapsed_s, default=0.0),
                *ours[SECONDS].sum(),
            ]
            + [function(samples) if samples else np.nan for function in STATISTICS.values()]
        )
    columns = ["strategy", "repeat", "trials", "failed", "elapsed_s", *SECONDS, *(f"{name}_ms" for name in STATISTICS)]
    return pd.DataFrame(rows, columns=columns)


def strategies(searches: pd.DataFrame, curves: pd.DataFrame) -> pd.DataFrame:
    """Each strategy against each other: its final time as a ratio, and its trials to reach the other's best."""
    rows = []
    finals = (
        searches[searches.trials > 0]
        .dropna(subset="median_ms")
        .groupby("strategy", sort=False)
        .median_ms.apply(np.array)
    )
    for ours, other in itertools.permutations(finals.index, 2):
        goal = curves[curves.strategy == other].groupby("repeat").latency_ms.last().median() * (1 + SMALLEST_DIFFERENCE)
        needed = [
            min(search.trial[search.latency_ms <= goal], default=np.inf)
            for _, search in curves[curves.strategy == ours].groupby("repeat")
        ]
        ratio = _ratio_over_seeds(finals[ours], finals[other], math.comb(len(finals), 2))
        rows.append((ours, other, ratio.median, ratio.low, ratio.high, _verdict(ratio), np.median(needed or [np.inf])))
    return pd.DataFrame(
        rows, columns=["strategy", "against", "time_ratio", "low", "high", "verdict", "trials_to_match"]
    )


def summary(searches: pd.DataFrame, strategies: pd.DataFrame) -> pd.DataFrame:
    """One row for each strategy: medians over its repeats, and its time over that of the best."""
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


def _verdict(ratio: Interval) -> str:
    return "too few repeats" if np.isnan(ratio.low) else verdict(ratio)


def _ratio_over_seeds(ours: np.ndarray, other: np.ndarray, comparisons: int) -> Interval:
    """Welch's interval on log times. Luck differs between seeds, so too few of them give no interval at all."""
    ratio = float(np.exp(np.log(ours).mean() - np.log(other).mean()))
    if min(len(ours), len(other)) < MIN_REPEATS:
        return Interval(ratio, np.nan, np.nan)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # seeds may all find one program
        test = stats.ttest_ind(np.log(ours), np.log(other), equal_var=False)
        low, high = np.exp(test.confidence_interval(1 - ERROR_RATE / comparisons))
    return Interval(ratio, float(low), float(high))


def failures(trials: pd.DataFrame) -> pd.DataFrame:
    failed = trials[trials.status != "ok"].groupby(["strategy", "cause"], sort=False)
    return failed.agg(trials=("trial", "size"), first=("comment", "first")).reset_index()


def findings(strategies: pd.DataFrame) -> Iterator[str]:
    told = set()
    for row in strategies.itertuples():
        if (row.against, row.strategy) in told:
            continue
        told.add((row.strategy, row.against))
        if np.isnan(row.low):
            ratio, outcome = number(row.time_ratio), "too few repeats for a verdict"
        else:
            ratio, outcome = str(Interval(row.time_ratio, row.low, row.high)), row.verdict
        when = f"at trial {row.trials_to_match:.0f}" if np.isfinite(row.trials_to_match) else "at no point"
        yield (
            f"Measured afresh, {row.strategy}'s program takes {ratio} times the time of {row.against}'s: {outcome}. "
            f"By the searches' own timings it matched {row.against}'s best {when}."
        )
