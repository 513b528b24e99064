"""The tuning notebook's study. It calls the tuner, and times the result beside other runtimes."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from workbench.common.errors import InputError, RunError
from workbench.common.statistics import Interval, time_ratio
from workbench.compiler.backends.stock import StockBackend
from workbench.compiler.choices import DLIGHT_ROUTE
from workbench.compiler.records.file_names import ALL_TRIALS
from workbench.compiler.records.record_files import RecordSet, choose_records
from workbench.lab.profiling.profile import Profile
from workbench.lab.profiling.timelines import record_timelines
from workbench.lab.races.contenders import exported
from workbench.lab.races.peers import peer
from workbench.lab.races.race import race
from workbench.lab.search.history import read_history
from workbench.lab.search.resolving import resolve_strategy
from workbench.lab.timing.results import Measurement, ratios_to, results_table
from workbench.lab.tuning import comparison
from workbench.lab.tuning.algorithms import layer_times
from workbench.lab.tuning.loop import SearchSettings
from workbench.reports.parameters.declarations import Tuning
from workbench.runtime.targets import is_gpu
from workbench.studies import operator_alone, tuning_findings
from workbench.studies.base import ModelStudy, dtype_of

if TYPE_CHECKING:
    from workbench.lab.tuning.models import TuningResult

UNTUNED, ALGORITHMS_ALONE, TUNED = "untuned", "algorithms alone", "tuned"


@dataclass(frozen=True)
class _Measured:
    """The race and the profiles of one result of tuning."""

    result: "TuningResult"
    rows: dict[str, Measurement]
    table: pd.DataFrame
    profiles: dict[str, Profile]  # from untuned to tuned

    @property
    def start(self) -> str:
        """The variant that the search for schedules started from."""
        return list(self.profiles)[-2]

    def kernels(self, variant: str) -> pd.DataFrame:
        return self.profiles[variant].operators.set_index("kernel")


class TuningStudy(ModelStudy[Tuning]):
    _result: "TuningResult | None" = None
    _measured: _Measured | None = None

    @functools.cached_property
    def records(self) -> RecordSet:
        return choose_records(self.parameters.records, self.parameters.any_target, part=ALL_TRIALS)

    @property
    def result(self) -> "TuningResult":
        if self._result is None:
            raise RunError("there is no tuned program yet: run the cell with `tune` first")
        return self._result

    @property
    def measured(self) -> _Measured:
        if self._measured is None or self._measured.result is not self.result:
            raise RunError("the programs have not been timed since the last search: run the cell with `compare` first")
        return self._measured

    def tune(
        self, extra_strategies: Mapping[str, Any] | None = None, live_plot: Callable[[pd.DataFrame], Any] | None = None
    ) -> "TuningResult":
        """Tune the model, and export the program to `library/`. Calling it again resumes from the stored trials.

        `extra_strategies` are the user's own, by name. `live_plot` draws the convergence curves during the search.
        """
        given, search = self.parameters, self._search_settings(extra_strategies or {})
        source, settings = self.source, self.settings
        from workbench.lab.tuning.models import tune  # it imports PyTorch, which an error above should not wait for

        if given.space == "stock" and is_gpu(self.target):
            settings = replace(settings, algorithms=DLIGHT_ROUTE)
        elif given.space == "stock":
            settings = replace(settings, backend=StockBackend())

        def on_trial(curves: Callable[[], pd.DataFrame], text: str, done: int, total: int) -> None:
            self.run.step(text, done, total, (lambda: live_plot(curves())) if live_plot else None)

        folder = self.run.workspace
        self._result = tune(source, settings, search, self.spec, folder, self.scratch, self.run.progress, on_trial)
        self._result.program.export(folder / "library")
        return self._result

    def schedule_text(self, task: str) -> str:
        """Return the task's schedule as TVM's primitives. A search can change each `sample_*` line."""
        return "\n".join(self.result.tasks[task].design_spaces[0].trace.as_python())

    def compare(self) -> pd.DataFrame:
        """Check every program and runtime against the reference, and time them in turns. Returns the results table."""
        given, result, source = self.parameters, self.result, self.source
        stages = {UNTUNED: result.untuned, ALGORITHMS_ALONE: result.start, TUNED: self.run.folder / "library"}
        if result.start == result.untuned:
            del stages[ALGORITHMS_ALONE]
        programs = stages | {self._variant(search): folder for search, folder in result.leaders.items()}
        self.run.progress(f"Timing {', '.join([*programs, *given.peers])}")
        contenders = [exported(name, folder, given.dtype) for name, folder in programs.items()]
        peers = [peer(name, source, self.spec, self.scratch) for name in given.peers]
        rows = race([*contenders, *peers], source.inputs, source.expected, self.spec, given.rounds, given.flush_cache)
        table = results_table(rows.values(), source.name, self.device_name, self.dtype, result.plan.flops)
        table.loc[table.variant.isin(given.peers), "dtype"] = dtype_of(source)
        table = table.join(ratios_to(rows[TUNED], rows.values()))
        if failed := [rows[name] for name in stages if rows[name].status != "ok"]:
            self.run.save("results", table)
            raise RunError(f"the {failed[0].variant} program failed: {failed[0].comment}")
        self.run.progress("Profiling the untuned and the tuned program")
        timelines = record_timelines(list(stages.values()), given.rounds, spec=self.spec)
        profiles = {name: Profile(timeline, self.limits) for name, timeline in zip(stages, timelines, strict=True)}
        table = operator_alone.with_operator_times(table, profiles)
        self.run.save("results", table)
        self._measured = _Measured(result, rows, table, profiles)
        return table

    def profile(self) -> Profile:
        """Return the tuned program's profile."""
        return self.measured.profiles[TUNED]

    def gain_table(self) -> pd.DataFrame:
        """Return the time that each replaced algorithm and schedule saves."""
        default, chosen, measured = self.result.default_plan, self.result.plan.algorithms, self.measured
        untuned, start, tuned = (measured.profiles[name].timeline for name in (UNTUNED, measured.start, TUNED))
        changes: list[tuple[Any, ...]] = [
            ("algorithm", key, f"{choice.taken} → {chosen[key]}", *layer_times(default, key, [untuned, start]))
            for key, choice in default.choices.items()
            if default.in_order and chosen.get(key, choice.taken) != choice.taken
        ]
        changes += [
            ("schedule", name, TUNED, start.kernel_ms(name), tuned.kernel_ms(name)) for name in self.result.winners
        ]
        rows = []
        for *named, before, after in changes:
            saved = Interval.of(before - after)
            rows.append((*named, np.median(before), np.median(after), saved.median, saved.low, saved.high))
        columns = ["kind", "where", "change", "before_ms", "after_ms", "saved_ms", "low_ms", "high_ms"]
        return pd.DataFrame(rows, columns=columns).sort_values("saved_ms", ascending=False, ignore_index=True)

    def task_table(self) -> pd.DataFrame:
        before, after = self.measured.kernels(self.measured.start), self.measured.kernels(TUNED)
        table = before[["shapes", "calls"]].assign(
            untuned_ms=before.total_ms,
            tuned_ms=after.total_ms,
            gflops=after.gflops,
            schedule=after.schedule,
            trials=self.result.trials.groupby("task").size().reindex(before.index, fill_value=0),
            space=[self.result.tasks[name].space_size for name in before.index],
        )
        return table.rename_axis("task").reset_index()

    def curves(self) -> pd.DataFrame:
        """Return the convergence curves, scaled to the race's times and limited to the gains that were confirmed."""
        result, measured, flops = self.result, self.measured, self.result.plan.flops
        before, after = measured.kernels(measured.start), measured.kernels(TUNED)
        start_ms, from_default = measured.rows[measured.start].samples_ms, result.search.start_from_default
        scale = np.median(start_ms) / before.total_ms.sum()
        confirmed_ms = {
            name: (after if name in result.winners else before).total_ms[name] * scale for name in before.index
        }
        before = before.assign(total_ms=before.total_ms * scale)
        table = comparison.curves(result.trials, before, flops, result.baseline_ms, from_default, confirmed_ms)
        if measured.start == UNTUNED or not from_default:
            return table
        # Trial 0 is the untuned program, so that the curves show the algorithms' gain too.
        untuned_ms = np.median(start_ms) * time_ratio(measured.rows[UNTUNED].samples_ms, start_ms).median
        origins = table.drop_duplicates(["strategy", "repeat"]).assign(trial=0, elapsed_s=0.0, latency_ms=untuned_ms)
        return pd.concat([origins.assign(gflops=flops / untuned_ms / 1e6), table], ignore_index=True)

    def search_table(self) -> pd.DataFrame:
        samples = {each: self.measured.rows[self._variant(each)].samples_ms for each in self.result.search.searches}
        return comparison.searches(self.result.trials, samples)

    def strategy_table(self) -> pd.DataFrame:
        return comparison.strategies(self.search_table(), self.curves())

    def strategy_summary(self) -> pd.DataFrame:
        return comparison.summary(self.search_table(), self.strategy_table())

    def failure_table(self) -> pd.DataFrame:
        failed = self.result.trials.query("status != 'ok'").groupby(["strategy", "cause"], sort=False)
        return failed.agg(trials=("trial", "size"), first=("comment", "first")).reset_index()

    def findings(self) -> list[str]:
        return [
            *tuning_findings.of_programs(self.run, self.result, self.measured.table, self.gain_table(), self.profile()),
            *tuning_findings.of_searches(self.run, self.result, self.strategy_table(), self.search_table()),
        ]

    def _search_settings(self, extra_strategies: Mapping[str, Any]) -> SearchSettings:
        given = self.parameters
        if taken := set(extra_strategies) & {*given.strategies, *given.peers, UNTUNED, ALGORITHMS_ALONE, TUNED}:
            raise InputError(f"extra_strategies: the name {taken.pop()!r} is taken")
        strategies = [resolve_strategy(name, given) for name in given.strategies]
        strategies += [resolve_strategy(strategy, given, name) for name, strategy in extra_strategies.items()]
        if given.trials and not strategies:
            raise InputError("strategies: name at least one, or set trials to 0")
        return SearchSettings(
            strategies,
            given.trials,
            given.seed,
            given.minutes,
            given.repeats,
            start_from_default=given.start == "default",
            history=read_history(given.history),
            flush_cache=given.flush_cache,
            algorithms=given.algorithms,
            rounds=given.rounds,
        )

    def _variant(self, search: tuple[str, int]) -> str:
        """Name a search's program in the results. A single search's program is the tuned one."""
        if search not in self.result.leaders:
            return TUNED
        return "{} {}".format(*search) if self.parameters.repeats > 1 else search[0]
