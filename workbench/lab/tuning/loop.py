"""The search loop. It asks strategies for schedules, times them, and resumes where an earlier attempt stopped."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, Field
from tvm.s_tir import meta_schedule as ms

from workbench.common.host import core_count
from workbench.common.validation import Amount
from workbench.compiler.records.database import Record
from workbench.compiler.spaces.tasks import LOGGER
from workbench.lab.search.guide import SpeedModel
from workbench.lab.search.history import read_history
from workbench.lab.search.resolving import Search, SearchArguments
from workbench.lab.trials.timer import Baseline, KernelTimer
from workbench.lab.tuning.journal import Journal, RecordsByTask, Trial, by_task
from workbench.lab.tuning.shares import Claim, Shares
from workbench.lab.tuning.task_search import TaskSearch

DROPLET_FROM = 0.5  # the share of the budget after which `droplet` begins its descents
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
    shares: Literal["gain", "equal"] = "gain"  # whether trials go where they should gain most
    flush_cache: bool = False
    # These apply only to a model.
    algorithms: bool = True  # whether to try other algorithms before the first trial
    rounds: int = 15  # the fewest rounds in which candidates are profiled against the default
    checkpoints: int = 0  # how often each search's model is built: at its end, after a third of its trials, a ninth...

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
    claims: Mapping[str, Claim] | None = None,
    earlier: RecordsByTask | None = None,
    on_trial: OnTrial = lambda text, done, total: None,
) -> None:
    """Search the schedules of the journal's tasks, and add every trial to the journal.

    Args:
        claims: The tasks to search, the most important first. By default it is all of them, as equals.
        earlier: Records that the strategies are told about, and that are not measured again.
        on_trial: Called after each trial with a description of it, and the trials done and planned in all searches.
    """
    timer.baseline_times = journal.baseline_times  # so that a resumed search keeps its scale
    _restore_baselines(journal, timer)
    strategies, total = {each.name: each for each in settings.strategies}, len(settings.searches) * settings.trials
    claims = dict.fromkeys(journal.tasks, Claim()) if claims is None else claims
    if total > settings.trials:
        timer.warm_up()
    for number, (name, repeat) in enumerate(settings.searches):
        for trial in _search(journal, settings, timer, claims, earlier or {}, strategies[name], repeat):
            LOGGER.info("%s", trial)
            label = f"{name} {repeat}" if settings.repeats > 1 else name
            text = f"{label}: trial {trial.trial} of {settings.trials}, {trial.task}"
            # With a time limit, the budget of trials may be far more than will run.
            share = max(trial.trial / settings.trials, trial.elapsed_s / 60 / (settings.minutes or np.inf))
            on_trial(text, round((number + min(share, 1)) * settings.trials), total)


def _restore_baselines(journal: Journal, timer: KernelTimer) -> None:
    """Time new trials beside stored ones where a task has no default, so that both are on one scale."""
    for name, records in by_task(journal.entries).items():
        timed = sorted((each for each in records if each.seconds), key=lambda each: each.seconds or 0)
        if timed and not (task := journal.tasks[name]).kernel.has_rule:
            record = timed[len(timed) // 4]  # the very best was partly luck
            timer.baselines[task.identity] = Baseline(record.schedule(task).mod, 1e3 * (record.seconds or 0))


def _search(
    journal: Journal,
    settings: SearchSettings,
    timer: KernelTimer,
    claims: Mapping[str, Claim],
    earlier: RecordsByTask,
    strategy: Search,
    repeat: int,
) -> Iterator[Trial]:
    """Run one search, and yield its new trials. It ends early only if the time or every task's space runs out."""
    tasks, done = journal.tasks, journal.of(strategy.name, repeat)
    shares = Shares(claims, settings.trials, settings.shares == "equal", settings.start_from_default)
    for trial, _ in done:
        shares.add(trial.task, trial.latency_ms)
    if shares.is_over:
        return
    # A resumed search draws new numbers, or it would propose what it has measured already.
    random = np.random.default_rng([settings.seed, repeat, len(done)])
    np.random.seed(random.integers(2**31))  # XGBModel draws from numpy's global state until it is trained
    cost_model, speed_model = None, SpeedModel() if strategy.learns_across_tasks else None
    if strategy.uses_cost_model:
        cost_model = ms.cost_model.XGBModel(num_warmup_samples=strategy.warm_up_trials, num_tuning_cores=core_count())

    def new_search(name: str) -> TaskSearch:
        entries, known, task = journal.of(strategy.name, repeat), earlier.get(name, []), tasks[name]
        # Where TVM's rules make the space, the speed model does this work.
        learns = strategy.learns_across_tasks and not task.kernel.stock_space
        history = [*settings.history, *(record for trial, record in entries if learns and trial.task != name)]
        seed, budget = int(random.integers(1, 2**31 - 1)), settings.trials + len(known)
        search = TaskSearch(task, strategy, seed, budget, timer.width, cost_model, speed_model, history)
        search.recall([*(record for trial, record in entries if trial.task == name and record.trace), *known])
        if settings.start_from_default:
            search.offer(task.default())
        return search

    with _interrupt_postponed():  # the shared models must know every task's stored trials
        searches = {name: new_search(name) for name in by_task(done) if name in claims}
    idle_since = time.perf_counter()
    started = idle_since - (done[-1][0].elapsed_s if done else 0)
    seconds = 60 * (settings.minutes or np.inf)
    while not shares.is_over and (elapsed_s := time.perf_counter() - started) < seconds:
        name, count = shares.next_turn(strategy.batch_for(timer.width))
        is_first = shares.lacks_schedule(name)
        with _interrupt_postponed():
            searches[name] = search = searches.get(name) or new_search(name)
            if is_first and strategy.draws_first:
                search.offer_random(count)
            if strategy.ends_with_droplet and max(shares.spent / settings.trials, elapsed_s / seconds) >= DROPLET_FROM:
                search.begin_descent()
            batch = search.take(count)
        if not batch:
            shares.retire(name)
            continue
        search_s, measured = (time.perf_counter() - idle_since) / len(batch), []
        outcomes = timer.measure(search.task.workload, [sch.mod for sch in batch], search.best_ms)
        for sch, outcome in zip(batch, outcomes, strict=True):
            shares.add(name, outcome.latency_ms)
            times = time.perf_counter() - started, search_s, outcome.build_s, outcome.check_s, outcome.run_s
            result = "failed" if outcome.cause else "ok", outcome.latency_ms, *times
            trial = Trial(name, strategy.name, repeat, shares.spent, *result, outcome.cause or "", outcome.comment)
            journal.add(trial, sch)
            measured.append((sch, outcome.latency_ms and outcome.latency_ms / 1e3))
            yield trial
        idle_since = time.perf_counter()
        if not shares.is_over:
            with _interrupt_postponed():
                search.learn(measured)
        if is_first and strategy.learns_across_tasks and not search.task.kernel.stock_space:
            searches.pop(name).close()  # by its next turn, the other tasks will have trials to learn from
    for search in searches.values():
        search.close()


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
