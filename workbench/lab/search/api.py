"""`workbench.minimize`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from workbench.common.errors import InputError
from workbench.common.validation import Count, Whole, validated
from workbench.compiler.spaces.knobs import Point, Space
from workbench.lab.search.minimizing import as_latency, maker, trial_table, usable_history
from workbench.lab.search.options import SearchOptions, require_read
from workbench.lab.search.plain_search import Measured, search


class _Settings(SearchOptions):
    trials: Annotated[Count, Field(le=1_000_000)]
    seed: Annotated[Whole, Field(lt=2**32)]


def minimize(
    objective: Callable[[dict[str, Any]], float | None],
    space: pd.DataFrame | Mapping[str, Iterable[Any]],
    trials: int = 100,
    strategy: Any = "bayesian",
    seed: int = 0,
    history: Sequence[pd.DataFrame] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Search for the configuration that takes least time.

    Args:
        objective: Takes one configuration as a dict, and returns milliseconds, or None for a failure.
        space: A table of the valid configurations, or each knob's values.
        trials: Calls of `objective`, each with another configuration. A small space ends sooner.
        strategy: `bayesian`, `evolutionary`, `random`, or a `workbench.Strategy`.
        history: Tables of the knobs and `latency_ms`, from other devices or shapes, for `bayesian` to learn from.
        options: Those of the built-in strategies, as in the tuning notebook.

    Returns:
        A row for each trial: `trial`, the knobs, `latency_ms`, `status`, `best_ms` so far, and `search_s`.
        An exception from `objective`, or Ctrl-C, ends the search, and has that table as its attribute `trials`.
    """
    given = validated(_Settings, {"trials": trials, "seed": seed} | options)
    if not callable(objective):
        raise InputError("objective: must be a function of one configuration")
    knobs = Space.of(space)
    tables = usable_history(() if history is None else history, knobs)
    create = maker(strategy, knobs, given, given.seed, tables)
    require_read([*options, *["history"] * bool(tables)], strategy)

    def measure(point: Point) -> float | None:
        return as_latency(objective(knobs.configuration(point)), knobs.configuration(point))

    found: list[Measured] = []
    try:
        found.extend(search(measure, knobs, create, given.trials, given.seed))
    except BaseException as error:
        error.trials = trial_table(knobs, found)  # type: ignore[attr-defined]
        error.add_note(f"The {len(found)} trials before this are in the exception's attribute `trials`.")
        raise
    return trial_table(knobs, found)
