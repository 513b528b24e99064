"""`workbench.minimize`."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import pandas as pd

from workbench.common.errors import InputError
from workbench.common.validation import validated
from workbench.compiler.spaces.knobs import Point, Space
from workbench.lab.search.minimizing import Trial, history_tables, search, trial_table
from workbench.lab.search.options import SearchArguments, check_options
from workbench.lab.search.resolving import resolve_strategy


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

    Example:
        trials = workbench.minimize(lambda knobs: time_ms(**knobs), {"block": [16, 32, 64], "unroll": range(1, 9)})

    Args:
        objective: Takes one configuration as a dict, and returns milliseconds, or None for a failure.
        space: A table of the valid configurations, or each knob's values.
        trials: How often to call `objective`, never twice with one configuration. A small space ends sooner.
        strategy: `bayesian`, `evolutionary`, `random`, or a `workbench.Strategy`.
        history: Tables of the knobs and `latency_ms`, from other devices or shapes, for `bayesian` to learn from.
        options: The options of the built-in strategies, such as `kappa`; see docs/search.md.

    Returns:
        A row for each trial: `trial`, the knobs, `latency_ms`, `status`, `best_ms` so far, and `search_s`.
        An exception from `objective`, or Ctrl-C, ends the search, and has that table as its attribute `trials`.
    """
    given = validated(SearchArguments, {"trials": trials, "seed": seed} | options)
    if not callable(objective):
        raise InputError("objective: must be a function of one configuration")
    knobs = Space.of(space)
    tables = history_tables(() if history is None else history, knobs)
    searcher = resolve_strategy(strategy, given).for_knobs()
    check_options(strategy, options, has_history=bool(tables))

    def measure(point: Point) -> float | None:
        return _as_latency(objective(knobs.configuration(point)), knobs.configuration(point))

    found: list[Trial] = []
    try:
        found.extend(search(measure, knobs, searcher, given.trials, given.seed, tables))
    except BaseException as error:
        error.trials = trial_table(knobs, found)  # type: ignore[attr-defined]
        error.add_note(f"The {len(found)} trials before this are in the exception's attribute `trials`.")
        raise
    return trial_table(knobs, found)


def _as_latency(returned: Any, configuration: dict[Any, Any]) -> float | None:
    if returned is None or returned is pd.NA:
        return None
    value = returned.item() if getattr(returned, "shape", None) in ((), (1,)) else returned
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputError(f"objective: must return milliseconds or None, but gave {returned!r} for {configuration}")
    return float(value) if math.isfinite(value) else None
