"""The search loop. It asks strategies for schedules, times them, and resumes where an earlier attempt stopped."""

import contextlib
import math
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import tvm
import tvm_ffi
from pydantic import AfterValidator, Field
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from workbench.common.validation import Amount
from workbench.compiler.records.database import FAILED_SECONDS, Record
from workbench.compiler.spaces.tasks import LOGGER, Task
from workbench.lab.search.adapter import as_candidate
from workbench.lab.search.history import read_history
from workbench.lab.search.resolving import Search, SearchArguments
from workbench.lab.trials.timer import KernelTimer
from workbench.lab.tuning.journal import Journal, RecordsByTask, Trial

MAX_EMPTY_ROUNDS = 5
TRIALS_PER_TURN = 16  # with fewer a search learns nothing, so small budgets go to few tasks
OnTrial = Callable[[str, int, int], None]


@dataclass(frozen=True)
class SearchSettings:
    """Which strategies search, and for how long. Each strategy runs `repeats` searches of `trials` trials."""

    strategies: Sequence[Search]
    trials: int
    seed: int = 0
    minutes: float | None = None  # a limit for each search
    repeats: int = 1
    start_from_default: bool = True  # whether each task's first trial is its default schedule
    history: Sequence[Record] = ()  # trials of other shapes or targets, which Bayesian search learns from
    trials_per_turn: int = TRIALS_PER_TURN
    flush_cache: bool = False
    # These two apply only to a model.
    algorithms: bool = True  # whether to try other algorithms before the first trial
    rounds: int = 15  # the fewest rounds in which candidates are profiled against the default

    @property
    def searches(self) -> list[tuple[str, int]]:
        """The strategy's name and the repeat of each search, in the order in which they run."""
        return [(strategy.name, repeat) for repeat in range(self.repeats) for strategy in self.strategies]


class TuningArguments(SearchArguments):
    """The arguments that `workbench.tune` and `kernel.tune` share."""

    minutes: Annotated[Amount, Field(gt=0)] | None
    history: list[Path] | Path
    out: Annotated[Path, AfterValidator(Path.expanduser)] | None

    def search_settings(self, strategy: Any) -> SearchSettings:
        records = read_history([self.history] if isinstance(self.history, Path) else self.history)
        search = self.resolve(strategy, has_history=bool(records))
        return SearchSettings([search], self.trials, self.seed, self.minutes, history=records)


def run_searches(
    journal: Journal,
    settings: SearchSettings,
    timer: KernelTimer,
    priorities: Mapping[str, float] | None = None,
    earlier: RecordsByTask | None = None,
    on_trial: OnTrial = lambda text, done, total: None,
) -> None:
    """Search the schedules of the journal's tasks, and add every trial to the journal.

    Args:
        priorities: The tasks to search, each with its claim on the trials. By default all tasks have the same.
        earlier: Records that the strategies are told about, and that are not measured again.
        on_trial: Called after each trial with a description of it, and the trials done and planned in all searches.
    """
    timer.baseline_times = journal.baseline_times  # so that a resumed search keeps its scale
    strategies, total = {each.name: each for each in settings.strategies}, len(settings.searches) * settings.trials
    if total > settings.trials:
        timer.warm_up()
    for number, (name, repeat) in enumerate(settings.searches):
        shares = dict.fromkeys(journal.tasks, 1.0) if priorities is None else dict(priorities)
        for trial in _search(journal, settings, timer, shares, earlier or {}, strategies[name], repeat):
            LOGGER.info("%s", trial)
            label = f"{name} {repeat}" if settings.repeats > 1 else name
            text = f"{label}: trial {trial.trial} of {settings.trials}, {trial.task}"
            on_trial(text, number * settings.trials + trial.trial, total)


def _search(
    journal: Journal,
    settings: SearchSettings,
    timer: KernelTimer,
    priorities: dict[str, float],
    earlier: RecordsByTask,
    strategy: Search,
    repeat: int,
) -> Iterator[Trial]:
    """Run one search, and yield its new trials. It ends early only if the time or every task's space runs out."""
    tasks, done = journal.tasks, journal.of(strategy.name, repeat)
    spent = Counter(trial.task for trial, _ in done)
    started = time.perf_counter() - (done[-1][0].elapsed_s if done else 0)
    deadline = started + 60 * (settings.minutes or np.inf)
    # A resumed search draws new numbers, or it would propose what it has measured already.
    seeds = np.random.SeedSequence([settings.seed, repeat, len(done)]).generate_state(len(tasks) + 1) % (2**31 - 2) + 1
    np.random.seed(seeds[-1])  # XGBModel draws from numpy's global state until it is trained
    cost_model = None
    if strategy.uses_cost_model:  # by default it predicts noise for 100 trials; here it learns from the first batch
        cost_model = ms.cost_model.XGBModel(num_warmup_samples=2, num_tuning_cores=strategy.threads)
    searches: dict[str, _TaskSearch] = {}

    def new_search(name: str) -> _TaskSearch:
        """The strategy's budget is the task's whole share, including the results that it is told at the start."""
        known, entries, planned = earlier.get(name, []), journal.of(strategy.name, repeat), spent.copy()
        while planned.total() < settings.trials:
            turn, count = next_share(priorities, planned, settings)
            planned[turn] += count
        budget = planned[name] + len(known)
        seed = int(seeds[list(tasks).index(name)]) - (spent[name] if name in searches else 0)
        history = [*settings.history, *(record for trial, record in entries if trial.task != name)]
        search = _TaskSearch(tasks[name], strategy, abs(seed) or 1, cost_model, timer.width, budget, history)
        search.recall([*(record for trial, record in entries if trial.task == name and record.trace), *known])
        if settings.start_from_default:
            search.offer(tasks[name].default())
        return search

    idle_since = time.perf_counter()
    while priorities and spent.total() < settings.trials and time.perf_counter() < deadline:
        name, count = next_share(priorities, spent, settings)
        with _interrupt_postponed():
            searches[name] = search = searches.get(name) or new_search(name)
            batch = search.take(count)
            if not batch and search.is_spent:
                search.close()
                searches[name] = search = new_search(name)  # another task's space ran out, so its share has grown
                batch = search.take(count)
        if not batch:
            del priorities[name]
            continue
        search_s, measured = (time.perf_counter() - idle_since) / len(batch), []
        outcomes = timer.measure(search.task.workload, [sch.mod for sch in batch], search.best_ms)
        for sch, outcome in zip(batch, outcomes, strict=True):
            spent[name] += 1
            status, elapsed_s = "failed" if outcome.cause else "ok", time.perf_counter() - started
            seconds = elapsed_s, search_s, outcome.build_s, outcome.check_s, outcome.run_s
            result = status, outcome.latency_ms, *seconds, outcome.cause or "", outcome.comment
            trial = Trial(name, strategy.name, repeat, spent.total(), *result)
            journal.add(trial, sch)
            measured.append((sch, outcome.latency_ms and outcome.latency_ms / 1e3))
            yield trial
        idle_since = time.perf_counter()
        if spent.total() < settings.trials:
            with _interrupt_postponed():
                search.learn(measured)
    for search in searches.values():
        search.close()


