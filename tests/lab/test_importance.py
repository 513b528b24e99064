import json
import math

import pandas as pd
import pytest

import workbench
from workbench import InputError

SPACE = {"block": [4, 8, 16, 32], "order": ["ij", "ji"], "idle": range(5), "tile": [(1, 8), (2, 4), (4, 2)]}


def time_ms(knobs):
    if knobs["idle"] == 4:
        return None
    return 2 ** abs(math.log2(knobs["block"] / 16)) * (1.5 if knobs["order"] == "ji" else 1)


@pytest.fixture(scope="module")
def trials():
    return workbench.minimize(time_ms, SPACE, 100, "random")


def test_the_planted_effects_are_found(trials):
    table = workbench.importance(trials)
    shares = table.groupby("knob", sort=False).importance.first()
    assert list(shares.index[:2]) == ["block", "order"] and shares[["idle", "tile"]].sum() < 0.02
    effects = table.set_index(["knob", "value"]).relative_time
    assert effects["block"].tolist() == pytest.approx([4, 2, 1, 2], rel=0.05)
    assert effects["order", "ji"] == pytest.approx(1.5, rel=0.05) and table.explained[0] > 0.9
    assert "Which decisions matter" in workbench.plot(table).title


def test_a_log_and_a_kernels_trials_give_the_same(trials, tmp_path):
    trials[["block", "order", "latency_ms"]].to_csv(tmp_path / "log.csv", index=False)
    configs = [json.dumps(each) for each in trials[["block", "order"]].to_dict("records")]
    own = trials[["trial", "latency_ms"]].assign(task="large", strategy="random", config=configs)
    both = pd.concat([own[:30].assign(task="small"), own])
    from_log, from_tasks = workbench.importance(workbench.read_log(tmp_path / "log.csv")), workbench.importance(both)
    pd.testing.assert_frame_equal(from_log.drop(columns="task"), from_tasks.drop(columns="task"))
    assert (from_tasks.task[0], workbench.importance(both, "small").task[0]) == ("large", "small")
    with pytest.raises(InputError, match="nearest is 'small'"):
        workbench.importance(both, "smal")


def test_an_ansor_log_has_knobs(tmp_path):
    def record(tile, unroll):
        steps = [["SP", 2, 0, 64, [tile, 2], 1], ["CA", 1, 2, 3], ["PR", 2, 0, f"auto_unroll_max_step${unroll}"]]
        return json.dumps({"i": [["key", "llvm"], [[], steps]], "r": [[1 / tile], 0, 1, 2], "v": "v0.6"}) + "\n"

    (path := tmp_path / "log.json").write_text("".join(record(2**a, 4**b) for a in range(4) for b in range(6)))
    log = workbench.read_log(path)
    assert json.loads(log.config[1]) == {"tile_1": [1, 2], "location_1": 3, "unroll_1": 4}
    assert workbench.importance(log).iloc[0][["knob", "importance"]].tolist() == ["tile_1", pytest.approx(1, abs=0.02)]


def test_noise_explains_nothing_and_few_trials_are_refused(trials):
    shuffled = trials.assign(latency_ms=trials.latency_ms.sample(frac=1, random_state=0).to_numpy())
    assert workbench.importance(shuffled).explained[0] < 0.1
    for bad in (trials[:5], trials[:0], trials.drop(columns="latency_ms"), None):
        with pytest.raises(InputError, match="trials: "):
            workbench.importance(bad)
