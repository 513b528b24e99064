"""Tunes a model: chooses its algorithms, searches its kernels' schedules, and compiles it with the winners."""

import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from tvm.s_tir import meta_schedule as ms

from workbench.common.errors import InputError
from workbench.common.files import write_atomically
from workbench.common.operator_names import is_operator_name
from workbench.common.statistics import MIN_ROUNDS, Samples
from workbench.common.tables import counted, read_table, write_table
from workbench.compiler.kernels.cpu.dots import narrow_type
from workbench.compiler.kernels.forms import COPY
from workbench.compiler.plan import Plan
from workbench.compiler.records.database import Record, write_algorithms, write_records
from workbench.compiler.records.file_names import ALL_TRIALS, RECORDS, WINNERS
from workbench.compiler.records.record_files import choose_records
from workbench.compiler.spaces.tasks import LOGGER, Task, extract_tasks
from workbench.compiler.symbolic import usual
from workbench.frontend.compiling import Settings, plan_of
from workbench.frontend.models.sources import Source
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.profiling.profile import Profile
from workbench.lab.profiling.timelines import summed_timelines
from workbench.lab.timing.limits import Limits, measure_limits
from workbench.lab.trials.races import race_heats
from workbench.lab.trials.timer import kernel_timer
from workbench.lab.tuning import comparison, selection
from workbench.lab.tuning.builder import Builder
from workbench.lab.tuning.journal import Journal, RecordsByTask, by_task
from workbench.lab.tuning.loop import SearchSettings, run_searches
from workbench.lab.tuning.shares import Claim
from workbench.runtime.arrays import shapes_of
from workbench.runtime.checking import Arrays
from workbench.runtime.program import Program

ALGORITHMS_TRIED = "algorithms.csv"
Checkpoint = tuple[str, int, int]  # a strategy, a repeat, and the number of its trials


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
    untuned: Path  # as the workbench compiles the model without a search
    # With the chosen algorithms and default schedules; `untuned` itself if no algorithm changed. None if the tasks have
    # no default schedules, as in TVM's space for a CPU.
    start: Path | None
    checkpoints: Mapping[Checkpoint, Path]  # the best trials until then. A single search's last is `program` instead
    kernels: pd.DataFrame  # each task's `calls`, and their `total_ms` in `start`; the slowest first
    baseline_ms: Mapping[str, float]
    earlier: RecordsByTask
    search: SearchSettings
    notes: tuple[str, ...]  # about stored trials that were skipped

    def __repr__(self) -> str:
        return f"<TuningResult: {len(self.trials)} trials replaced {len(self.winners)} of {len(self.tasks)} schedules>"