def next_share(priorities: Mapping[str, float], spent: Counter[str], settings: SearchSettings) -> tuple[str, int]:
    """Return the task whose turn it is, and its number of trials. A task's priority falls with each of its turns."""
    turn = settings.trials_per_turn
    name = max(priorities, key=lambda name: priorities[name] / (1 + spent[name] // turn) ** 1.5)
    return name, min(turn - spent[name] % turn, settings.trials - spent.total())


class _TaskSearch:
    """Drives one MetaSchedule strategy on one task, and keeps it from measuring a program twice."""

    def __init__(
        self,
        task: Task,
        strategy: Search,
        seed: int,
        cost_model: ms.CostModel | None,
        width: int,
        trials: int,
        history: Sequence[Record],
    ) -> None:
        self._trials, self._proposed, self._taken, self._learnt = trials, 0, 0, 0
        self.task, self._cost_model, self._width = task, cost_model, width
        self._database = ms.database.MemoryDatabase()
        self._workload = self._database.commit_workload(task.module)
        self._strategy = strategy.for_kernel(history)  # the context does not keep a Python strategy alive
        self._context = task.context(self._strategy, seed, strategy.threads)
        batch = math.ceil(strategy.batch / width) * width  # so that no device sits idle
        self._context.pre_tuning(trials, batch, task.design_spaces, self._database, cost_model)
        self._programs: set[int] = set()
        self._waiting: list[s_tir.Schedule] = []
        self.best_ms: float | None = None

    @property
    def is_spent(self) -> bool:
        """Whether the strategy has used its budget. If not, and it proposes nothing, its space is exhausted."""
        return self._taken > 0 and max(self._proposed, self._learnt) >= self._trials

    def close(self) -> None:
        with contextlib.suppress(tvm.error.InternalError):  # a strategy in Python need not have this method
            self._context.post_tuning()

    def offer(self, sch: s_tir.Schedule) -> None:
        if self._is_new(sch):
            self._waiting.append(sch)

    def take(self, count: int) -> list[s_tir.Schedule]:
        """Return up to `count` programs that were never measured, or none once the strategy has no more."""
        for _ in range(MAX_EMPTY_ROUNDS):
            if len(self._waiting) >= min(count, self._width) or len(self._programs) > self.task.space_size:
                break
            if (candidates := self._context.generate_measure_candidates()) is None:
                break
            self._proposed += len(candidates)
            for candidate in candidates:
                self.offer(candidate.sch)
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        self._taken += len(taken)
        return taken

    def recall(self, records: Sequence[Record]) -> None:
        known = [(record.schedule(self.task), record.seconds) for record in records]
        self.learn([(sch, seconds) for sch, seconds in known if self._is_new(sch)])

    def learn(self, measured: Sequence[tuple[s_tir.Schedule, float | None]]) -> None:
        if not measured:
            return
        self._learnt += len(measured)
        candidates = [as_candidate(sch) for sch, _ in measured]
        results = [
            ms.runner.RunnerResult([seconds] if seconds else None, None if seconds else "failed")
            for _, seconds in measured
        ]
        if timed := [seconds * 1e3 for _, seconds in measured if seconds]:
            self.best_ms = min(*timed, self.best_ms or np.inf)
        if self._cost_model is not None:  # strategies without one keep what they need themselves
            for candidate, (sch, seconds) in zip(candidates, measured, strict=True):
                record = ms.database.TuningRecord(
                    sch.trace, self._workload, [seconds or FAILED_SECONDS], self.task.target, candidate.args_info
                )
                self._database.commit_tuning_record(record)
            self._cost_model.update(self._context, candidates, results)
        # These learn nothing, and would count any results as a whole batch against their budget.
        if not isinstance(self._strategy, ms.search_strategy.ReplayTrace | ms.search_strategy.ReplayFunc):
            self._context.notify_runner_results(candidates, results)

    def _is_new(self, sch: s_tir.Schedule) -> bool:
        known = len(self._programs)
        self._programs.add(tvm_ffi.structural_hash(sch.mod))
        return len(self._programs) > known


@contextlib.contextmanager
def _interrupt_postponed() -> Iterator[None]:
    """Hold Ctrl-C back. In a callback from TVM it would become a RuntimeError, and look like a rejected candidate."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)
