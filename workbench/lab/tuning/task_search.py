"""Drives one strategy on one task, and keeps it from measuring a program twice."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from workbench.common.host import core_count
from workbench.compiler.records.database import FAILED_SECONDS, Record
from workbench.compiler.spaces.decisions import DecisionSpace
from workbench.compiler.spaces.tasks import Task
from workbench.lab.search.adapter import Adapter, as_candidate
from workbench.lab.search.droplet import descend
from workbench.lab.search.guide import SpeedModel
from workbench.lab.search.resolving import Search

MAX_EMPTY_ROUNDS, MAX_DRAWS = 5, 20


class TaskSearch:
    """`cost_model` and `speed_model` are shared by the tasks of one search. `width` is the number of devices."""

    def __init__(
        self,
        task: Task,
        strategy: Search,
        seed: int,
        trials: int,
        width: int,
        cost_model: ms.CostModel | None,
        speed_model: SpeedModel | None,
        history: Sequence[Record],
    ) -> None:
        cost_model = None if task.kernel.varies else cost_model  # its features need the loops' lengths
        self.task, self._cost_model, self._width, self._random = task, cost_model, width, np.random.default_rng(seed)
        self._database = ms.database.MemoryDatabase()
        self._workload = self._database.commit_workload(task.module)
        # The context does not keep a Python strategy alive.
        self._strategy = strategy.for_kernel(history, speed_model, task.kernel.varies)
        # TVM's own rules search on every core, as they ship. Ours are in Python, and gain nothing by it.
        threads = core_count() if task.kernel.stock_space and strategy.uses_cost_model else 1
        self._context = task.context(self._strategy, seed, threads)
        self._context.pre_tuning(trials, strategy.batch_for(width), task.design_spaces, self._database, cost_model)
        self._seconds: dict[int, float | None] = {}  # by the hash of each program that was offered
        self._waiting: list[s_tir.Schedule] = []
        self._descent: Iterator[list[s_tir.Schedule]] | None = None
        self.best: s_tir.Schedule | None = None
        self.best_ms: float | None = None

    def close(self) -> None:
        with contextlib.suppress(tvm.error.InternalError):  # a strategy in Python need not have this method
            self._context.post_tuning()

    def offer(self, sch: s_tir.Schedule) -> None:
        if self._is_new(sch):
            self._waiting.append(sch)

    def offer_random(self, count: int) -> None:
        """Draw schedules as MetaSchedule draws its first population."""
        space = DecisionSpace(self.task.design_spaces)
        for seed in self._random.integers(1, 2**31, min(MAX_DRAWS, 4 * space.size)).tolist():
            if len(self._waiting) < count and (sch := space.drawn(seed, self._context)):
                self.offer(sch)

    def begin_descent(self) -> None:
        """Let Droplet search propose from now on, until it has converged. It runs once."""
        if self.best is not None and self._descent is None:
            for sch in self._waiting:
                del self._seconds[tvm_ffi.structural_hash(sch.mod)]
            self._waiting = []
            self._descent = descend(self.task, self.best, lambda sch: self._seconds[tvm_ffi.structural_hash(sch.mod)])

    def take(self, count: int) -> list[s_tir.Schedule]:
        """Return up to `count` programs that were never measured, or none once the strategy has no more."""
        while not self._waiting and self._descent and (neighbours := next(self._descent, None)) is not None:
            for sch in neighbours:
                self.offer(sch)
        enough = 1 if self._descent else min(count, self._width)
        for _ in range(MAX_EMPTY_ROUNDS):
            if len(self._waiting) >= enough or self._is_exhausted:
                break
            if isinstance(self._strategy, Adapter):  # so that nothing waits, and grows stale
                self._strategy.batch = count - len(self._waiting)
            if (candidates := self._context.generate_measure_candidates()) is None:
                break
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
        candidates = [as_candidate(sch) for sch, _ in measured]
        results = [
            ms.runner.RunnerResult([seconds] if seconds else None, None if seconds else "failed")
            for _, seconds in measured
        ]
        for sch, seconds in measured:
            self._seconds[tvm_ffi.structural_hash(sch.mod)] = seconds
            if seconds and seconds * 1e3 < (self.best_ms or math.inf):
                self.best, self.best_ms = sch, seconds * 1e3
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

    @property
    def _is_exhausted(self) -> bool:
        """The default need not lie in the space, so there may be one program more. A space of one has just that."""
        size = self.task.space_size
        return len(self._seconds) > size or len(self._seconds) == size == 1

    def _is_new(self, sch: s_tir.Schedule) -> bool:
        known = len(self._seconds)
        self._seconds.setdefault(tvm_ffi.structural_hash(sch.mod), None)
        return len(self._seconds) > known
