"""The tuning study on a measured table or log: strategies are compared against its optimum, with no device."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.common.errors import InputError
from workbench.common.tables import counted, number
from workbench.lab.search.minimizing import Recording, history_tables, mean_with_interval, workloads
from workbench.lab.search.options import SearchOptions
from workbench.lab.search.resolving import resolve_strategy
from workbench.lab.timing.results import RESULT_COLUMNS
from workbench.lab.tuning import comparison
from workbench.reports.logs.reader import is_log, read_log
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import Common, Tuning
from workbench.studies.base import SetBy, Study
from workbench.studies.tuning import named_strategies

__all__ = ["ReplayStudy", "is_log"]

COLD = "bayesian without history"
USED_PARAMETERS = {"model", "trials", "strategies", "repeats", "seed", "history"}
USED_PARAMETERS |= {*SearchOptions.model_fields, *Common.model_fields}


class ReplayStudy(Study[Tuning]):
    _trials = SetBy[pd.DataFrame]("search")

    @functools.cached_property
    def _workloads(self) -> list[pd.DataFrame]:
        """The log's workloads. The first has the most configurations, and is the one that is replayed."""
        if (log := read_log(self.parameters.model)).empty:
            raise InputError(f"model: {self.parameters.model} holds no records")
        return sorted(workloads(log), key=lambda part: -part.config.nunique())

    @functools.cached_property
    def recording(self) -> Recording:
        table = self._workloads[0]  # its own errors already name the file
        try:
            return Recording(table)
        except InputError as error:
            raise InputError(f"model: {self.parameters.model} cannot be replayed: {error}") from error

    def knob_table(self) -> pd.DataFrame:
        space, times = self.recording.space, self.recording.times
        best = space.configuration(min(times, key=lambda point: times[point] or np.inf))
        rows = []
        for name, values in space.options.items():
            shown = [*values[:12], "…"] if len(values) > 12 else values
            rows.append((name, len(values), ", ".join(map(str, shown)), str(best[name])))
        return pd.DataFrame(rows, columns=["knob", "options", "values", "optimum"])

    def search(self, extra_strategies: Mapping[str, Any] | None = None, live_plot: Any = None) -> pd.DataFrame:
        """Replay every strategy, including a user's own in `extra_strategies`, and return the trials."""
        given = self.parameters
        history = history_tables([read_log(each) for each in given.history], self.recording.space)
        contenders = named_strategies(given, extra_strategies or {}, [COLD])
        if history:
            contenders.append(resolve_strategy("bayesian", given, COLD))
        if not (contenders and given.trials):
            raise InputError("a replay needs at least one strategy and one trial")
        trials, searches = pd.DataFrame(), list(itertools.product(range(given.repeats), contenders))
        for done, (repeat, strategy) in enumerate(searches, start=1):
            seed = int(np.random.SeedSequence([given.seed, repeat]).generate_state(1)[0])
            name, tables = strategy.name, history if strategy.name in given.strategies else []
            found = self.recording.replay(strategy.for_knobs(), given.trials, seed, tables)
            if found.empty:
                raise InputError(f"strategy: {name} proposed nothing that the table holds")
            self._trials = trials = pd.concat([trials, found.assign(strategy=name, repeat=repeat)], ignore_index=True)
            self.run.step(f"{name} {repeat}", done, len(searches), live_plot)
        trials = trials[list(dict.fromkeys(["strategy", "repeat", *trials]))].assign(evidence="recorded")
        self.run.save("trials", trials)
        self.run.save("results", self._results())
        return trials

    def curves(self) -> pd.DataFrame:
        """Return the mean share of the optimum's speed after each trial. A search that ended keeps its last share."""
        shares = self._trials.pivot_table("share", "trial", ["strategy", "repeat"], sort=False).ffill()
        rows = [
            (name, trial, *mean_with_interval(row))
            for name in shares.columns.unique("strategy")
            for trial, row in zip(shares.index, shares[name].to_numpy(), strict=True)
        ]
        return pd.DataFrame(rows, columns=["strategy", "trial", "share", "low", "high"])

    def search_table(self) -> pd.DataFrame:
        """Return a row for each search, with its best recorded time in `median_ms`."""
        trials = self._trials
        grouped = trials.assign(failed=trials.status != "ok").groupby(["strategy", "repeat"], sort=False)
        columns = {"trials": ("trial", "size"), "failed": ("failed", "sum"), "elapsed_s": ("search_s", "sum")}
        return grouped.agg(**columns, median_ms=("latency_ms", "min"), share=("share", "max")).reset_index()

    def strategy_table(self) -> pd.DataFrame:
        trials = self._trials.assign(elapsed_s=self._trials.groupby(comparison.SEARCH).search_s.cumsum())
        curves = trials.assign(latency_ms=trials.best_ms, measured_ms=trials.best_ms).dropna(subset="best_ms")
        return comparison.strategies(curves).drop(columns="minutes_to_match")

    def strategy_summary(self) -> pd.DataFrame:
        final = self.curves().groupby("strategy", sort=False).tail(1).sort_values("share", ascending=False)
        searches = self.search_table().groupby("strategy")
        spent = searches.agg(repeats=("repeat", "size"), trials=("trials", "median"), failed=("failed", "sum"))
        spent["search_ms_a_trial"] = 1e3 * searches.elapsed_s.sum() / searches.trials.sum()
        return final.drop(columns="trial").join(spent, "strategy").assign(evidence="recorded")

    def _results(self) -> pd.DataFrame:
        """Return a row for each strategy, with the median, lowest and highest of its searches' best times."""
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
        reached = []
        for row in self.strategy_summary().itertuples():
            ends = "" if np.isnan(row.low) else f" ({row.low:.1%} to {row.high:.1%})"
            trials = counted(int(row.trials), "trial")
            reached.append(
                f"After {trials}, {row.strategy} search reaches {row.share:.1%} of the optimum's speed{ends}."
            )
        yield from (" ".join(reached[:3]), *reached[3:])
        count = counted(fact("configurations", recording.space.size), "configuration")
        yield f"The table holds {count}, and the optimum takes {number(fact('optimum, ms', recording.optimum_ms))} ms."
        for row in self.strategy_table().query("verdict == 'faster'").itertuples():
            gain = fact(f"speed-up of {row.strategy} over {row.against}", 1 / row.time_ratio)
            yield f"What {row.strategy} finds is {number(gain)} times as fast as what {row.against} finds."
        if len(self._workloads) > 1:
            total = fact("workloads in the log", len(self._workloads))
            yield Caveat(f"Of the log's {total} workloads, only that with the most configurations was replayed.")
        sure = "Intervals are 95% intervals over seeds" if given.repeats >= 3 else "Intervals need three repeats"
        yield Caveat(f"The times come from the table, and nothing ran on a device. {sure}.")
        if any(name.startswith("evolutionary") for name in given.strategies):
            yield Caveat("MetaSchedule's search needs TensorIR, so evolutionary here is our version of it on knobs.")
        if ignored := [name for name in given.model_dump(exclude_defaults=True) if name not in USED_PARAMETERS]:
            yield Caveat(f"A replay ignores these parameters: {', '.join(ignored)}.")
