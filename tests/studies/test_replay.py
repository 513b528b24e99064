"""The tuning notebook on a measured table."""

import itertools

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from helpers import assert_report_holds, papermill

import workbench
from benchmarks import arena
from workbench.studies.replay import COLD, ReplayStudy


@pytest.fixture
def tables(tmp_path):
    table = pd.DataFrame(itertools.product(range(1, 17), range(1, 17)), columns=["x", "y"])
    for name, peak in (("blur-a.csv", 5), ("blur-b.csv.gz", 6)):
        times = (1 + (table.x - peak) ** 2 + (table.y - 11) ** 2).where(table.x * table.y < 200)
        table.assign(latency_ms=times).to_csv(tmp_path / name, index=False)
    return tmp_path / "blur-a.csv", tmp_path / "blur-b.csv.gz"


def test_the_notebook_compares_strategies_on_recorded_times(tables, tmp_path):
    given = {"model": tables[0], "history": tables[1], "trials": 8, "repeats": 4, "strategies": "bayesian,random"}
    flags = [each for pair in (given | {"out": "run", "minutes": 1}).items() for each in ("-p", *pair)]
    done = papermill("tuning", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    assert_report_holds(folder := tmp_path / "run")
    results, trials, summary = (
        pd.read_csv(folder / f"{name}.csv") for name in ("results", "trials", "strategy_summary")
    )
    assert set(results.evidence) == set(trials.evidence) == {"recorded"}
    assert len(trials.merge(pd.read_csv(tables[0]))) == len(trials) == 3 * 4 * 8
    shares = (1 / trials.groupby(["strategy", "repeat"]).latency_ms.min()).groupby("strategy").mean()
    assert summary.set_index("strategy").share.to_dict() == pytest.approx(shares.to_dict())
    assert shares["bayesian"] > max(shares[COLD], shares["random"])
    page = BeautifulSoup((folder / "report.html").read_text(), "html.parser")
    headings = " ".join(each.get_text() for each in page.select("h2"))
    assert "Replay" in headings and not any(live in headings for live in ("Latency", "The search", "Where the"))
    assert "A replay ignores these parameters: minutes." in page.get_text()


def test_a_users_strategy_is_replayed_afresh_for_each_seed(tables, open_run):
    class Diagonal(workbench.Strategy):
        step = 0

        def propose(self, count):
            self.step += 1
            return [(self.step, self.step)] * (self.step < 4)

    study = ReplayStudy(open_run("tuning", model=str(tables[0]), trials=6, repeats=2))
    trials = study.search({"diagonal": Diagonal()})
    assert trials[trials.strategy == "diagonal"].x.tolist() == [2, 3, 4] * 2
    assert study.curves().groupby("strategy").size().tolist() == [6, 6]


def test_a_log_without_knobs_is_refused(open_run, tmp_path):
    (path := tmp_path / "table.csv").write_text("trials,mean,median\n64,2,2\n")
    with pytest.raises(workbench.InputError, match="cannot be replayed: it holds no configuration"):
        ReplayStudy(open_run("tuning", model=str(path))).search()


def test_the_arena_gives_other_tuners_the_same_budget(tables):
    table = arena.one_table(tables[0], tables, ["random", "optuna", "genetic_algorithm"], seeds=1, trials=100)
    assert table.trials.tolist() == [100] * 3
    assert (table.at_10 <= table.at_100).all() and table.at_100.max() == 1
