"""How findings word a ratio."""

from types import SimpleNamespace

import pytest

from workbench.studies.results import compared


@pytest.mark.parametrize(
    ("ratios", "verdict", "words"),
    [
        ((0.05, 0.04, 0.1), "faster", "is 20 (10 to 25) times as fast as ours"),
        ((3, 2, 4), "slower", "takes 3 (2 to 4) times as long as ours"),
        ((1, 0.5, 2), "too noisy to tell", "as long as ours, but the timings are too noisy to tell them apart"),
        ((1, 1, 1), "same program", "is the same program as ours"),
    ],
)
def test_a_faster_variant_is_given_as_a_speed_up_whose_figures_are_recorded(ratios, verdict, words):
    row = SimpleNamespace(variant="theirs", ratio=ratios[0], ratio_low=ratios[1], ratio_high=ratios[2], verdict=verdict)
    facts = {}
    assert compared(row, "ours", facts.setdefault).endswith(words)
    assert sorted(facts.values()) == ([10, 20, 25] if verdict == "faster" else [])
