"""The tuning notebook's study. It calls the tuner, and times the result beside other runtimes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from workbench.common.errors import InputError, RunError
from workbench.common.statistics import MIN_ROUNDS, SAME_PROGRAM, SMALLEST_DIFFERENCE, Interval, time_ratio
from workbench.common.tables import counted, number
from workbench.compiler.backends.stock import StockSpaceBackend
from workbench.compiler.choices import DLIGHT_ROUTE
from workbench.compiler.spaces.decisions import DecisionSpace
from workbench.lab.devices.finding import name_of
from workbench.lab.profiling.profile import Profile
from workbench.lab.profiling.timelines import profiled
from workbench.lab.races.peers import peer
from workbench.lab.races.race import exported, race
from workbench.lab.search.history import read_history, related
from workbench.lab.search.resolving import Search, resolve_strategy
from workbench.lab.tuning import comparison
from workbench.lab.tuning.loop import SearchSettings
from workbench.lab.tuning.selection import layer_times
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import Tuning
from workbench.runtime.manifest import read_manifest
from workbench.runtime.targets import is_gpu
from workbench.studies import results as shared
from workbench.studies.base import ModelStudy, SetBy
from workbench.studies.results import Rows
from workbench.studies.strategies import UNTUNED, Contest
from workbench.studies.wording import against, device, latency, named

if TYPE_CHECKING:
    from workbench.lab.tuning.models import Checkpoint, TuningResult

ALGORITHMS_ALONE, TUNED = "algorithms alone", "tuned"
SEARCH_PARAMETERS = {"trials", "seed", "minutes", "repeats", "shares", "flush_cache", "algorithms", "rounds"}
SEARCH_PARAMETERS |= {"checkpoints"}


def named_strategies(given: Tuning, extra: Mapping[str, Any], reserved: list[str]) -> list[Search]:
    """Return the strategies that the parameters name, and then the user's own, whose names must be new."""
    if taken := set(extra) & {*given.strategies, *reserved}:
        raise InputError(f"extra_strategies: the name {taken.pop()!r} is taken")
    built_in = [resolve_strategy(name, given) for name in given.strategies]
    return built_in + [resolve_strategy(strategy, given, name) for name, strategy in extra.items()]


