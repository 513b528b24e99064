"""The options of the built-in strategies. They are notebook parameters too, so this imports no TVM."""

from typing import Annotated, Literal

from pydantic import Field

from workbench.common.validation import Amount, Count, Declarations

StrategyName = Literal["evolutionary", "bayesian", "random", "droplet", "evolutionary_tvm"]


class BayesianOptions(Declarations):
    acquisition: Literal["ucb", "poi", "ei"] = "ucb"  # how a candidate is scored
    kappa: Amount = 2.0  # exploration for `ucb`, in standard deviations
    xi: Amount = 0.01  # exploration for `poi` and `ei`, as a share of the scores' range
    log_limit: Annotated[Count, Field(ge=2, le=5000)] = 250  # past this many observations, the optimiser starts empty
    lru: bool = False  # at the limit, drop the least recently used observation instead
    heap: bool = False  # measure the best of all that was scored, not each climb's best
    sdr: bool = False  # sequential domain reduction: narrow the search around the best point
    learn_from_failures: bool = True


class SearchOptions(BayesianOptions):
    population: Annotated[Count, Field(ge=8, le=8192)] = 64  # of `evolutionary`; TVM's own default is 512


# The parameters that say how a search goes about its work. Runs that differ only in these are compared.
STRATEGY_PARAMETERS = {"strategies", "shares", *SearchOptions.model_fields}