def tune(
    source: Source,
    settings: Settings,
    search: SearchSettings,
    spec: DeviceSpec,
    folder: Path,
    scratch: Path,
    on_stage: Callable[[str], None] = lambda text: None,
    on_trial: Callable[[Callable[[], pd.DataFrame], str, int, int], None] = lambda curves, text, done, total: None,
    calls: Sequence[Arrays] = (),
) -> TuningResult:
    """Tune the source on the device `spec`. The search starts from `settings.records` and the trials in `folder`.

    `folder` receives every trial, the algorithms, the winners in `best/`, and MetaSchedule's logs. `on_trial` is as for
    `run_searches`, but its first argument is a function that returns the convergence curves so far. Where the
    source's shapes vary, `calls` holds the inputs whose total time it lowers, by default the example.
    """
    builder = Builder(source, settings, spec, search.rounds, calls or [source.inputs])
    stored = choose_records(folder / ALL_TRIALS, any_target=True) if (folder / ALL_TRIALS / RECORDS).exists() else None
    plan = plan_of(source, replace(settings, records=stored or settings.records))
    if not plan.kernels:
        raise InputError(f"model: {source.name} computes nothing that could be tuned")
    is_default = all(choice.taken == choice.algorithms[0] for choice in plan.choices.values())
    default_plan = plan if is_default else builder.plan({})
    # Unscheduled code is a hundred times slower than any trial, so it is never built, timed or started from.
    has_defaults = any(kernel.has_rule or not kernel.stock_space for kernel in plan.kernels.values())
    search = search if has_defaults else replace(search, start_from_default=False)
    on_stage("Compiling the model with the default schedules")
    own = builder if has_defaults else replace(builder, settings=replace(settings, backend=None))
    untuned = own.compile(default_plan if has_defaults else own.plan({})).export(scratch / "untuned")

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
    ranges = source.network.ranges
    tasks = extract_tasks(plan, [ranges.numbers(shapes_of(each)) if ranges else {} for each in builder.calls])
    journal, earlier = Journal(folder, tasks), settings.records.for_tasks(tasks)
    write_algorithms(folder / ALL_TRIALS, plan)
    if try_algorithms and len(tried):
        write_table(folder / ALGORITHMS_TRIED, tried)

    on_stage("Measuring the device and the model, to divide the trials among its kernels")
    limits = measure_limits(spec, narrow_type(kernel.family for kernel in plan.kernels.values()))
    kernels = _profiled(start, builder, limits) if has_defaults else _by_work(plan)
    claims = {}
    for name, count, total_ms in kernels.itertuples():
        kernel, work = tasks[name].kernel, tasks[name].total(tasks[name].kernel.executed_flops)
        matters = all(tasks[name].total(operand.size) for operand in kernel.operands)
        matters &= bool(work or not kernel.executed_flops)  # or it serves other sizes than these
        matters &= kernel.family != COPY or len(kernel.operands) > 1  # a fill of zeros cannot be checked alone
        # In a network, a single operator would not need the copies to its layout and back.
        matters &= not (kernel.family == COPY and is_operator_name(source.name))
        if matters and (tasks[name].space_size > 1 or not has_defaults):
            claims[name] = Claim(count, total_ms, count * work / limits.peak_of(kernel.family) / 1e6)

    def curves() -> pd.DataFrame:
        return comparison.curves(journal.table(), kernels, journal.baseline_ms(), search.start_from_default)

    with contextlib.closing(kernel_timer(spec, settings.dtype, search.flush_cache)) as timer, _logging_to(folder):
        run_searches(journal, search, timer, claims, earlier, functools.partial(on_trial, curves))
    trials, found = journal.table_with_gflops(), by_task(journal.entries, earlier)

    marks = [
        (strategy, repeat, count)
        for (strategy, repeat), curve in curves().groupby(comparison.SEARCH, sort=False)
        for count in comparison.checkpoints(curve, search.checkpoints)[len(search.searches) == 1 :]
    ]
    until_marks = [by_task(journal.of(strategy, repeat)[:count]) for strategy, repeat, count in marks]

    def race(finalists: RecordsByTask) -> dict[str, list[Samples]]:
        heats = [
            {each.trace: (tasks[name].workload, each.schedule(tasks[name]).mod) for each in best}
            for name, best in finalists.items()
        ]
        rows = race_heats(replace(spec, flush_cache=search.flush_cache), heats, search.rounds, dtype=settings.dtype)
        return {
            name: [heat[each.trace].samples_ms for each in best]
            for (name, best), heat in zip(finalists.items(), rows, strict=True)
        }

    on_stage("Measuring the best schedules again")
    if has_defaults:
        winners = selection.confirmed_winners(found, functools.partial(builder.time_finalists, plan, start))
        leaders = selection.retimed_leaders(until_marks, race)
    else:
        winners, *leaders = selection.retimed_leaders([found, *until_marks], race)
    on_stage("Compiling the tuned program")
    program = builder.compile(plan, winners.values())
    write_records(folder / WINNERS, [(tasks[name], record) for name, record in winners.items()])
    write_algorithms(folder / WINNERS, plan)
    if marks:
        on_stage(f"Compiling the model at {counted(len(marks), 'checkpoint')}")
    candidates = ((plan, each.values()) for each in leaders)
    checkpoints = dict(zip(marks, builder.export_all(candidates, scratch / "checkpoints"), strict=True))
    return TuningResult(
        program=program,
        trials=trials,
        winners=winners,
        algorithms=tried,
        plan=plan,
        default_plan=default_plan,
        tasks=tasks,
        untuned=untuned,
        start=start if has_defaults else None,
        checkpoints=checkpoints,
        kernels=kernels,
        baseline_ms=journal.baseline_ms(),
        earlier=earlier,
        search=search,
        notes=tuple(journal.notes),
    )


def _profiled(program: Path, builder: Builder, limits: Limits) -> pd.DataFrame:
    (timeline,) = summed_timelines([program], MIN_ROUNDS, builder.calls, builder.spec)
    return Profile(timeline, limits).operators.set_index("kernel")[["calls", "total_ms"]]


def _by_work(plan: Plan) -> pd.DataFrame:
    """Stands in for a profile. It orders the tasks by their FLOPs and bytes, and knows no times."""
    calls = Counter(site.kernel for site in plan.sites)
    work = {name: usual(each.flops + sum(x.bytes for x in each.operands)) for name, each in plan.kernels.items()}
    names = sorted(calls, key=lambda name: -calls[name] * work[name])
    return pd.DataFrame({"calls": [calls[name] for name in names], "total_ms": np.nan}, index=names)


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
