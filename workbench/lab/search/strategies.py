"""MetaSchedule search strategies. They work in the workbench and in TVM's own `tune_tir`."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from threadpoolctl import ThreadpoolController
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from workbench.common.host import core_count
from workbench.common.validation import validated
from workbench.compiler.records.database import mean_seconds
from workbench.compiler.spaces.decisions import DecisionSpace
from workbench.compiler.spaces.knobs import Point
from workbench.lab.search.advice import Adviser
from workbench.lab.search.optimiser import Optimiser
from workbench.lab.search.options import BayesianOptions
from workbench.lab.search.strategy import MAX_REJECTED


def as_candidate(sch: s_tir.Schedule) -> ms.MeasureCandidate:
    return ms.MeasureCandidate(sch, ms.arg_info.ArgInfo.from_entry_func(sch.mod, remove_preproc=True))


class PointSearch(ms.search_strategy.PySearchStrategy):
    """Turns an optimiser's points into valid, distinct candidates, and tells it their measured times."""

    options: BayesianOptions

    def _advisers(self) -> Sequence[Adviser]:
        return ()

    def _points(self, count: int) -> list[Point]:
        raise NotImplementedError

    def _begin(self) -> None:
        """Called once the space and the budget are known."""

    def _heard(self, point: Point, seconds: float | None) -> None:
        self.optimiser.tell(point, 1 / seconds if seconds else None)

    def _refused(self, point: Point) -> None:
        """TVM cannot apply this point."""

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
        self._remaining, self._batch = max_trials, num_trials_per_iter
        self._space, self._programs = DecisionSpace(design_spaces), set[int]()
        self._pools = ThreadpoolController()
        with self._pools.limit(limits=1):
            advisers = self._advisers()
        self.optimiser = Optimiser(self._space.features(), self.options, int(self._context.rand_state), advisers)
        self._begin()
        for record in database.get_all_tuning_records() if database is not None else []:
            if tvm_ffi.structural_equal(record.workload.mod, self._context.mod) and str(record.target) == str(
                self._context.target
            ):
                self._tell(record.trace, record.run_secs)

    def post_tuning(self) -> None:
        self._programs.clear()

    def generate_measure_candidates(self) -> list[ms.MeasureCandidate] | None:
        wanted, rejected = min(self._batch, self._remaining), 0
        candidates: list[ms.MeasureCandidate] = []
        # On matrices this small, BLAS threads only spin, and they go on spinning while a trial is timed.
        with self._pools.limit(limits=1), ThreadPoolExecutor(core_count()) as threads:
            while (
                len(candidates) < wanted
                and rejected < MAX_REJECTED
                and (points := self._points(wanted - len(candidates)))
            ):
                schedules = threads.map(lambda point: self._space.schedule(point, self._context), points)
                for point, sch in zip(points, schedules, strict=True):
                    self.optimiser.exclude(point)
                    if sch is None:
                        self._refused(point)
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

    def _tell(self, trace: s_tir.schedule.Trace, run_secs: Sequence[Any] | None) -> None:
        if (point := self._space.point(trace)) is not None:
            self._heard(point, mean_seconds(run_secs))


@derived_object
class BayesianSearch(PointSearch):
    """A Gaussian process over measured times. Takes the fields of `BayesianOptions` as keywords."""

    def __init__(self, **options: Any) -> None:
        self.options = validated(BayesianOptions, options)
        self.advise: Callable[[DecisionSpace], Sequence[Adviser]] = lambda space: ()

    def _advisers(self) -> Sequence[Adviser]:
        return self.advise(self._space)

    def _points(self, count: int) -> list[Point]:
        return self.optimiser.propose(count)

    def clone(self) -> ms.SearchStrategy:
        return BayesianSearch(**self.options.model_dump())


@derived_object
class RandomSearch(PointSearch):
    """Uniform over the space, without repeats."""

    options = BayesianOptions()

    def _points(self, count: int) -> list[Point]:
        return self.optimiser.sample(count)

    def clone(self) -> ms.SearchStrategy:
        return RandomSearch()


@dataclass(frozen=True)
class Search:
    """How to run a search: a MetaSchedule strategy, its candidates per round, and whether it needs XGBoost."""

    name: str
    create: Callable[[], ms.SearchStrategy]
    batch: int = 16
    uses_cost_model: bool = True
    threads: int = 1  # with more, the order of random draws varies, and a seed no longer reproduces a search


def built_in(name: str, options: BayesianOptions, population: int) -> Search:
    if name == "bayesian":
        chosen = options.model_dump(include=set(BayesianOptions.model_fields))
        return Search(name, lambda: BayesianSearch(**chosen), batch=4, uses_cost_model=False)
    if name == "random":
        return Search(name, RandomSearch, uses_cost_model=False)
    settings = {"population_size": population, "init_min_unmeasured": min(50, population // 2)}
    # TVM measures 64 candidates a round from a population of 512.
    return Search(name, lambda: ms.search_strategy.EvolutionarySearch(**settings), batch=max(16, population // 8))
