"""Runs a `workbench.Strategy` as a MetaSchedule strategy, in the workbench's tuner or in TVM's own `tune_tir`."""

import copy
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tvm_ffi
from threadpoolctl import ThreadpoolController
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from workbench.common.errors import InputError
from workbench.common.host import core_count
from workbench.compiler.records.database import Record, arguments_of, mean_seconds
from workbench.compiler.spaces.decisions import DecisionSpace
from workbench.compiler.spaces.knobs import Point
from workbench.compiler.spaces.tilings import tilings_of
from workbench.lab.search.guide import Guide, SpeedModel
from workbench.lab.search.history import transfer_priors
from workbench.lab.search.search_space import MAX_REJECTED, SearchSpace

tvm_ffi.register_error("InputError", InputError)  # so that it keeps its type on its way through TVM


def as_candidate(sch: s_tir.Schedule) -> ms.MeasureCandidate:
    return ms.MeasureCandidate(sch, arguments_of(sch.mod, remove_preproc=True))


@derived_object
class Adapter(ms.search_strategy.PySearchStrategy):
    """Turns a `Strategy`'s points into valid, distinct schedules, and reports their times back to it."""

    def __init__(self, strategy: Any, history: Sequence[Record] = (), speed_model: SpeedModel | None = None) -> None:
        self.strategy, self.history, self.speed_model = strategy, history, speed_model

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        self._context = context

    def pre_tuning(
        self,
        max_trials: int,
        num_trials_per_iter: int,
        design_spaces: list[s_tir.Schedule],
        database: ms.Database | None = None,
        cost_model: ms.CostModel | None = None,
    ) -> None:
        self._remaining, self.batch, context = max_trials, num_trials_per_iter, self._context
        self._decisions = decisions = DecisionSpace(design_spaces)
        self._points, self._programs, self._pools = set[Point](), set[int](), ThreadpoolController()
        self._guide: Guide | None = None
        knobs = [knob.shown for knob in decisions.knobs]

        def guide(random: np.random.Generator) -> Guide | None:
            if decisions.size > 1 and (tilings := tilings_of(decisions, design_spaces, context)):
                self._guide = Guide(tilings, decisions.features(), self.speed_model or SpeedModel(), random)
            return self._guide

        priors = functools.partial(transfer_priors, decisions, self.history)
        space = SearchSpace(knobs, decisions.features, priors, is_kernel=True, guide=guide)
        with self._pools.limit(limits=1):
            self.strategy.begin_search(space, max_trials, int(context.rand_state))
        for record in database.get_all_tuning_records() if database is not None else []:
            if str(record.target) == str(context.target) and tvm_ffi.structural_equal(record.workload.mod, context.mod):
                self._tell(record.trace, record.run_secs)

    def post_tuning(self) -> None:
        self._programs.clear()

    def generate_measure_candidates(self) -> list[ms.MeasureCandidate] | None:
        wanted, rejected = min(self.batch, self._remaining), 0
        candidates: list[ms.MeasureCandidate] = []
        # On matrices this small, BLAS threads only spin, and they go on spinning while a trial is timed.
        with self._pools.limit(limits=1), ThreadPoolExecutor(core_count()) as threads:
            while len(candidates) < wanted and rejected < MAX_REJECTED:
                points = self.strategy.checked_proposals(wanted - len(candidates))
                if not points:
                    break
                new = [point for point in dict.fromkeys(points) if point not in self._points]
                self._points.update(new)
                rejected += len(points) - len(new)
                schedules = threads.map(lambda point: self._decisions.schedule(point, self._context), new)
                for point, sch in zip(new, schedules, strict=True):
                    if sch is None:
                        self.strategy.mark_invalid(point)
                    if sch is None or (program := tvm_ffi.structural_hash(sch.mod)) in self._programs:
                        rejected += 1
                        continue
                    self._programs.add(program)
                    candidates.append(as_candidate(sch))
        self._remaining -= len(candidates)
        return candidates or None  # an empty list would make TVM ask again forever

    def notify_runner_results(
        self, measure_candidates: list[ms.MeasureCandidate], results: list[ms.runner.RunnerResult]
    ) -> None:
        for candidate, result in zip(measure_candidates, results, strict=True):
            self._tell(candidate.sch.trace, None if result.error_msg else result.run_secs)

    def clone(self) -> ms.SearchStrategy:
        return Adapter(copy.deepcopy(self.strategy), self.history, self.speed_model)

    def _tell(self, trace: s_tir.schedule.Trace, run_secs: Sequence[Any] | None) -> None:
        if (point := self._decisions.point(trace)) is not None:
            seconds = mean_seconds(run_secs)
            self.strategy.measured[point] = seconds * 1e3 if seconds else None
            if self._guide and seconds:  # at once, since other kernels' searches go on before this one's does
                self._guide.tell(point, seconds * 1e3)
