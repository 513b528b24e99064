"""Lists the mixes that are worth a measurement: for each loss, the one that should be fastest."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from workbench.common.mixes import REST, covers
from workbench.common.precisions import INT8
from workbench.lab.profiling.timelines import Timeline

SPAN = 3  # a mix is listed if its expected loss is within this factor of the budget
MOST = 12  # for each set of precisions
PRICES = np.logspace(-4, 6, 400)  # of the whole budget's squared loss, in the model's time


class Candidate(NamedTuple):
    dtype: dict[str, str]
    with_int8: bool  # its ranges are fixed for whole tensors, so its loss is the hardest to foresee
    expected_loss: float
    expected_ms: float


def layer_times(timeline: Timeline, layers: Sequence[str]) -> pd.Series:
    """Share out a program's time among these layers. A call that has none of them counts with the next that does."""
    times, known, waiting = pd.Series(0.0, layers), set(layers), 0.0
    sites = (
        {number: site[1] for number, site in enumerate(timeline.manifest.sites)} if timeline.manifest.in_order else {}
    )
    for number, time in enumerate(np.median(timeline.duration_ms, axis=0)):
        waiting += time
        if own := list({found for name in sites.get(number, ()) if (found := _among(name, known))}):
            times[own] += waiting / len(own)
            waiting = 0.0
    return times + waiting / len(layers)


def _among(name: str, known: set[str]) -> str | None:
    return next((each for each in (name, name.partition("/")[0]) if each in known), None)


def candidates(table: pd.DataFrame, budget: float) -> list[Candidate]:
    """`table` has each layer's `median_ms` and `loss` in each `dtype`. Times add up, and so do squares of losses."""
    found: dict[str, Candidate] = {}
    for menu in (table[table.dtype != INT8], table):
        near = [each for each in _frontier(menu, budget) if budget / SPAN <= each.expected_loss <= budget * SPAN]
        for number in np.linspace(0, len(near) - 1, min(len(near), MOST)).round():
            found.setdefault(repr(near[int(number)].dtype), near[int(number)])
    return list(found.values())


def _frontier(table: pd.DataFrame, budget: float) -> Iterator[Candidate]:
    """Put a price on loss, and give each layer its cheapest precision. Each price gives one mix."""
    times, losses = (table.pivot(index="layer", columns="dtype", values=each) for each in ("median_ms", "loss"))
    ms, squares = times.to_numpy(), losses.to_numpy() ** 2
    costs = (ms + price * times.float32.sum() * squares / budget**2 for price in PRICES)
    for picks in dict.fromkeys(tuple(np.nanargmin(each, axis=1)) for each in costs):
        at, dtypes = (range(len(picks)), picks), dict(zip(times.index, times.columns[list(picks)], strict=True))
        yield Candidate(_shortened(dtypes), INT8 in dtypes.values(), np.sqrt(squares[at].sum()), ms[at].sum())


def _shortened(dtypes: dict[str, str]) -> dict[str, str]:
    """Write the commonest precision once, for the rest. A layer inside a module that is named must be named too."""
    ((rest, _),) = Counter(dtypes.values()).most_common(1)
    others = [layer for layer, dtype in dtypes.items() if dtype != rest]
    return {REST: rest} | {name: each for name, each in dtypes.items() if any(covers(key, name) for key in others)}
