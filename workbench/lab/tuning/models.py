"""Tunes a model: chooses its algorithms, searches its kernels' schedules, and compiles it with the winners."""

import contextlib
import functools
import itertools
import logging
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
from tvm.s_tir import meta_schedule as ms

from workbench.common.errors import InputError
from workbench.common.files import write_atomically
from workbench.common.host import core_count
from workbench.common.operator_names import is_operator_name
from workbench.common.statistics import MIN_ROUNDS, Samples
from workbench.common.tables import read_table, write_table
from workbench.compiler.kernels.cpu.dots import narrow_type
from workbench.compiler.kernels.forms import COPY
from workbench.compiler.plan import Plan
from workbench.compiler.records.database import Record, fastest, write_algorithms, write_records
from workbench.compiler.records.file_names import ALL_TRIALS, RECORDS, WINNERS
from workbench.compiler.records.record_files import RecordSet, choose_records
from workbench.compiler.spaces.tasks import LOGGER, Task, extract_tasks
from workbench.frontend.compiling import Settings, compile, plan_of
from workbench.frontend.models.sources import Source
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.profiling.profile import Profile
from workbench.lab.profiling.timelines import Timeline, record_timelines
from workbench.lab.timing.limits import measure_limits
from workbench.lab.trials.timer import kernel_timer
from workbench.lab.tuning import comparison, selection
from workbench.lab.tuning.journal import Journal, RecordsByTask, by_task
from workbench.lab.tuning.loop import SearchSettings, run_searches
from workbench.runtime.program import Program

ALGORITHMS_TRIED = "algorithms.csv"
MIN_ROOM, MAX_ROOM = 0.04, 0.5  # the share of a kernel's time that tuning is assumed to be able to save
MAX_BUILDS_AT_ONCE = 4  # each holds a copy of the weights
Candidate = tuple[Plan, Iterable[Record]]


@dataclass(frozen=True)
class TuningResult:
    """What `tune` found. Its paths are exported programs in the caller's scratch folder."""

    program: Program
    trials: pd.DataFrame
    winners: Mapping[str, Record]  # by task: the schedules that replaced their defaults
    algorithms: pd.DataFrame  # a row for each algorithm that was tried
    plan: Plan  # with the chosen algorithms
    default_plan: Plan
    tasks: Mapping[str, Task]
    untuned: Path
    start: Path  # with the chosen algorithms and default schedules; `untuned` itself if no algorithm changed
    leaders: Mapping[tuple[str, int], Path]  # if there are several searches, each one's best trials as a program
    kernels: pd.DataFrame  # the profile of `start` by task, the slowest first
    baseline_ms: Mapping[str, float]
    earlier: RecordsByTask
    search: SearchSettings
    notes: tuple[str, ...]  # about stored trials that were skipped


def tune(
    source: Source,
    settings: Settings,
    search: SearchSettings,
    spec: DeviceSpec,
    folder: Path,
    scratch: Path,
    on_stage: Callable[[str], None] = lambda text: None,
    on_trial: Callable[[Callable[[], pd.DataFrame], str, int, int], None] = lambda curves, text, done, total: None,
) -> TuningResult:
    """Tune the source on the device `spec`. The search starts from `settings.records` and the trials in `folder`.

    `folder` receives every trial, the algorithms, the winners in `best/`, and MetaSchedule's logs. `on_trial` is as for
    `run_searches`, but its first argument is a function that returns the convergence curves so far.
    """
    builder = _Builder(source, settings, spec, search.rounds)
    stored = choose_records(folder / ALL_TRIALS, any_target=True) if (folder / ALL_TRIALS / RECORDS).exists() else None
    plan = plan_of(source, replace(settings, records=stored or settings.records))
    if not plan.kernels:
        raise InputError(f"model: {source.name} computes nothing that could be tuned")
    is_default = all(choice.taken == choice.algorithms[0] for choice in plan.choices.values())
    default_plan = plan if is_default else builder.plan({})
    on_stage(f"Compiling {len(default_plan.kernels)} kernels with their default schedules")
    untuned = builder.compile(default_plan).export(scratch / "untuned")

    def with_default_schedules(plan: Plan) -> Path:
        if plan.algorithms == default_plan.algorithms:
            return untuned
        on_stage("Compiling the chosen algorithms")
        return builder.compile(plan).export(scratch / "start")

    # Algorithms come first, because a schedule fits only one algorithm's kernel.
    start, tried = with_default_schedules(plan), read_table(folder / ALGORITHMS_TRIED)
    try_algorithms = search.algorithms and search.trials and tried.empty and not (stored and stored.records)
    if try_algorithms:
        tried = selection.search_algorithms(plan, functools.partial(builder.profile_algorithms, plan, start), on_stage)
        if kept := selection.kept_algorithms(tried):
            plan = builder.plan(plan.algorithms | kept)
            start = with_default_schedules(plan)
    tasks = extract_tasks(plan)
    journal, earlier = Journal(folder, tasks), settings.records.for_tasks(tasks)
    write_algorithms(folder / ALL_TRIALS, plan)
    if try_algorithms and len(tried):
        write_table(folder / ALGORITHMS_TRIED, tried)

    on_stage("Profiling the model, to divide the trials among its kernels")
    limits = measure_limits(spec, narrow_type(kernel.family for kernel in plan.kernels.values()))
    (timeline,) = record_timelines([start], MIN_ROUNDS, plain=False, spec=spec)
    kernels = Profile(timeline, limits).operators.set_index("kernel")
    priorities = {
        name: priority(row.total_ms, row.executed_gflops, limits.peak_of(row.family))
        for name, row in kernels.iterrows()
        if all(operand.size for operand in tasks[name].kernel.operands) and tasks[name].space_size > 1
        # In a network, a single operator would not need the copies to its layout and back.
        if not (row.family == COPY and is_operator_name(source.name))
    }

    def curves() -> pd.DataFrame:
        return comparison.curves(journal.table(), kernels, plan.flops, journal.baseline_ms(), search.start_from_default)

    with contextlib.closing(kernel_timer(spec, settings.dtype, search.flush_cache)) as timer, _logging_to(folder):
        run_searches(journal, search, timer, priorities, earlier, functools.partial(on_trial, curves))
    trials = journal.table_with_gflops()

    on_stage("Measuring the best schedules again, inside the model")
    time_finalists = functools.partial(builder.time_finalists, plan, start)
    winners = selection.confirmed_winners(by_task(journal.entries, earlier), time_finalists)
    on_stage("Compiling the tuned program")
    program, leaders = builder.compile(plan, winners.values()), {}
    write_records(folder / WINNERS, [(tasks[name], record) for name, record in winners.items()])
    write_algorithms(folder / WINNERS, plan)
    for number, each in enumerate(search.searches if search.trials and len(search.searches) > 1 else []):
        best = [record for found in by_task(journal.of(*each)).values() for record in fastest(found, 1)]
        leaders[each] = builder.compile(plan, best, is_candidate=True).export(scratch / f"search{number}")
    return TuningResult(
        program=program,
        trials=trials,
        winners=winners,
        algorithms=tried,
        plan=plan,
        default_plan=default_plan,
        tasks=tasks,
        untuned=untuned,
        start=start,
        leaders=leaders,
        kernels=kernels,
        baseline_ms=journal.baseline_ms(),
        earlier=earlier,
        search=search,
        notes=tuple(journal.notes),
    )


