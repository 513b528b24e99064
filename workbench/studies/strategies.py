"""Words and tabulates the comparison of search strategies, for one run or for the runs of a sweep."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.common.statistics import MIN_ROUNDS, TOO_NOISY, Interval
from workbench.common.tables import as_text, number, read_table
from workbench.lab.search.options import STRATEGY_PARAMETERS
from workbench.lab.tuning import comparison
from workbench.reports.pages.certainty import Caveat
from workbench.reports.runs.record import RunRecord
from workbench.studies.wording import Fact, in_times

UNTUNED, BASELINE = "untuned", "evolutionary"
_OTHERS_THAT_MAY_DIFFER = {"seed", "repeats", "checkpoints", "peers", "rounds", "tag"}
DOUBTS = {TOO_NOISY: "it takes more seeds to be sure", comparison.TOO_FEW_SEEDS: "it takes three seeds to be sure"}


class Contest(NamedTuple):
    """The searches of one model. `lines` has the milliseconds of the programs that no search made."""

    model: str
    curves: pd.DataFrame
    lines: Mapping[str, float]

    @property
    def pairs(self) -> pd.DataFrame:
        return comparison.strategies(self.curves)

    @property
    def baseline(self) -> str:
        names = list(comparison.finals(self.curves).strategy)
        return BASELINE if BASELINE in names or not names else names[-1]

    def summary(self) -> pd.DataFrame:
        """Return a row for each strategy, to be read or printed. It has medians over the seeds, the fastest first."""
        ends = comparison.finals(self.curves).groupby("strategy")[["measured_ms", "trial", "elapsed_s"]].median()
        ends = ends.sort_values("measured_ms")
        against = self.pairs[self.pairs.against == self.baseline].set_index("strategy", drop=False)
        table = {
            "Strategy": ends.index,
            "Trials": ends.trial,
            "Minutes": ends.elapsed_s / 60,
            "Latency, ms": ends.measured_ms,
            f"Time over {self.baseline}'s": pd.Series({row.strategy: _ratio(row) for row in against.itertuples()}),
            "Verdict": against.verdict,
            "Trials to match it": pd.Series({row.strategy: _needed(row) for row in against.itertuples()}),
        }
        return pd.DataFrame(table, index=ends.index).reset_index(drop=True)

    def checkpoints(self) -> pd.DataFrame:
        """Return each time that was measured on a whole model, beside the estimate from its kernels."""
        rows = self.curves.dropna(subset="measured_ms")
        table = {
            "Strategy": rows.strategy,
            "Repeat": rows["repeat"],
            "Trials": rows.trial,
            "Estimated, ms": rows.latency_ms,
            "Measured, ms": rows.measured_ms,
            "Estimated over measured": rows.latency_ms / rows.measured_ms,
        }
        return pd.DataFrame(table)

    def findings(self, fact: Fact) -> Iterator[str]:
        """Yield two findings for each strategy: how its program compares with the baseline's, and how soon."""
        pairs, other = self.pairs[self.pairs.against == self.baseline], f"the one from {self.baseline} search"
        starts = self.curves.groupby("strategy").trial.min()
        for row in pairs.sort_values("time_ratio").itertuples():
            ours, ratio = (
                f"the {self.model} program from {row.strategy} search",
                Interval(row.time_ratio, row.low, row.high),
            )
            said = in_times(ours, ratio, row.verdict, other, fact, DOUBTS.get(row.verdict, ""))
            if row.verdict == TOO_NOISY:
                said += f" It won with {fact('seeds won', row.seeds_won)} of the {fact('seeds', row.seeds)} seeds."
            yield said
            yield _matching(row, self.model, starts[row.strategy], fact)
        if len(errors := self.checkpoints()["Estimated over measured"]):
            worst = fact(f"largest error of the curves of {self.model}", (errors - 1).abs().max())
            yield Caveat(
                f"The curves of {self.model} are estimated from its kernels. "
                f"Where the whole model was timed, they are off by at most {worst:.1%}."
            )
        if pairs.seeds.between(comparison.MIN_REPEATS, MIN_ROUNDS - 1).any():
            yield Caveat("There are few seeds, so the brackets after a number of trials give the least and the most.")


