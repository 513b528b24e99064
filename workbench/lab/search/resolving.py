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

TVM_POPULATION, TVM_BATCH, TVM_WARM_UP = 512, 64, 100  # MetaSchedule's defaults


@dataclass(frozen=True)
class Search:
    """Makes a new strategy for each search, and says how the tuner should run it on kernels."""

    name: str
    create: Callable[[], Any]  # returns a `Strategy` or a MetaSchedule strategy
    batch: int = 4  # candidates in a round
    uses_cost_model: bool = False  # whether it needs MetaSchedule's XGBoost model
    warm_up_trials: int = 2  # until which that model predicts noise
    # Whether a task's first schedules are drawn for it. An untrained model would pick no better, and takes seconds.
    draws_first: bool = False
    ends_with_droplet: bool = False
    learns_across_tasks: bool = False  # from the history and the `SpeedModel` that `for_kernel` is given

    def batch_for(self, devices: int) -> int:
        """Round the batch up, so that no device sits idle."""
        return -(-self.batch // devices) * devices

    def for_knobs(self) -> Strategy:
        """Make a strategy for a space that is not a kernel's."""
        if self.ends_with_droplet or not isinstance(strategy := self.create(), Strategy):
            raise InputError(f"strategy: {self.name} is a MetaSchedule strategy, which needs a kernel to tune")
        return strategy

    def for_kernel(self, history: Sequence[Any] = (), speed_model: Any = None, varies: bool = False) -> Any:
        """Make a MetaSchedule strategy for one kernel. `history` has the records of other shapes or targets."""
        from workbench.lab.search.adapter import Adapter  # `minimize` should not wait for TVM's import

        strategy = self.create()
        if isinstance(strategy, Strategy):
            strategy = Adapter(strategy) if varies else strategy.for_meta_schedule()
        if varies and not isinstance(strategy, Adapter):
            raise InputError(f"strategy: {self.name} is a MetaSchedule strategy, which needs fixed shapes")
        if isinstance(strategy, Adapter):
            strategy.history, strategy.speed_model = history, speed_model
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
    evolutionary = Search(
        "",
        lambda: Evolutionary(options.population),
        max(16, options.population * TVM_BATCH // TVM_POPULATION),
        uses_cost_model=True,
        draws_first=True,
    )
    as_shipped = {"create": lambda: Evolutionary(TVM_POPULATION), "batch": TVM_BATCH, "warm_up_trials": TVM_WARM_UP}
    searches = {
        "bayesian": Search("", lambda: Bayesian(options), learns_across_tasks=True),
        "random": Search("", Random, batch=16),
        "evolutionary": evolutionary,
        "evolutionary_tvm": replace(evolutionary, **as_shipped),  # type: ignore[arg-type]
        "droplet": replace(evolutionary, ends_with_droplet=True),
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
