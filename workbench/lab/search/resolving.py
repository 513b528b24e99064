"""Turns what a user gives as `strategy` into a `Search`, for `minimize`, replays and tuning alike."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from workbench.common.errors import InputError, first_line
from workbench.common.validation import Count, Whole, nearest
from workbench.lab.search.built_in import Evolutionary, Random
from workbench.lab.search.optimiser import Bayesian
from workbench.lab.search.options import SearchOptions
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


class SearchArguments(SearchOptions):
    """The options, with the arguments that every public function of search takes."""

    trials: Annotated[Count, Field(le=1_000_000)]
    seed: Annotated[Whole, Field(lt=2**32)]

    def resolve(self, strategy: Any, has_history: bool) -> Search:
        """Resolve a strategy. Raises InputError if it would ignore one of the given options, or a history."""
        search, options = resolve_strategy(strategy, self), self.model_fields_set & set(SearchOptions.model_fields)
        if has_history and not (isinstance(strategy, str) and search.name == "bayesian"):
            raise InputError("history: only the strategy bayesian learns from it")
        if options and not isinstance(strategy, str):
            raise InputError(f"{', '.join(sorted(options))}: only the built-in strategies take options")
        return search


def resolve_strategy(given: Any, options: SearchOptions | None = None, name: str | None = None) -> Search:
    """Resolve a strategy, as in `resolve_strategy("bayesian", SearchOptions(kappa=3))`.

    Args:
        given: A built-in strategy's name, a `Strategy`, a MetaSchedule strategy, or a class or function that makes one.
        options: The options of the built-in strategies.
        name: What tables call it. The default is the name of the strategy or of its class.
    """
    if isinstance(given, str):
        return _built_in(given, options or SearchOptions(), name)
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


def _built_in(given: str, options: SearchOptions, name: str | None) -> Search:
    batch = max(16, options.population // 8)  # TVM measures 64 candidates a round from a population of 512
    searches = {
        "bayesian": Search("bayesian", lambda: Bayesian(options)),
        "random": Search("random", Random, batch=16),
        "evolutionary": Search("evolutionary", lambda: Evolutionary(options.population), batch, uses_cost_model=True),
    }
    if (kind := given.strip().lower()) not in searches:
        raise InputError(f"strategy: unknown {given!r}; the nearest is {nearest(kind, list(searches))!r}")
    return replace(searches[kind], name=name or kind)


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