def priority(total_ms: float, executed_gflops: float, peak_gflops: float) -> float:
    """Estimate the time that tuning could save: the task's time, times its distance from the peak."""
    room = 1 if math.isnan(peak_gflops) else 1 - executed_gflops / peak_gflops
    # Kernels that move data are far from the peak, but no schedule brings them near it.
    return total_ms * min(max(room, MIN_ROOM), MAX_ROOM)


@dataclass(frozen=True)
class _Builder:
    """Compiles one model with other algorithms or schedules, and profiles those programs against each other."""

    source: Source
    settings: Settings
    spec: DeviceSpec
    rounds: int

    def plan(self, algorithms: Mapping[str, str]) -> Plan:
        """Plan the model with these algorithms, and the default ones for all other layers."""
        chosen = {**self.settings.algorithms, **algorithms}
        return plan_of(self.source, replace(self.settings, records=RecordSet([]), algorithms=chosen))

    def compile(self, plan: Plan, records: Iterable[Record] = (), is_candidate: bool = False) -> Program:
        """Compile the plan with these schedules. A candidate is not cached, and is checked only when it is timed."""
        settings = replace(self.settings, records=RecordSet(list(records), any_target=True))
        return compile(self.source, replace(settings, check="later", cache=False) if is_candidate else settings, plan)

    def profile_algorithms(self, plan: Plan, baseline: Path, variants: selection.Variants) -> list[Timeline]:
        candidates = ((self.plan({**plan.algorithms, **each}), ()) for each in variants)
        return self._profile(baseline, candidates, selection.MIN_ALGORITHM_ROUNDS)

    def time_finalists(self, plan: Plan, baseline: Path, finalists: RecordsByTask) -> dict[str, list[Samples]]:
        """Time schedules inside the model, where the caches hold other data than in a trial."""
        ranks = itertools.zip_longest(*finalists.values())  # one program has every task's best, one its second...
        candidates = ((plan, filter(None, rank)) for rank in ranks)
        timelines = self._profile(baseline, candidates, selection.MIN_SELECTION_ROUNDS)
        return {name: [timeline.kernel_ms(name) for timeline in timelines] for name in finalists}

    def _profile(self, baseline: Path, candidates: Iterator[Candidate], min_rounds: int) -> list[Timeline]:
        """Build the candidates, several at once, and profile them in turns with the program in `baseline`."""
        self.source.example(self.settings.dtype)  # this runs the reference, which the threads must not do
        folders, workers = [baseline], min(core_count(), MAX_BUILDS_AT_ONCE)
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(workers) as pool:

            def export(candidate: Candidate, number: int) -> Path:
                return self.compile(*candidate, is_candidate=True).export(Path(scratch, str(number)))

            while batch := list(itertools.islice(candidates, workers)):
                folders += pool.map(export, batch, itertools.count(len(folders)))
            return record_timelines(folders, max(self.rounds, min_rounds), plain=False, spec=self.spec)


@contextlib.contextmanager
def _logging_to(folder: Path) -> Iterator[None]:
    log = folder / "logs" / "meta_schedule.log"
    write_atomically(log, log.read_bytes() if log.exists() else b"")  # this lists it among the folder's files
    handler = logging.FileHandler(log)
    LOGGER.addHandler(handler)
    try:
        with ms.Profiler() as profiler:
            yield
        write_atomically(log.with_name("search_profile.txt"), profiler.table())
    finally:
        LOGGER.removeHandler(handler)
        handler.close()