class TuningStudy(ModelStudy[Tuning]):
    result = SetBy["TuningResult"]("tune")
    _rows = SetBy[Rows]("compare")
    _table = SetBy[pd.DataFrame]("compare")
    _checkpoint_ms = SetBy[dict["Checkpoint", float]]("compare")
    _profiles = SetBy[dict[str, Profile]]("compare")

    def tune(
        self, extra_strategies: Mapping[str, Any] | None = None, live_plot: Callable[..., Any] | None = None
    ) -> "TuningResult":
        """Tune the model, and export the program to `library/`. Calling it again resumes from the stored trials.

        `extra_strategies` are the user's own, by name. `live_plot` draws the convergence curves during the search.
        """
        given = self.parameters
        strategies = named_strategies(given, extra_strategies or {}, [*given.peers, UNTUNED, ALGORITHMS_ALONE, TUNED])
        if given.trials and not strategies:
            raise InputError("strategies: name at least one, or set trials to 0")
        options = given.model_dump(include=SEARCH_PARAMETERS)
        options["start_from_default"] = given.start == "default"
        search = SearchSettings(strategies, history=read_history(given.history), **options)
        source, settings = self.source, self.settings
        from workbench.lab.tuning.models import tune  # slow to import, so a bad parameter shows first

        if given.space == "stock" and is_gpu(settings.target):
            settings = replace(settings, algorithms=DLIGHT_ROUTE)
        elif given.space == "stock":
            settings = replace(settings, backend=StockSpaceBackend())

        def on_trial(curves: Callable[[], pd.DataFrame], text: str, done: int, total: int) -> None:
            self.run.step(text, done, total, live_plot and (lambda: live_plot(source.name, curves(), {})))

        folder = self.run.workspace
        self.result = tune(source, settings, search, self.spec, folder, self.scratch, self.run.progress, on_trial)
        self._rows = self._table = self._profiles = self._checkpoint_ms = None
        self.result.program.export(folder / "library", in_parts=True)
        return self.result

    def schedule_text(self, task: str) -> str:
        """Return the task's schedule as TVM's primitives. A search can change each `sample_*` line."""
        return "\n".join(self.result.tasks[task].design_spaces[0].trace.as_python())

    def compare(self) -> pd.DataFrame:
        """Check every program and runtime against the reference, and time them in turns. Returns the results table."""
        given, result, source = self.parameters, self.result, self.source
        start = {ALGORITHMS_ALONE: result.start} if result.start and result.start != result.untuned else {}
        stages = {UNTUNED: result.untuned, **start, TUNED: self.run.folder / "library"}
        programs = stages | {
            self._variant(end[:2]): result.checkpoints[end] for end in self._ends if end in result.checkpoints
        }
        self.run.progress(f"Timing {', '.join([*programs, *given.peers])}")
        contenders = [exported(name, folder, given.dtype) for name, folder in programs.items()]
        contenders = [profiled(each, stages[each.name]) if each.name in stages else each for each in contenders]
        peers = [peer(name, source, self.spec, self.scratch, given.dtype) for name in given.peers]
        rows = race([*contenders, *peers], source.inputs, source.expected, self.spec, given.rounds, given.flush_cache)
        table = shared.race_table(rows, TUNED, source, name_of(self.spec), given.dtype, result.plan.flops)
        if failed := [rows[name] for name in stages if rows[name].status != "ok"]:
            self.run.save("results", table)
            raise RunError(f"the {failed[0].variant} program failed: {failed[0].comment}")
        self._checkpoint_ms = self._time_checkpoints(rows)
        self._rows, self._profiles = rows, shared.profiles_of(rows, stages, self.limits)
        executed = table.variant.map({name: read_manifest(path).executed_flops for name, path in programs.items()})
        table = table.assign(executed_gflops=executed / table.median_ms / 1e6)
        self._table = shared.with_operator_times(table, self._profiles)
        self.run.save("results", self._table)
        return self._table

    def _time_checkpoints(self, rows: Rows) -> dict["Checkpoint", float]:
        """Time each repeat's earlier checkpoints beside the tuned program, which puts them on the scale of `rows`."""
        given, source, tuned_ms = self.parameters, self.source, np.median(rows[TUNED].samples_ms)

        def scaled(times: Rows, name: str) -> float:
            if times[name].status != "ok":
                return np.nan
            return float(tuned_ms * time_ratio(times[name].samples_ms, times[TUNED].samples_ms).median)

        medians = {name: float(np.median(row.samples_ms)) for name, row in rows.items() if row.status == "ok"}
        found = {end: medians.get(self._variant(end[:2]), np.nan) for end in self._ends}  # as in the results
        for repeat in range(given.repeats):  # one at a time, since every program holds the weights
            earlier = {
                mark: path for mark, path in self.result.checkpoints.items() if mark not in found and mark[1] == repeat
            }
            if earlier:
                self.run.progress(f"Timing the model at {counted(len(earlier), 'earlier checkpoint')}")
                programs = {TUNED: self.run.folder / "library"} | {str(mark): path for mark, path in earlier.items()}
                contenders = [exported(name, folder, given.dtype) for name, folder in programs.items()]
                rounds = min(given.rounds, 2 * MIN_ROUNDS)
                times = race(contenders, source.inputs, source.expected, self.spec, rounds, given.flush_cache)
                found |= {mark: scaled(times, str(mark)) for mark in earlier}
        return found

    def profile(self) -> Profile:
        """Return the tuned program's profile."""
        return self._profiles[TUNED]

    def gain_table(self) -> pd.DataFrame:
        """Return the time that each replaced algorithm and schedule saves."""
        default, chosen = self.result.default_plan, self.result.plan.algorithms
        untuned, start, tuned = (self._profiles[name].timeline for name in (UNTUNED, self._start, TUNED))
        changes: list[tuple[Any, ...]] = [
            ("algorithm", key, f"{choice.taken} → {chosen[key]}", *layer_times(default, key, [untuned, start]))
            for key, choice in default.choices.items()
            if default.in_order and chosen.get(key, choice.taken) != choice.taken
        ]
        changes += [
            ("schedule", name, TUNED, start.kernel_ms(name), tuned.kernel_ms(name))
            for name in self.result.winners
            if self.result.start
        ]
        rows = []
        for *labels, before, after in changes:
            saved = Interval.of(before - after)
            rows.append((*labels, np.median(before), np.median(after), saved.median, saved.low, saved.high, len(after)))
        columns = ["kind", "where", "change", "before_ms", "after_ms", "saved_ms", "low_ms", "high_ms", "rounds"]
        return pd.DataFrame(rows, columns=columns).sort_values("saved_ms", ascending=False, ignore_index=True)

    def task_table(self) -> pd.DataFrame:
        after = self._kernels(TUNED)
        table = after[["shapes", "calls"]].assign(
            untuned_ms=self._kernels(self._start).total_ms if self.result.start else np.nan,
            tuned_ms=after.total_ms,
            gflops=after.gflops,
            schedule=after.schedule,
            trials=self.result.trials.groupby("task").size().reindex(after.index, fill_value=0),
            space=[self.result.tasks[name].space_size for name in after.index],
        )
        return table.rename_axis("task").reset_index()

    def contest(self) -> Contest:
        """Return each search's curve, with the times that were measured on whole models."""
        result, lines = self.result, self._table.set_index("variant").median_ms
        # One profile says what each kernel's trials mean in the model: the default schedules', or else the winners'.
        variant, alone_ms = self._start, result.baseline_ms
        if not result.start:
            variant, alone_ms = TUNED, {name: 1e3 * (each.seconds or 0) for name, each in result.winners.items()}
        kernels = self._kernels(variant)[["calls", "total_ms"]]
        kernels["total_ms"] *= lines[variant] / kernels.total_ms.sum()  # a call's overhead is spread over them
        curves = comparison.curves(result.trials, kernels, alone_ms, result.search.start_from_default)
        marks = curves[[*comparison.SEARCH, "trial"]].itertuples(index=False, name=None)
        curves["measured_ms"] = np.array([self._checkpoint_ms.get(mark, np.nan) for mark in marks], float)
        return Contest(self.source.name, curves, lines[[UNTUNED, *self.parameters.peers]].dropna().to_dict())

    def search_table(self) -> pd.DataFrame:
        rows = {each: self._rows.get(self._variant(each)) for each in self.result.search.searches}
        return comparison.searches(
            self.result.trials, {each: row.samples_ms if row else [] for each, row in rows.items()}
        )

    def failure_table(self) -> pd.DataFrame:
        failed = self.result.trials.query("status != 'ok'").groupby(["strategy", "cause"], sort=False)
        return failed.agg(trials=("trial", "size"), first=("comment", "first")).reset_index()

    def findings(self) -> list[str]:
        """The answer gives the time, what search added, and the best strategy or else the fastest other runtime."""
        fact, table = self.run.fact, self._table.set_index("variant", drop=False)
        tuned, untuned = table.loc[TUNED], table.loc[UNTUNED]
        how = "After tuning" if self.result.start else "After tuning in TVM's own search space"
        time = f"{how}, {tuned.workload} takes {latency(tuned)} on {device(tuned.target, fact)}."
        gain = against(untuned, "That", "the workbench's untuned program", fact)
        if untuned.verdict == SAME_PROGRAM:
            gain = "The search found nothing better than the workbench's defaults."
        peers = table[table.index.isin(self.parameters.peers)].dropna(subset="ratio").sort_values("ratio")
        rivals = [against(row, "the tuned program", named(name), fact) for name, row in peers.iterrows()]
        others = [*self.contest().findings(fact), *rivals]
        third = next((each for each in others if not isinstance(each, Caveat)), "")
        others = [each for each in others if each != third]
        return [f"{time} {gain} {third}".strip(), *others, *self._program_findings(table), *self._search_findings()]

    def _program_findings(self, table: pd.DataFrame) -> Iterator[str]:
        result, gains, fact, tuned = self.result, self.gain_table(), self.run.fact, table.loc[TUNED]
        yield from shared.operator_findings(table, TUNED)
        if len(result.search.searches) > 1 and self.parameters.trials:
            yield "The tuned program takes each kernel from the search that did best on it, so it can beat them all."
        changed, tasks = fact("schedules replaced", len(result.winners)), fact("kernels", len(result.tasks))
        replaced = f"Tuning gave {changed} of the {counted(tasks, 'kernel')} a new schedule"
        searched = sum(len(each.algorithms) > 1 for each in result.default_plan.choices.values())
        if choices := fact("choices of algorithm", searched):
            switched = fact("algorithms replaced", int((gains.kind == "algorithm").sum()))
            replaced += f", and changed {switched} of the {counted(choices, 'choice')} of algorithm"
        if result.start:
            yield f"{replaced}."
        for row in gains[gains.low_ms > 0].head(1).itertuples():
            saved = f"{number(row.saved_ms)} ms ({number(row.low_ms)} to {number(row.high_ms)})"
            what = f"schedule for the kernel {row.where}"
            if row.kind == "algorithm":
                shapes = row.where.partition(" ")[2].partition(" -> ")[0]
                what = f"algorithm ({row.change}) for the layers whose inputs are {shapes}"
            yield f"The change that helps most saves {saved}. It is a new {what}."
        yield self._speed_finding(tuned)
        yield f"Its output matches the reference, with a relative error of {tuned.error:.1g}."
        yield from shared.overhead_findings(self.profile(), tuned, fact)
        yield from shared.problem_findings(table)
        yield from shared.precision_findings(table, tuned["dtype"])

    def _speed_finding(self, tuned: pd.Series) -> str:
        """Only the multiplications that the CPU really does are set against its peak."""
        fact, limits, said = self.run.fact, self.limits, f"The tuned program reaches {number(tuned.gflops)} GFLOPS."
        if (saved := 1 - tuned.executed_gflops / (tuned.gflops or np.nan)) > SMALLEST_DIFFERENCE:
            said += (
                f" Winograd's and Strassen's algorithms skip {fact('share of multiplications skipped', saved):.0%} of "
                f"the multiplications in that count, so the CPU really does {number(tuned.executed_gflops)} GFLOPS."
            )
        if np.isnan(limits.highest):
            return said
        kind = f" in {limits.narrow_type}" if limits.highest > limits.peak_gflops else ""
        peak = f"the CPU's peak{kind} of {number(fact(f'peak{kind}, GFLOPS', limits.highest))} GFLOPS"
        if (share := tuned.executed_gflops / limits.highest) > 1:
            return f"{said} That is above {peak}, so the machine was slower while the peak was measured."
        return f"{said} That is {fact('share of the peak', share):.0%} of {peak}."

    def _search_findings(self) -> Iterator[str]:
        result, trials, search, fact = self.result, self.result.trials, self.result.search, self.run.fact
        yield from result.notes
        if len(shares := self._kernels(TUNED).share.drop(trials.task.unique())):
            count, share = fact("kernels without trials", len(shares)), fact("their share of the time", shares.sum())
            yield f"The search tried nothing for {counted(count, 'kernel')}, with {share:.0%} of the program's time."
        if failed := (trials.status != "ok").sum():
            yield f"{fact('failed trials', failed)} of {counted(fact('trials', len(trials)), 'trial')} failed."
        if (fewest := min(self.search_table().trials, default=0)) < search.trials:
            timed_out = search.minutes and trials.elapsed_s.max() >= search.minutes * 60 * 0.9
            reason = "its time ran out" if timed_out else "the strategy had no new program to try"
            asked = fact("trials asked for", search.trials)
            yield f"A search ended early, after {fact('trials made', fewest)} of {asked} trials, because {reason}."
        if earlier := sum(map(len, result.earlier.values())):
            yield f"The search was seeded with {counted(fact('earlier records', earlier), 'earlier record')}."
        if self.parameters.history:
            spaces = [DecisionSpace(result.tasks[name].design_spaces) for name in trials.task.unique()]
            known = fact("tasks with history", sum(bool(related(each, search.history)) for each in spaces))
            searched = counted(fact("tasks searched", len(spaces)), "task")
            yield f"The history holds trials of related kernels for {known} of the {searched} that were searched."

    @property
    def _start(self) -> str:
        """The variant that the search for schedules started from."""
        return ALGORITHMS_ALONE if ALGORITHMS_ALONE in self._rows else UNTUNED

    @property
    def _ends(self) -> list["Checkpoint"]:
        last = self.result.trials.groupby(comparison.SEARCH, sort=False).trial.max()
        return [(*search, int(last[search])) for search in self.result.search.searches if search in last.index]

    def _kernels(self, variant: str) -> pd.DataFrame:
        return self._profiles[variant].operators.set_index("kernel")

    def _variant(self, search: tuple[str, int]) -> str:
        """Name a search's program in the results. A single search's program is the tuned one."""
        if len(self.result.search.searches) == 1 or not self.parameters.trials:
            return TUNED
        return "{} {}".format(*search) if self.parameters.repeats > 1 else search[0]
