"""A user's strategy, as one of MetaSchedule's."""

import copy
from typing import Any

import numpy as np
import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from workbench.common.errors import InputError
from workbench.compiler.spaces.knobs import Point
from workbench.lab.search.options import BayesianOptions
from workbench.lab.search.strategies import BayesianSearch, PointSearch, RandomSearch, Search
from workbench.lab.search.strategy import Strategy, proposals

tvm_ffi.register_error("InputError", InputError)  # so that it keeps its type on its way through TVM


@derived_object
class Adapter(PointSearch):
    options = BayesianOptions()

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy

    def _begin(self) -> None:
        strategy = self._strategy
        strategy.knobs, strategy.trials = [knob.shown for knob in self._space.knobs], self._remaining
        strategy.measured, strategy.random = {}, np.random.default_rng(int(self._context.rand_state))

    def _heard(self, point: Point, seconds: float | None) -> None:
        self._strategy.measured[point] = seconds and seconds * 1e3

    def _refused(self, point: Point) -> None:
        self._strategy.measured.setdefault(point, None)

    def _points(self, count: int) -> list[Point]:
        return proposals(self._strategy, count)

    def clone(self) -> ms.SearchStrategy:
        return Adapter(copy.deepcopy(self._strategy))


def own_search(name: str, given: Any) -> Search:
    """From a `Strategy` or a MetaSchedule strategy, or a class or function that makes one."""

    is_one = isinstance(given, Strategy | ms.SearchStrategy) or not callable(given)
    if not isinstance(first := given if is_one else given(), Strategy | ms.SearchStrategy):
        raise InputError(f"strategy: {name} is neither a workbench.Strategy nor a MetaSchedule strategy")
    is_plain, unused = isinstance(first, Strategy), [first]

    def create() -> ms.SearchStrategy:
        """The first kernel gets the caller's own object, and each other one a new one."""
        if unused:
            made = unused.pop()
        else:
            made = given() if not is_one else copy.deepcopy(first) if isinstance(first, Strategy) else first.clone()
        return made.for_meta_schedule() if is_plain else made

    needs_model = not (is_plain or isinstance(first, BayesianSearch | RandomSearch))
    return Search(name, create, 16 if needs_model else 4, needs_model)
