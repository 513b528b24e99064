"""The options of the built-in strategies. They are notebook parameters too, so this imports no TVM."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from workbench.common.errors import InputError
from workbench.common.validation import Amount, Count, Declarations, Whole, nearest

StrategyName = Literal["evolutionary", "bayesian", "random"]


class BayesianOptions(Declarations):
    acquisition: Literal["ucb", "poi", "ei"] = Field("ucb", description="How `bayesian` scores a candidate")
    kappa: Amount = Field(2.0, description="Exploration for `ucb`, in standard deviations")
    xi: Amount = Field(0.01, description="Exploration for `poi` and `ei`, as a share of the scores' range")
    log_limit: Annotated[Count, Field(ge=2, le=5000)] = Field(
        250, description="Most observations kept; past it the optimiser starts empty"
    )
    lru: bool = Field(False, description="At the limit, drop the least recently used observation instead")
    heap: bool = Field(False, description="Measure the best of all that was scored, not each climb's best")
    sdr: bool = Field(False, description="Sequential domain reduction: narrow the search around the best point")
    learn_from_failures: bool = Field(True, description="Tell the optimiser about failed candidates")


class SearchOptions(BayesianOptions):
    population: Annotated[Count, Field(ge=8, le=8192)] = Field(
        64, description="Population of `evolutionary`; TVM's own default is 512"
    )


class SearchArguments(SearchOptions):
    """The options, with the arguments that every public function of search takes."""

    trials: Annotated[Count, Field(le=1_000_000)]
    seed: Annotated[Whole, Field(lt=2**32)]


def strategy_name(given: str) -> str:
    if (name := given.strip().lower()) not in (names := list(get_args(StrategyName))):
        raise InputError(f"strategy: unknown {given!r}; the nearest is {nearest(name, names)!r}")
    return name


def check_options(strategy: Any, options: Collection[str], has_history: bool = False) -> None:
    """Raise an `InputError` if the strategy would ignore these options, or a history."""
    if has_history and not (isinstance(strategy, str) and strategy_name(strategy) == "bayesian"):
        raise InputError("history: only the strategy bayesian learns from it")
    if options and not isinstance(strategy, str):
        raise InputError(f"{', '.join(options)}: only the built-in strategies take options")
