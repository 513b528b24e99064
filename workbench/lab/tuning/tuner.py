"""Runs one strategy over a model's tasks, to an exact budget, from wherever an earlier attempt stopped."""

import contextlib
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from workbench.compiler.records.database import FAILED_SECONDS, Record
from workbench.compiler.spaces.tasks import Task
from workbench.lab.search.history import advisers
from workbench.lab.search.strategies import BayesianSearch, Search, as_candidate
from workbench.lab.trials.timer import KernelTimer
from workbench.lab.tuning.budget import TRIALS_PER_TURN, next_share, planned_trials
from workbench.lab.tuning.journal import Journal, Trial

MAX_EMPTY_ROUNDS = 5


@dataclass(frozen=True)
class Budget:
    trials: int
    priorities: Mapping[str, float]  # of the tasks worth tuning
    seconds: float | None = None
    start_from_default: bool = True
    earlier: Mapping[str, Sequence[Record]] = field(default_factory=dict)  # known, and not measured again
    trials_per_turn: int = TRIALS_PER_TURN
    history: Sequence[Record] = ()  # of any shape or target. It only advises


class _TaskSearch:
    """One strategy's state for one task."""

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
        self._trials, self._proposed, self._learnt = trials, 0, 0
        self.task, self._cost_model, self._width = task, cost_model, width
        self._database = ms.database.MemoryDatabase()
        self._workload = self._database.commit_workload(task.module)
        self._strategy = strategy.create()  # the context does not keep a Python strategy alive
        if isinstance(self._strategy, BayesianSearch):
            self._strategy.advise = lambda space: advisers(space, history)
        self._context = task.context(self._strategy, seed, strategy.threads)
        batch = -(-strategy.batch // width) * width  # so that no device sits idle
        self._context.pre_tuning(trials, batch, task.design_spaces, self._database, cost_model)
        self._programs: set[int] = set()
        self._waiting: list[s_tir.Schedule] = []
        self.best_ms: float | None = None

    @property
    def is_spent(self) -> bool:
        """Whether the strategy may have stopped for its budget, and not for want of programs."""
        return max(self._proposed, self._learnt) >= self._trials

    def close(self) -> None:
        with contextlib.suppress(tvm.error.InternalError):  # a strategy in Python need not have this method
            self._context.post_tuning()

    def offer(self, sch: s_tir.Schedule) -> None:
        if self._is_new(sch):
            self._waiting.append(sch)

    def take(self, count: int) -> list[s_tir.Schedule]:
        """Up to `count` programs that were never measured. Empty once the strategy has no more."""
        for _ in range(MAX_EMPTY_ROUNDS):
            if len(self._waiting) >= min(count, self._width) or len(self._programs) > self.task.space_size:
                break
            if (candidates := self._context.generate_measure_candidates()) is None:
                break
            self._proposed += len(candidates)
            for candidate in candidates:
                self.offer(candidate.sch)
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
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
        for candidate, (sch, seconds) in zip(candidates, measured, strict=True):
            if seconds:
                self.best_ms = min(seconds * 1e3, self.best_ms or np.inf)
            if self._cost_model is not None:  # strategies without one keep what they need themselves
                record = ms.database.TuningRecord(
                    sch.trace, self._workload, [seconds or FAILED_SECONDS], self.task.target, candidate.args_info
                )
                self._database.commit_tuning_record(record)
        if self._cost_model is not None:
            self._cost_model.update(self._context, candidates, results)
        # These learn nothing, and would count any results as a whole batch against their budget.
        if not isinstance(self._strategy, ms.search_strategy.ReplayTrace | ms.search_strategy.ReplayFunc):
            self._context.notify_runner_results(candidates, results)

    def _is_new(self, sch: s_tir.Schedule) -> bool:
        known = len(self._programs)
        self._programs.add(tvm_ffi.structural_hash(sch.mod))
        return len(self._programs) > known


def tune(
    tasks: Mapping[str, Task],
    strategy: Search,
    budget: Budget,
    timer: KernelTimer,
    journal: Journal,
    seed: int,
    repeat: int = 0,
    on_trial: Callable[[Trial], None] = lambda trial: None,
) -> None:
    """Ends early only when the time or every task's space runs out."""
    timer.baseline_times = journal.baseline_times  # so that a resumed search keeps its scale
    done = journal.of(strategy.name, repeat)
    spent, priorities = Counter(trial.task for trial, _ in done), dict(budget.priorities)
    started = time.perf_counter() - (done[-1][0].elapsed_s if done else 0)
    # A resumed search draws new numbers, or it would propose what it has measured already.
    seeds = np.random.SeedSequence([seed, repeat, len(done)]).generate_state(len(tasks) + 1) % (2**31 - 2) + 1
    np.random.seed(seeds[-1])  # XGBModel draws from numpy's global state until it is trained
    # By default XGBModel predicts noise for its first 100 trials. Here it learns from the first batch on.
    cost_model = (
        ms.cost_model.XGBModel(num_warmup_samples=2, num_tuning_cores=strategy.threads)
        if strategy.uses_cost_model
        else None
    )

    searches: dict[str, _TaskSearch] = {}
    started_at: dict[str, int] = {}  # the trials that each task had when its search began

    def new_search(name: str) -> _TaskSearch:
        """It is told the task's whole share, of which all that it is then told the results of is a part."""
        earlier, started_at[name] = budget.earlier.get(name, []), spent[name]
        trials = planned_trials(priorities, spent, budget.trials, budget.trials_per_turn)[name] + len(earlier)
        seed = int(seeds[list(tasks).index(name)]) - (spent[name] if name in searches else 0)
        history = [*budget.history, *(each for trial, each in journal.of(strategy.name, repeat) if trial.task != name)]
        search = _TaskSearch(tasks[name], strategy, abs(seed) or 1, cost_model, timer.width, trials, history)
        ours = (record for trial, record in journal.of(strategy.name, repeat) if trial.task == name and record.trace)
        search.recall([*ours, *earlier])
        if budget.start_from_default:
            search.offer(tasks[name].default())
        return search

    def has_time() -> bool:
        return budget.seconds is None or time.perf_counter() - started < budget.seconds

    search_s, idle_since = 0.0, time.perf_counter()
    while priorities and spent.total() < budget.trials and has_time():
        name, count = next_share(priorities, spent, budget.trials - spent.total(), budget.trials_per_turn)
        with _interrupt_postponed():
            searches[name] = search = searches.get(name) or new_search(name)
            if not (batch := search.take(count)) and search.is_spent and spent[name] > started_at[name]:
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
            trial = Trial(
                name,
                strategy.name,
                repeat,
                spent.total(),
                "failed" if outcome.cause else "ok",
                outcome.latency_ms,
                time.perf_counter() - started,
                search_s,
                outcome.build_s,
                outcome.check_s,
                outcome.run_s,
                outcome.cause or "",
                outcome.comment,
            )
            journal.add(trial, sch)
            measured.append((sch, outcome.latency_ms and outcome.latency_ms / 1e3))
            on_trial(trial)
        idle_since = time.perf_counter()
        if spent.total() < budget.trials:
            with _interrupt_postponed():
                search.learn(measured)
    for search in searches.values():
        search.close()


@contextlib.contextmanager
def _interrupt_postponed() -> Iterator[None]:
    """Inside a callback from TVM, Ctrl-C would become a RuntimeError and pass for a rejected candidate."""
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
