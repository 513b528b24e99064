"""The options of the built-in strategies. They are notebook parameters too, so this imports no TVM."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import Field

from workbench.common.errors import InputError
from workbench.common.validation import Amount, Count, Declarations, nearest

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


def strategy_name(given: str) -> str:
    if (name := given.strip().lower()) not in (names := list(get_args(StrategyName))):
        raise InputError(f"strategy: unknown {given!r}; the nearest is {nearest(name, names)!r}")
    return name


def require_read(options: Sequence[str], strategy: Any) -> None:
    """Refuses the options that this strategy would ignore."""
    if "history" in options and not (isinstance(strategy, str) and strategy_name(strategy) == "bayesian"):
        raise InputError("history: only the strategy bayesian learns from it")
    if options and not isinstance(strategy, str):
        raise InputError(f"{', '.join(options)}: only the built-in strategies take options")
