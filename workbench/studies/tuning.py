"""The tuning study: search, keep what proves faster, and time the result beside other runtimes."""

import contextlib
import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tvm.s_tir import meta_schedule as ms

from workbench.common.errors import InputError, RunError
from workbench.common.files import whole_lines, write_atomically
from workbench.common.operator_names import is_operator_name
from workbench.common.statistics import MIN_ROUNDS, time_ratio
from workbench.compiler.build import build
from workbench.compiler.choices import FIRST_RELEASE
from workbench.compiler.kernels.cpu.elementwise import COPY
from workbench.compiler.network import Network
from workbench.compiler.plan import Plan
from workbench.compiler.planning import make_plan, make_stock_plan
from workbench.compiler.records.algorithms import by_choice, read_algorithms, write_algorithms
from workbench.compiler.records.database import Record, fastest, write_records
from workbench.compiler.records.file_names import ALL_TRIALS, RECORDS, WINNERS
from workbench.compiler.records.record_files import RecordSet, choose_records
from workbench.compiler.spaces.tasks import LOGGER, Task, extract_tasks
from workbench.lab.profiling.profile import Profile
from workbench.lab.profiling.timelines import record_timelines
from workbench.lab.races.contenders import exported
from workbench.lab.races.peers import peer
from workbench.lab.races.race import race
from workbench.lab.search import history
from workbench.lab.search.own_strategies import own_search
from workbench.lab.search.strategies import built_in
from workbench.lab.timing.results import Measurement, ratios_to, results_table
from workbench.lab.trials.fleet import kernel_timer
from workbench.lab.tuning import comparison
from workbench.lab.tuning.algorithms import search_algorithms, winners
from workbench.lab.tuning.budget import priorities
from workbench.lab.tuning.gains import gains
from workbench.lab.tuning.journal import Journal, Trial
from workbench.lab.tuning.selection import select
from workbench.lab.tuning.tuner import Budget, tune
from workbench.reports.parameters.declarations import Tuning
from workbench.reports.session.run import Run
from workbench.runtime.program import Program
from workbench.runtime.targets import is_gpu
from workbench.studies import operator_alone, tuning_findings
from workbench.studies.base import ModelStudy, compiler, peer_dtype

ALGORITHMS_ALONE = "algorithms alone"


