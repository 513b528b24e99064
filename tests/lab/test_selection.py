"""The rules by which a tuned schedule wins."""

import numpy as np
import pytest

from workbench.compiler.records.database import Record
from workbench.lab.tuning.selection import confirmed_winners, retimed_leaders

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


def test_without_a_default_a_lucky_trial_loses_to_one_that_is_faster_when_timed_again():
    records = [Record(0, "cpu", seconds, f"trace {seconds}") for seconds in range(1, 65)]
    true_ms, drift, raced = {1: 9, 2: 8, 3: None, 4: 6, 5: 7, 6: 1}, np.random.default_rng(0).uniform(1, 2, 9), []

    def race(finalists):
        raced.append({name: [each.seconds for each in best] for name, best in finalists.items()})
        return {"task": [drift * ms if (ms := true_ms[each]) else [] for each in raced[0]["task"]]}

    searches = [{"task": records[:count], "failed": [Record(1, "cpu", None, "")]} for count in (64, 32, 15)]
    found = retimed_leaders(searches, race)
    assert [{name: record.seconds for name, record in each.items()} for each in found] == [
        {"task": n} for n in (4, 2, 1)
    ]
    assert raced == [{"task": [1, 2, 3, 4, 5]}]
