"""The tuning study on a measured table or log: strategies are compared against its optimum, with no device."""

import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.common.errors import InputError, RunError
from workbench.common.statistics import Interval
from workbench.common.tables import counted, number
from workbench.lab.search.minimizing import history_tables, workloads
from workbench.lab.search.options import SearchOptions
from workbench.lab.search.replay import Recording, mean_with_interval
from workbench.lab.search.resolving import resolve_strategy
from workbench.lab.timing.results import RESULT_COLUMNS
from workbench.lab.tuning import comparison
from workbench.reports.logs.reader import is_log, read_log
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import Common, Tuning
from workbench.studies.base import Study

__all__ = ["ReplayStudy", "is_log"]

COLD = "bayesian without history"
READ = {
    "model",
    "trials",
    "strategies",
    "repeats",
    "seed",
    "history",
    *SearchOptions.model_fields,
    *Common.model_fields,
}


class ReplayStudy(Study[Tuning]):
    _searches: tuple[pd.DataFrame, ...] = ()

    @functools.cached_property
    def _workloads(self) -> list[pd.DataFrame]:
        """The longest first, which is the one that is replayed."""
        if (log := read_log(self.parameters.model)).empty:
            raise InputError(f"model: {self.parameters.model} holds no records")
        return sorted(workloads(log), key=lambda part: -part.config.nunique())

    @functools.cached_property
    def recording(self) -> Recording:
        table = self._workloads[0]
        try:
            return Recording(table)
        except InputError as error:
            raise InputError(f"model: {self.parameters.model} cannot be replayed: {error}") from error

    def knob_table(self) -> pd.DataFrame:
        space, times = self.recording.space, self.recording.times
        best = space.configuration(min(times, key=lambda point: times[point] or np.inf))
        rows = [
            (name, len(values), ", ".join(map(str, values[:12])) + ", …" * (len(values) > 12), str(best[name]))
            for name, values in space.options.items()
        ]
        return pd.DataFrame(rows, columns=["knob", "options", "values", "optimum"])

    def search(self, extra_strategies: Mapping[str, Any] | None = None, live_plot: Any = None) -> pd.DataFrame:
        """Returns the trials. `extra_strategies` makes strategies, by name, to run beside the others."""
        given, extra_strategies = self.parameters, extra_strategies or {}
        history = history_tables([read_log(each) for each in given.history], self.recording.space)
        contenders = {str(name): (resolve_strategy(name, given), history) for name in given.strategies}
        if history:
            contenders[COLD] = resolve_strategy("bayesian", given), []
        if taken := set(extra_strategies) & set(contenders):
            raise InputError(f"extra_strategies: the name {taken.pop()!r} is taken")
        contenders |= {name: (resolve_strategy(each, given, name), []) for name, each in extra_strategies.items()}
        if not (contenders and given.trials):
            raise InputError("a replay needs at least one strategy and one trial")
        self._searches, total = (), given.repeats * len(contenders)
        for repeat in range(given.repeats):
            seed = int(np.random.SeedSequence([given.seed, repeat]).generate_state(1)[0])
            for name, (strategy, tables) in contenders.items():
                found = self.recording.replay(strategy.for_knobs(), given.trials, seed, tables)
                if found.empty:
                    raise InputError(f"strategy: {name} proposed nothing that the table holds")
                self._searches += (found.assign(strategy=name, repeat=repeat),)
                self.run.step(f"{name} {repeat}", len(self._searches), total, live_plot)
        self.run.save("trials", trials := self._trials.assign(evidence="recorded"))
        self.run.save("results", self._results())
        return trials

    @property
    def _trials(self) -> pd.DataFrame:
        if not self._searches:
            raise RunError("nothing has been replayed: run the cell with `search` first")
        table = pd.concat(self._searches, ignore_index=True)
        return table[list(dict.fromkeys(["strategy", "repeat", *table]))]

    def curves(self) -> pd.DataFrame:
        """The mean share of the optimum after each trial. A search that ended early keeps its last."""
        shares = self._trials.pivot_table("share", "trial", ["strategy", "repeat"], sort=False).ffill()
        rows = [
            (name, trial, *mean_with_interval(row))
            for name in shares.columns.unique("strategy")
            for trial, row in zip(shares.index, shares[name].to_numpy(), strict=True)
        ]
        return pd.DataFrame(rows, columns=["strategy", "trial", "share", "low", "high"])

    def search_table(self) -> pd.DataFrame:
        """Each search's best recorded time stands in `median_ms`, as a live search's fresh time does."""
        grouped = self._trials.assign(failed=lambda table: table.status != "ok").groupby(
            ["strategy", "repeat"], sort=False
        )
        columns = {"trials": ("trial", "size"), "failed": ("failed", "sum"), "elapsed_s": ("search_s", "sum")}
        return grouped.agg(**columns, median_ms=("latency_ms", "min"), share=("share", "max")).reset_index()

    def strategy_table(self) -> pd.DataFrame:
        return comparison.strategies(self.search_table(), self._trials.assign(latency_ms=self._trials.best_ms))

    def strategy_summary(self) -> pd.DataFrame:
        final = self.curves().groupby("strategy", sort=False).tail(1).sort_values("share", ascending=False)
        searches = self.search_table().groupby("strategy")
        spent = searches.agg(repeats=("repeat", "size"), trials=("trials", "median"), failed=("failed", "sum"))
        spent["search_ms_a_trial"] = 1e3 * searches.elapsed_s.sum() / searches.trials.sum()
        return final.drop(columns="trial").join(spent, "strategy").assign(evidence="recorded")

    def _results(self) -> pd.DataFrame:
        """A row for each strategy: the best time of its searches, from the luckiest seed to the unluckiest."""
        best = self.search_table().groupby("strategy", sort=False).median_ms
        table = best.agg(median_ms="median", low_ms="min", high_ms="max").rename_axis("variant").reset_index()
        first, is_timed = self._workloads[0].iloc[0], table.median_ms.notna()
        return table.assign(
            workload=first.workload,
            target=first.target if pd.notna(first.target) else Path(self.parameters.model).name,
            status=np.where(is_timed, "ok", "failed"),
            evidence=is_timed.map({True: "recorded"}),
            comment="low and high are the extremes over seeds",
        ).reindex(columns=RESULT_COLUMNS)

    def findings(self) -> Iterator[str]:
        given, fact, recording = self.parameters, self.run.fact, self.recording
        for place, row in enumerate(self.strategy_summary().itertuples()):
            share = number(row.share) if np.isnan(row.low) else Interval(row.share, row.low, row.high)
            after = f"After {counted(int(row.trials), 'trial')}, " * (not place)
            yield f"{after}{row.strategy} reaches {share}" + (" of the optimum's speed." if not place else ".")
        count = counted(fact("configurations", recording.space.size), "configuration")
        yield f"The table holds {count}, and the optimum takes {number(fact('optimum, ms', recording.optimum_ms))} ms."
        for row in self.strategy_table().query("verdict == 'faster'").itertuples():
            ratio = Interval(row.time_ratio, row.low, row.high)
            yield f"{row.strategy}'s best takes {ratio} times the time of {row.against}'s."
        if len(self._workloads) > 1:
            total = fact("workloads in the log", len(self._workloads))
            yield Caveat(f"Of the log's {total} workloads, only that with the most configurations was replayed.")
        sure = (
            "Brackets and bands give 95% intervals over seeds"
            if given.repeats >= 3
            else "Intervals need three `repeats`"
        )
        yield Caveat(f"Times are recorded: nothing ran on a device. {sure}.")
        if "evolutionary" in given.strategies:
            yield Caveat("Here, evolutionary is MetaSchedule's design run on the knobs: its own code needs TensorIR.")
        if ignored := [name for name in given.model_dump(exclude_defaults=True) if name not in READ]:
            yield Caveat(f"These parameters have no part in a replay: {', '.join(ignored)}.")
