"""Turns what a user gives as `strategy` into a `Search`, for `minimize`, replays and tuning alike."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.common.errors import InputError, first_line
from workbench.lab.search.built_in import Bayesian, Evolutionary, Random
from workbench.lab.search.options import BayesianOptions, SearchOptions, strategy_name
from workbench.lab.search.strategy import Strategy


@dataclass(frozen=True)
class Search:
    """Makes a new strategy for each search, and says how the tuner should run it on kernels."""

    name: str
    create: Callable[[], Any]  # returns a `Strategy` or a MetaSchedule strategy
    batch: int = 4  # candidates in a round
    uses_cost_model: bool = False  # whether it needs MetaSchedule's XGBoost model
    threads: int = 1  # with more, the order of random draws varies, and a seed no longer reproduces a search

    def for_knobs(self) -> Strategy:
        """Make a strategy for a space that is not a kernel's."""
        if not isinstance(strategy := self.create(), Strategy):
            raise InputError(f"strategy: {self.name} is a MetaSchedule strategy, which needs a kernel to tune")
        return strategy

    def for_kernel(self, history: Sequence[Any] = ()) -> Any:
        """Make a MetaSchedule strategy for one kernel. `history` has the records of other shapes or targets."""
        from workbench.lab.search.adapter import Adapter  # `minimize` should not wait for TVM's import

        strategy = self.create()
        if isinstance(strategy, Strategy):
            strategy = strategy.for_meta_schedule()
        if isinstance(strategy, Adapter):
            strategy.history = history
        return strategy


def resolve_strategy(given: Any, options: BayesianOptions | None = None, name: str | None = None) -> Search:
    """Resolve a strategy, as in `resolve_strategy("bayesian", SearchOptions(kappa=3))`.

    Args:
        given: A built-in strategy's name, a `Strategy`, a MetaSchedule strategy, or a class or function that makes one.
        options: The options of the built-in strategies.
        name: What tables call it. The default is the name of the strategy or of its class.
    """
    if isinstance(given, str):
        return _built_in(strategy_name(given), options or SearchOptions(), name)
    name = name or getattr(given, "__name__", type(given).__name__)
    is_factory = callable(given) and not isinstance(given, Strategy)
    first = given() if is_factory else given
    create = functools.partial(next, _instances(name, first, given if is_factory else None))
    if isinstance(first, Strategy):
        return Search(name, create)
    from tvm.s_tir.meta_schedule import SearchStrategy

    from workbench.lab.search.adapter import Adapter

    if not isinstance(first, SearchStrategy):
        raise InputError(f"strategy: must be a name, a workbench.Strategy or a MetaSchedule strategy, got {name}")
    return Search(name, create) if isinstance(first, Adapter) else Search(name, create, 16, uses_cost_model=True)


def _built_in(kind: str, options: BayesianOptions, name: str | None) -> Search:
    if kind == "bayesian":
        return Search(name or kind, lambda: Bayesian(options))
    if kind == "random":
        return Search(name or kind, Random, batch=16)
    population = (options if isinstance(options, SearchOptions) else SearchOptions()).population
    batch = max(16, population // 8)  # TVM measures 64 candidates a round from a population of 512
    return Search(name or kind, lambda: Evolutionary(population), batch, uses_cost_model=True)


def _instances(name: str, first: Any, factory: Callable[[], Any] | None) -> Iterator[Any]:
    """Yield the caller's own object for the first search, and an unused one for each later search."""
    if factory is None and isinstance(first, Strategy):
        try:
            factory = functools.partial(copy.deepcopy, copy.deepcopy(first))
        except Exception as error:  # a user's object may hold anything, and one search needs no copy
            yield first
            raise InputError(
                f"strategy: pass the class of {name}, which cannot be copied: {first_line(error)}"
            ) from error
    yield first
    while True:
        yield factory() if factory else first.clone()