class TuningStudy(ModelStudy[Tuning]):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._searches: list[tuple[str, int]] = []
        self._winners: dict[str, Record] = {}
        self._journal: Journal | None = None
        self._leaders: dict[str, Path] | None = None  # each search's own program, once the tuned one is compiled
        self._measurements: dict[str, Measurement] | None = None
        self._profiles: dict[str, Profile] | None = None

    @functools.cached_property
    def records(self) -> RecordSet:
        return choose_records(self.parameters.records, self.parameters.any_target, part=ALL_TRIALS)

    @functools.cached_property
    def plan(self) -> Plan:
        """With the algorithms that this run has chosen, or else those of `records`."""
        if chosen := read_algorithms(self.run.folder / ALL_TRIALS):
            return self._plan_with(by_choice(chosen))
        if whole_lines(self.run.folder / ALL_TRIALS / RECORDS)[0]:
            return self._plan_with(FIRST_RELEASE)
        return self.records.plan(self.target, self._plan_with)

    @functools.cached_property
    def _default_plan(self) -> Plan:
        is_default = all(choice.taken == choice.algorithms[0] for choice in self.plan.choices.values())
        return self.plan if is_default else self._plan_with({})

    def _plan_with(self, algorithms: Mapping[str, str], part: Network | None = None) -> Plan:
        network = part or self.model.network
        if self.parameters.space == "stock":
            if not is_gpu(self.target):
                return make_stock_plan(network, self.target)
            algorithms = FIRST_RELEASE  # its GPU kernels were TVM's own
        return make_plan(network, self.target, self.parameters.dtype, algorithms=algorithms)

    @functools.cached_property
    def tasks(self) -> dict[str, Task]:
        if not (tasks := extract_tasks(self.plan)):
            raise InputError(f"model: {self.parameters.model} computes nothing that could be tuned")
        return tasks

    @property
    def journal(self) -> Journal:
        if self._journal is None:
            self._journal = Journal(self.run.workspace, self.tasks)
            write_algorithms(self.run.workspace / ALL_TRIALS, self.plan)
        return self._journal

    @functools.cached_property
    def untuned(self) -> pd.DataFrame:
        """Each kernel's time in the model, with its default schedule."""
        (timeline,) = record_timelines([self._start_program], MIN_ROUNDS, plain=False, spec=self.spec)
        return Profile(timeline, self.limits).operators.set_index("kernel")

    @property
    def measurements(self) -> dict[str, Measurement]:
        if self._measurements is None:
            raise RunError("the programs have not been timed since the last search: run the cell with `compare` first")
        return self._measurements

    @functools.cached_property
    def _start_program(self) -> Path:
        """With the chosen algorithms and their default schedules."""
        _ = self.journal  # it refuses a folder with other kernels' trials
        if self.plan.algorithms == self._default_plan.algorithms:
            return self._untuned_program
        self.run.progress("Compiling the chosen algorithms")
        return self._build({}, self.scratch / ALGORITHMS_ALONE)

    @functools.cached_property
    def _untuned_program(self) -> Path:
        self.run.progress(f"Compiling {len(self._default_plan.kernels)} kernels with their default schedules")
        program = build(self._default_plan, example=self.example)
        return self._checked(program, self._default_plan, []).export(self.scratch / "untuned")

    @property
    def _programs(self) -> dict[str, Path]:
        if self._leaders is None:
            raise RunError("there is no tuned program since the last search: run the cell with `compile_tuned` first")
        between = {ALGORITHMS_ALONE: self._start_program} if self._start_program != self._untuned_program else {}
        return {"untuned": self._untuned_program, **between, "tuned": self.run.folder / "library"} | self._leaders

    @property
    def _start(self) -> str:
        """The variant that the search over schedules starts from."""
        return ALGORITHMS_ALONE if ALGORITHMS_ALONE in self._programs else "untuned"

    @functools.cached_property
    def _earlier(self) -> dict[str, list[Record]]:
        return self.records.for_tasks(self.tasks)

    @functools.cached_property
    def _history(self) -> list[Record]:
        return history.read_history(self.parameters.history)

    def schedule_text(self, task: str) -> str:
        """The task's schedule as TVM's primitives. Each `sample_*` line is a decision that a search can change."""
        return "\n".join(self.tasks[task].design_spaces[0].trace.as_python())

    def choose_algorithms(self) -> pd.DataFrame:
        """Returns what was tried. It comes before `search`, since a schedule fits only one algorithm's kernel."""
        given, table, _ = self.parameters, self.run.saved("algorithms"), self._history  # a bad path shows early
        if len(table) or self.journal.entries or not (given.algorithms and given.trials):
            return table
        start = self.plan, self._start_program, self._plan_with, self.example
        table = search_algorithms(*start, given.rounds, self.spec, self.run.progress)
        if kept := winners(table):
            vars(self)["_default_plan"] = self._default_plan  # before `plan` changes
            write_algorithms(self.run.workspace / ALL_TRIALS, plan := self._plan_with(self.plan.algorithms | kept))
            for name in ("tasks", "untuned", "_start_program", "_earlier"):
                vars(self).pop(name, None)
            self.plan, self._journal, self._leaders, self._measurements = plan, None, None, None
        if len(table):
            self.run.save("algorithms", table)
        return table

    def search(
        self,
        extra_strategies: Mapping[str, Callable[[], Any]] | None = None,
        live_plot: Callable[[], Any] | None = None,
    ) -> pd.DataFrame:
        """Returns the trials. `extra_strategies` makes strategies, by name, to run beside the others."""
        given, extra_strategies = self.parameters, extra_strategies or {}
        strategies = {str(name): built_in(name, given, given.population) for name in given.strategies}
        if taken := set(extra_strategies) & {*strategies, *given.peers, "untuned", ALGORITHMS_ALONE, "tuned"}:
            raise InputError(f"extra_strategies: the name {taken.pop()!r} is taken")
        strategies |= {name: own_search(name, create) for name, create in extra_strategies.items()}
        if given.trials and not strategies:
            raise InputError("strategies: name at least one, or set trials to 0")
        kernels = self.untuned[self.untuned.family != COPY] if is_operator_name(given.model) else self.untuned
        shares = priorities(kernels, self.tasks, self.limits)
        seconds, from_default = given.minutes and given.minutes * 60, given.start == "default"
        budget = Budget(given.trials, shares, seconds, from_default, self._earlier, history=self._history)
        if self.journal.folder != self.run.workspace:  # the run was finished, and goes on in a copy
            self._journal = None
        self._live_plot, self._leaders, self._measurements, self._profiles = live_plot, None, None, None
        self._searches = [(name, repeat) for repeat in range(given.repeats) for name in strategies]
        with contextlib.closing(kernel_timer(self.spec, given.dtype, given.flush_cache)) as timer, self._logs():
            if given.trials and len(self._searches) > 1:
                timer.warm_up()
            for name, repeat in self._searches:
                tune(self.tasks, strategies[name], budget, timer, self.journal, given.seed, repeat, self._report)
        trials = self.journal.table()
        if len(trials) and not (trials.status == "ok").any():
            first = trials.iloc[0]
            raise RunError(f"none of the {len(trials)} trials was valid. The first, of {first.task}: {first.comment}")
        return trials

    def compile_tuned(self) -> None:
        """Writes `best/`, the schedules that beat the default in the model, and `library/`, the program."""
        given = self.parameters
        self.run.progress("Measuring the best candidates afresh, inside the model")
        candidates = self._by_task(self.journal.entries)
        for name, earlier in self._earlier.items():
            candidates[name] += earlier
        self._winners = select(
            self.plan, self.tasks, candidates, self._start_program, self.example, given.rounds, self.spec
        )
        write_records(
            self.run.workspace / WINNERS, [(self.tasks[name], record) for name, record in self._winners.items()]
        )
        write_algorithms(self.run.workspace / WINNERS, self.plan)
        self._build(self._winners, self.run.workspace / "library")
        self._leaders, self._measurements, self._profiles = {}, None, None
        if len(self._searches) > 1 and given.trials:
            for index, search in enumerate(self._searches):
                leaders = {
                    name: best
                    for name, found in self._by_task(self.journal.of(*search)).items()
                    for best in fastest(found, 1)
                }
                self._leaders[self._variant(*search)] = self._build(leaders, self.scratch / f"search{index}")

    def compare(self) -> pd.DataFrame:
        """The results table: every variant checked against the reference, then timed in turns."""
        given = self.parameters
        self.run.progress(f"Timing {', '.join([*self._programs, *given.peers])}")
        contenders = [exported(name, folder, given.dtype) for name, folder in self._programs.items()]
        rows = race(
            [*contenders, *(peer(name, self.model, self.spec, self.scratch) for name in given.peers)],
            self.example.inputs,
            self.example.expected,
            self.spec,
            given.rounds,
            given.flush_cache,
        )
        self._measurements = rows
        table = results_table(rows.values(), self.model.name, self.device_name, self.dtype, self.plan.flops)
        table.loc[table.variant.isin(given.peers), "dtype"] = peer_dtype(self.model)
        table = table.join(ratios_to(rows["tuned"], rows.values()))
        if is_operator_name(given.model) and rows["untuned"].status == rows["tuned"].status == "ok":
            table = operator_alone.with_operator_times(table, self._stages())
        self._results = table
        self.run.save("results", table)
        if failed := [rows[name] for name in ("untuned", "tuned") if rows[name].status != "ok"]:
            raise RunError(f"the {failed[0].variant} program failed: {failed[0].comment}")
        return table

    def profile(self) -> Profile:
        """The tuned program's profile, taken in turns with the untuned one's."""
        return self._stages()["tuned"]

    def _stages(self) -> dict[str, Profile]:
        if self._profiles is None:
            self.run.progress("Profiling the untuned and the tuned program")
            folders = {name: self._programs[name] for name in ("untuned", self._start, "tuned")}
            timelines = record_timelines(list(folders.values()), self.parameters.rounds, spec=self.spec)
            self._profiles = {name: Profile(each, self.limits) for name, each in zip(folders, timelines, strict=True)}
        return self._profiles

    def _before_and_after(self) -> list[Profile]:
        """Of the search over schedules."""
        return [self._stages()[self._start], self.profile()]

    def gain_table(self) -> pd.DataFrame:
        """What each change saves, measured afresh."""
        timelines = (self._stages()[name].timeline for name in ("untuned", self._start, "tuned"))
        return gains(self._default_plan, self.plan, self._winners, *timelines)

    def task_table(self) -> pd.DataFrame:
        trials, (untuned, tuned) = (
            self.journal.table(),
            (each.operators.set_index("kernel") for each in self._before_and_after()),
        )
        table = untuned[["shapes", "calls", "total_ms"]].rename(columns={"total_ms": "untuned_ms"})
        return (
            table.assign(
                tuned_ms=tuned.total_ms,
                gflops=tuned.gflops,
                schedule=tuned.schedule,
                trials=trials.groupby("task").size().reindex(table.index, fill_value=0),
                space=[self.tasks[name].space_size for name in table.index],
            )
            .rename_axis("task")
            .reset_index()
        )

    def curves(self) -> pd.DataFrame:
        """Once the programs are timed, the untuned level is that program's, and no gain exceeds what was confirmed."""
        trials, untuned, tuned_ms = self.journal.table(), self.untuned, {}
        default_ms = {
            name: time for name, task in self.tasks.items() if (time := self.journal.baseline_times.get(task.identity))
        }
        if self.parameters.start == "default":
            default_ms |= trials.dropna(subset="latency_ms").groupby("task").latency_ms.first().to_dict()
        if self._measurements:
            before, after = (each.operators.set_index("kernel") for each in self._before_and_after())
            scale = np.median(self._measurements[self._start].samples_ms) / before.total_ms.sum()
            untuned = before.assign(total_ms=before.total_ms * scale)
            tuned_ms = {
                name: (after if name in self._winners else before).total_ms[name] * scale for name in before.index
            }
        table = comparison.curves(
            trials, untuned, self.plan.flops, default_ms, tuned_ms, self.parameters.start == "default"
        )
        if not self._measurements or self._start == "untuned" or self.parameters.start != "default":
            return table
        before_ms, after_ms = (self._measurements[name].samples_ms for name in ("untuned", self._start))
        untuned_ms = untuned.total_ms.sum() * time_ratio(before_ms, after_ms).median
        origins = table.drop_duplicates(["strategy", "repeat"]).assign(trial=0, elapsed_s=0.0, latency_ms=untuned_ms)
        return pd.concat([origins.assign(gflops=self.plan.flops / untuned_ms / 1e6), table], ignore_index=True)

    def search_table(self) -> pd.DataFrame:
        """Each search's time profile, and its program's latency as measured afresh."""
        fresh = {search: self.measurements[self._variant(*search)].samples_ms for search in self._searches}
        return comparison.searches(self.journal.table(), fresh)

    def strategy_table(self) -> pd.DataFrame:
        return comparison.strategies(self.search_table(), self.curves())

    def strategy_summary(self) -> pd.DataFrame:
        return comparison.summary(self.search_table(), self.strategy_table())

    def failure_table(self) -> pd.DataFrame:
        return comparison.failures(self.journal.table())

    def findings(self) -> list[str]:
        _ = self.measurements  # it names the cell to run first
        earlier = sum(map(len, self._earlier.values()))
        searched = tuning_findings.of_searches(self, self._searches, earlier, self._history)
        choices = len(self._default_plan.choices)
        return tuning_findings.of_programs(self, self._results, len(self._winners), choices, searched)

    def _variant(self, strategy: str, repeat: int) -> str:
        if len(self._searches) == 1 or not self.parameters.trials:
            return "tuned"
        return f"{strategy} {repeat}" if self.parameters.repeats > 1 else strategy

    @staticmethod
    def _by_task(entries: list[tuple[Trial, Record]]) -> dict[str, list[Record]]:
        found = defaultdict(list)
        for trial, record in entries:
            found[trial.task].append(record)
        return found

    def _build(self, records: Mapping[str, Record], folder: Path) -> Path:
        schedules = {name: record.schedule(self.tasks[name]) for name, record in records.items()}
        return self._checked(build(self.plan, schedules, self.example), self.plan, [*records.values()]).export(folder)

    def _checked(self, program: Program, plan: Plan, records: list[Record]) -> Program:
        make = compiler(functools.partial(self._plan_with, plan.algorithms), RecordSet(records, any_target=True))
        return self.model.checked(program, self.parameters.dtype, make)

    def _report(self, trial: Trial) -> None:
        given = self.parameters
        before = self._searches.index((trial.strategy, trial.repeat)) * given.trials
        text = f"{trial.strategy} {trial.repeat}: trial {trial.trial} of {given.trials}, {trial.task}"
        self.run.step(text, before + trial.trial, len(self._searches) * given.trials, self._live_plot)
        LOGGER.info("%s", trial)

    @contextlib.contextmanager
    def _logs(self) -> Iterator[None]:
        log = (folder := self.run.workspace / "logs") / "meta_schedule.log"
        write_atomically(log, log.read_bytes() if log.exists() else b"")  # which lists it among the run's files
        LOGGER.addHandler(handler := logging.FileHandler(log))
        try:
            with ms.Profiler() as profiler:
                yield
            write_atomically(folder / "search_profile.txt", profiler.table())
        finally:
            LOGGER.removeHandler(handler)
            handler.close()