def _ratio(row: Any) -> str:
    return number(row.time_ratio) if np.isnan(row.low) else str(Interval(row.time_ratio, row.low, row.high))


def _needed(row: Any) -> str:
    def text(trials: float) -> str:
        return f"{trials:,.0f}" if np.isfinite(trials) else "never"

    if np.isnan(row.trials_to_match):
        return "cannot tell"
    if not row.trials_low < row.trials_high:  # there are too few seeds, or they all agree
        return text(row.trials_to_match)
    return f"{text(row.trials_to_match)} ({text(row.trials_low)} to {text(row.trials_high)})"


def _matching(row: Any, model: str, start: int, fact: Fact) -> str:
    """Say when a strategy matched another. Its curve begins at trial `start`, so it cannot match any sooner."""
    ours, goal = f"On {model}, {row.strategy} search", f"the time at which {row.against} search ends"
    if np.isnan(row.trials_to_match):
        return f"On {model}, {row.against} search gains too little to ask how soon {row.strategy} search matches it."
    if np.isinf(row.trials_to_match):
        return f"{ours} does not reach {goal}{', with most seeds' * bool(np.isfinite(row.trials_low))}."
    count, _, ends = _needed(row).partition(" ")
    fact(
        f"trials that {row.strategy} needs on {model}",
        Interval(*np.round([row.trials_to_match, row.trials_low, row.trials_high])),
    )
    at_once = " That is as soon as every kernel has a schedule." * bool(0 < start == row.trials_to_match)
    return f"{ours} needs {f'{count} trials {ends}'.strip()} to reach {goal}.{at_once}"


def pooled(runs: Mapping[Path, RunRecord]) -> list[tuple[Contest, list[Path]]]:
    """Join the tuning runs that differ only in their seeds and strategies. Returns each contest with its runs."""
    groups: dict[str, dict[Path, RunRecord]] = {}
    for folder, record in runs.items():
        if (record.notebook, record.status) == ("tuning", "complete") and len(read_table(folder / "curves.csv")):
            ignored = STRATEGY_PARAMETERS | _OTHERS_THAT_MAY_DIFFER
            subject = {name: value for name, value in record.parameters.items() if name not in ignored}
            groups.setdefault(as_text(subject), {})[folder] = record
    contests = [(_joined(group), list(group)) for group in groups.values()]
    return [each for each in contests if len(each[0].pairs)]


def _joined(runs: Mapping[Path, RunRecord]) -> Contest:
    """Each run was timed at its own moment, so all are scaled until their untuned programs take the same time."""
    results = {folder: read_table(folder / "results.csv").set_index("variant").median_ms for folder in runs}
    untuned = float(np.median([each[UNTUNED] for each in results.values()]))
    options = pd.DataFrame([record.parameters for record in runs.values()], index=list(runs)).map(as_text)
    options = options[[name for name in sorted(STRATEGY_PARAMETERS - {"strategies"}) if options[name].nunique() > 1]]
    parts, lines = [], []
    for number_, (folder, record) in enumerate(runs.items()):
        curves, scale = read_table(folder / "curves.csv"), untuned / results[folder][UNTUNED]
        curves[["latency_ms", "measured_ms"]] *= scale
        curves["strategy"] = curves.strategy.astype(str) + "".join(
            f", {name} {value}" for name, value in options.loc[folder].items()
        )
        seed = f"{record.parameters['seed']} on {record.machine.get('cpu')}, {record.target}"
        parts.append(curves.assign(run=number_, seed=seed))
        lines.append(scale * results[folder].reindex([UNTUNED, *record.parameters["peers"]]))
    curves = pd.concat(parts, ignore_index=True)
    # Searches are paired if they have one seed and one kind of machine. A seed that was run again is a new pair.
    again = curves.groupby(["strategy", "seed", "repeat"]).run.rank(method="dense")
    curves["repeat"] = curves.groupby(["seed", "repeat", again], sort=False).ngroup()
    model = Path(next(iter(runs.values())).parameters["model"]).name
    return Contest(
        model, curves.drop(columns=["run", "seed"]), pd.concat(lines, axis=1).median(axis=1).dropna().to_dict()
    )
