"""A search over any objective, as a table of trials."""

import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

import pandas as pd

from workbench.common.errors import InputError
from workbench.compiler.spaces.knobs import LATENCY, Space, column, measurements
from workbench.lab.search import plain_strategies
from workbench.lab.search.options import SearchOptions, strategy_name
from workbench.lab.search.plain_search import Measured
from workbench.lab.search.strategy import Strategy


def maker(
    strategy: Any, space: Space, options: SearchOptions, seed: int, history: Sequence[pd.DataFrame] = ()
) -> Callable[[], Strategy]:
    """From a name, a `Strategy`, or a class or function that makes one."""
    if isinstance(strategy, str):
        makers: dict[str, Callable[[], Strategy]] = {
            "bayesian": lambda: plain_strategies.Bayesian(space, options, seed, history),
            "evolutionary": lambda: plain_strategies.Evolutionary(space, seed, options.population),
            "random": lambda: plain_strategies.Random(space, seed),
        }
        return makers[strategy_name(strategy)]
    if not isinstance(made := strategy() if callable(strategy) else strategy, Strategy):
        raise InputError("strategy: must be a name or a workbench.Strategy. MetaSchedule's own need a kernel to tune")
    return lambda: made


def usable_history(history: Any, space: Space) -> list[pd.DataFrame]:
    """Tables of knobs and latencies. A table with several workloads or targets becomes one for each."""
    tables = []
    is_list = isinstance(history, Iterable) and not isinstance(history, pd.DataFrame | str)
    for number, table in enumerate(history if is_list else [history], start=1):
        if not isinstance(table, pd.DataFrame) or LATENCY not in table or not table.columns.is_unique:
            raise InputError(f"history: item {number} must be a DataFrame with a column for each knob, and {LATENCY}")
        if len(table) and not set(measurements(table)) & set(space.options):
            raise InputError(f"history: table {number} has none of the knobs {', '.join(map(str, space.options))}")
        tables += [measurements(part) for _, part in workloads(table)]
    return tables


def workloads(table: pd.DataFrame) -> list[tuple[Any, pd.DataFrame]]:
    is_log = {"workload", "target", "config", "format"} <= set(table)
    return list(table.groupby(["workload", "target"], dropna=False, sort=False)) if is_log else [((), table)]


def as_latency(returned: Any, configuration: dict[Any, Any]) -> float | None:
    if returned is None or returned is pd.NA:
        return None
    value = returned.item() if getattr(returned, "shape", None) in ((), (1,)) else returned
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputError(f"objective: must return milliseconds or None, but gave {returned!r} for {configuration}")
    return float(value) if math.isfinite(value) else None


def trial_table(space: Space, found: Sequence[Measured]) -> pd.DataFrame:
    rows = [space.configuration(each.point) for each in found]
    table = pd.DataFrame({name: column([row[name] for row in rows]) for name in space.options})
    table.insert(0, "trial", range(1, len(found) + 1))
    latency = pd.Series([each.latency_ms for each in found], dtype=float)
    return table.assign(
        latency_ms=latency,
        status=latency.notna().map({True: "ok", False: "failed"}),
        best_ms=latency.cummin().ffill(),
        search_s=[each.search_s for each in found],
    )
