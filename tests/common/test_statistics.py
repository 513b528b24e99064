"""Intervals and verdicts."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from workbench.common.statistics import Interval, time_ratio, verdict
from workbench.lab.tuning.comparison import _ratio_over_seeds


def test_verdicts_need_a_difference_that_is_significant_and_large():
    drift = np.random.default_rng(0).uniform(1, 1.4, 21)
    noise = np.random.default_rng(1).normal(1, 0.01, 21)
    assert [verdict(time_ratio(drift * noise * factor, drift)) for factor in (0.95, 0.99, 1.05)] == [
        "faster",
        "no difference",
        "slower",
    ]
    assert verdict(Interval(0.8, 0.6, 1.1)) == "too noisy to tell"
    assert verdict(time_ratio([1] * 5, [9] * 5)) == "too few rounds"
    assert verdict(time_ratio([1] * 6, [9] * 6)) == "faster"
    assert verdict(time_ratio([1] * 6, [9] * 6, comparisons=2)) == "too few rounds"


@pytest.mark.parametrize("rounds", [6, 9, 15, 40])
@pytest.mark.parametrize("comparisons", [1, 6])
def test_all_of_a_tables_intervals_cover_skewed_medians_95_percent_of_the_time(rounds, comparisons):
    tables = np.random.default_rng(rounds).lognormal(0, 0.5, (1000, comparisons, rounds))
    intervals = [[Interval.of(row, comparisons=comparisons) for row in table] for table in tables]
    misses = [any(not (each.is_range or each.low <= 1 <= each.high) for each in table) for table in intervals]
    assert np.mean(misses) <= 0.06


def test_intervals_allow_for_the_luck_of_a_process():
    draw = np.random.default_rng(0)
    races = draw.lognormal(0, 0.05, (500, 5, 1)) * draw.lognormal(0, 0.002, (500, 5, 8))

    def misses(processes):
        intervals = [Interval.of(race.ravel(), processes) for race in races]
        return np.mean([not each.low <= 1 <= each.high for each in intervals])

    assert misses(5) <= 0.06 and misses(1) > 0.2


@pytest.mark.parametrize("rounds", [6, 15, 40])
def test_a_ratios_interval_is_wilcoxons(rounds):
    times, baseline = np.random.default_rng(rounds).lognormal([[[0.05]], [[0]]], 0.1, (2, 200, rounds))
    found = [time_ratio(*pair) for pair in zip(times, baseline, strict=True)]
    different = scipy.stats.wilcoxon(np.log(times / baseline), axis=1, method="exact").pvalue <= 0.05
    # An interval is widened to hold its median, which now and then lies on the other side of 1.
    assert [each.low > 1 for each in found] == (different & [each.median > 1 for each in found]).tolist()


def test_equal_programs_on_a_noisy_machine_are_called_different_well_under_one_time_in_twenty():
    times = np.random.default_rng(0).lognormal(0, 0.3, (2000, 2, 15))
    assert np.mean([verdict(time_ratio(*pair)) in ("faster", "slower") for pair in times]) < 0.025


@pytest.mark.filterwarnings("error")
def test_a_ratio_over_seeds_has_the_paired_interval_also_where_every_seed_agrees():
    ours, other = np.random.default_rng(0).lognormal(size=(2, 6))
    paired = scipy.stats.ttest_rel(np.log(ours), np.log(other)).confidence_interval(0.975)
    found = _ratio_over_seeds(pd.Series(ours / other), 2)
    assert (found.low, found.high) == pytest.approx(tuple(np.exp(paired)))
    assert _ratio_over_seeds(pd.Series([0.5] * 4), 1).high == pytest.approx(0.5)
