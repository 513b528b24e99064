"""The one rule by which a tuned schedule wins."""

import numpy as np
import pytest

from workbench.compiler.records.database import Record
from workbench.lab.tuning.selection import confirmed_winners

RECORDS = {"task": [Record(0, "cpu", seconds, f"trace {seconds}") for seconds in (1, 2, 3, 4)]}


@pytest.mark.parametrize(
    ("first", "second", "winner"),
    [
        ([0.9, 0.8, 1.2], [0.9], 2),
        ([0.9, 0.8, 1.2], [1.0], None),
        ([1.0, 1.0, 1.2], None, None),
        ([None, 1.1, 0.9], [0.9], 3),
    ],
)
def test_the_fastest_finalist_must_beat_the_default_twice(first, second, winner):
    default, stages = np.random.default_rng(0).uniform(1, 2, 9), iter([first, second])
    found = confirmed_winners(
        RECORDS, lambda _: {"task": [default, *(default * each if each else [] for each in next(stages))]}
    )
    assert [record.seconds for record in found.values()] == ([winner] if winner else [])
