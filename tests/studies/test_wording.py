"""How findings word a ratio."""

import random
import re

import pytest

from workbench.common.statistics import Interval, verdict
from workbench.common.tables import number
from workbench.studies.wording import in_times, listing


@pytest.mark.parametrize(
    ("ratio", "outcome", "words"),
    [
        ((0.05, 0.04, 0.1), "faster", "is 20 times as fast as ours (10 to 25)."),
        ((8.1, 8, 9), "slower", "is 8.10 times as slow as ours (8 to 9)."),
        ((1.01, 0.99, 1.02), "no difference", "is about as fast as ours."),
        (
            (0.5, 0.2, 2),
            "too noisy to tell",
            "seems 2 times as fast as ours, but the timings are too noisy to be sure.",
        ),
        ((1, 1, 1), "same program", "is the same program as ours."),
    ],
)
def test_a_ratio_in_plain_words(ratio, outcome, words):
    assert in_times("the other", Interval(*ratio), outcome, "ours", lambda *_: None) == f"The other {words}"


def test_a_factor_is_never_below_one_and_each_number_is_recorded():
    draw = random.Random(0)
    for _ in range(300):
        median, width, facts = draw.lognormvariate(0, draw.choice([0.02, 2])), 1 + draw.expovariate(10), {}
        ratio = Interval(median, median / width, median * width)
        said = in_times("a", ratio, verdict(ratio), "b", facts.setdefault)
        recorded = [number(end) for each in facts.values() for end in (each.median, each.low, each.high)]
        assert (figures := re.findall(r"\d[\d,]*(?:\.\d+)?", said)) == recorded[: len(figures)]
        assert not figures or (float(figures[0].replace(",", "")) >= 1 and ("fast" in said) == (median < 1))


def test_words_are_listed_as_in_a_sentence():
    assert [listing("abc"[:count]) for count in range(4)] == ["", "a", "a and b", "a, b and c"]
