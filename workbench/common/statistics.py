"""Intervals and comparisons."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench.common.tables import number

# A difference counts only when it is both significant and at least this large.
SMALLEST_DIFFERENCE = 0.02
# Timings whose quartiles lie further apart than this share of their median get a warning.
NOISY_SPREAD = 0.10
NOISY_MARGIN = 0.15  # of an interval's width
ERROR_RATE = 0.05  # the chance that any interval of a table misses its true value
MIN_ROUNDS = 6  # with fewer, even the extremes miss the median more often than that
MAX_SIGNED_RANKS = 300  # their cost grows with the cube of the rounds
FASTER, SLOWER, NO_DIFFERENCE = "faster", "slower", "no difference"
TOO_FEW, TOO_NOISY, SAME_PROGRAM = "too few rounds", "too noisy to tell", "same program"

Samples = Sequence[float] | np.ndarray


@dataclass(frozen=True)
class Interval:
    """A median and its 95% interval."""

    median: float
    low: float
    high: float
    is_range: bool = False  # the samples are too few for an interval, so these are their extremes

    @classmethod
    def of(cls, samples: Samples, processes: int = 1, comparisons: int = 1, paired: bool = False) -> "Interval":
        """Return the median's interval. It comes from ranks, so it holds for any distribution.

        It is corrected for the number of `comparisons` (Bonferroni), and covers the spread between the `processes`.
        `paired` samples are ratios. Their noise is symmetric, which allows Wilcoxon's narrower interval.
        """
        ordered, rate = np.sort(samples), ERROR_RATE / max(comparisons, 1)
        median, count = float(np.median(ordered)), len(ordered)
        if not (rank := _rank(count, rate)):
            return cls(median, float(ordered[0]), float(ordered[-1]), is_range=True)
        if paired and count <= MAX_SIGNED_RANKS:
            ordered = np.sort(np.sqrt(np.outer(ordered, ordered)[np.triu_indices(count)]))
            rank = _signed_rank(count, rate)
        ends = [ordered[rank - 1], median, ordered[-rank]]
        if 1 < processes < count:  # with one for each sample, the samples are independent already
            from scipy.special import stdtrit  # slow to import, and workers never need it

            logs = np.log([np.median(part) for part in np.array_split(np.asarray(samples), processes)])
            margin = stdtrit(processes - 1, 1 - rate / 2) * logs.std(ddof=1) / math.sqrt(processes)
            ends += [math.exp(logs.mean() - margin), math.exp(logs.mean() + margin)]
        return cls(median, float(min(ends)), float(max(ends)))

    @classmethod
    def between(cls, ours: Samples, theirs: Samples, compare: np.ufunc, paired: bool, comparisons: int) -> "Interval":
        """Return the interval of `compare` on two medians. If unpaired, it spans the far ends of both intervals."""
        middle = compare(np.median(ours), np.median(theirs))
        if paired:
            parts = [cls.of(compare(ours, theirs), comparisons=comparisons)]
            ends = [parts[0].low, middle, parts[0].high]
        else:
            parts = [cls.of(each, comparisons=2 * comparisons) for each in (ours, theirs)]
            ends = [compare(parts[0].low, parts[1].high), compare(parts[0].high, parts[1].low)]
        return cls(float(middle), float(min(ends)), float(max(ends)), any(each.is_range for each in parts))

    @property
    def inverse(self) -> "Interval":
        return Interval(1 / self.median, 1 / self.high, 1 / self.low, self.is_range)

    def __str__(self) -> str:
        return f"{number(self.median)} ({number(self.low)} to {number(self.high)})"


@functools.cache
def _rank(count: int, rate: float) -> int:
    """Return the rank, from each end, of the sign test's interval at this error rate; 0 if there are too few."""
    outside = itertools.accumulate(math.comb(count, rank) for rank in range(count + 1))
    return next(rank for rank, ways in enumerate(outside) if 2 * ways / 2**count > rate)


@functools.cache
def _signed_rank(count: int, rate: float) -> int:
    """Return the same rank among the means of all pairs of samples, by Wilcoxon's signed-rank test."""
    chances = np.ones(1)
    for rank in range(1, count + 1):
        chances = (np.pad(chances, (0, rank)) + np.pad(chances, (rank, 0))) / 2
    return int(np.searchsorted(2 * np.cumsum(chances), rate, "right"))


def time_ratio(times: Samples, baseline: Samples, processes: int = 1, comparisons: int = 1) -> Interval:
    """Return the ratio of two times. The samples are paired round by round, which cancels the machine's drift."""
    return Interval.of(np.asarray(times) / np.asarray(baseline), processes, comparisons, paired=True)


def verdict(ratio: Interval, smallest: float = SMALLEST_DIFFERENCE) -> str:
    if ratio.is_range:
        return TOO_FEW
    # One interval in twenty misses. `smallest` filters those out only if it is narrow, so a wide one needs a margin.
    is_noisy = ratio.high > ratio.low * (1 + NOISY_SPREAD)
    margin = (ratio.high / ratio.low) ** NOISY_MARGIN if is_noisy and ratio.low > 0 else 1
    if ratio.high * margin < 1 and ratio.median <= 1 - smallest:
        return FASTER
    if ratio.low > margin and ratio.median >= 1 + smallest:
        return SLOWER
    return TOO_NOISY if is_noisy else NO_DIFFERENCE


def spread(samples: Samples) -> float:
    """Return the interquartile range as a share of the median."""
    low, middle, high = np.quantile(samples, [0.25, 0.5, 0.75])
    return float((high - low) / middle) if middle else 0.0
