"""What a search expects before it has measured anything: from earlier trials, and from how hardware is built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from workbench.compiler.spaces.knobs import LATENCY, as_key, features, powers_of_two, scaled
from workbench.lab.search.surrogate import Surrogate, normal_scores

POWER_OF_TWO = 0.3  # what such a size is worth, in standard deviations of the scores
MIN_TRIALS, MIN_SKILL = 6, 0.2
# A long history is modelled by its best trials and a draw of the others.
MAX_TRIALS, BEST_KEPT, MAX_TO_FIT = 300, 100, 100


@dataclass(frozen=True)
class Adviser:
    predict: Callable[[np.ndarray], np.ndarray]  # normal scores, from rows of points
    trust: float = 1.0  # its weight, until measurements show how well it predicts them
    is_history: bool = False


@dataclass(frozen=True)
class Setting:
    """Something that this space shares with earlier ones."""

    values: Sequence[Any]
    of: Callable[[np.ndarray], np.ndarray]  # an index into them for each row of points


def round_sizes(knobs: Sequence[Sequence[Any]]) -> list[Adviser]:
    """Warps, vectors and cache lines come in powers of two."""
    worth = [POWER_OF_TWO * (each - each.mean()) for each in map(powers_of_two, knobs)]
    adviser = Adviser(lambda points: np.sum([each[column] for each, column in zip(worth, points.T, strict=True)], 0))
    return [adviser] if any(each.any() for each in worth) else []


def from_history(tables: Sequence[pd.DataFrame], settings: Mapping[Any, Setting]) -> list[Adviser]:
    """One for each table of `settings` and latencies, unless it cannot even predict its own trials."""
    models = [model for table in tables if (model := _model(table, settings))]
    return [Adviser(model, 1 / len(models), is_history=True) for model in models]


def _model(table: pd.DataFrame, settings: Mapping[Any, Setting]) -> Callable[[np.ndarray], np.ndarray] | None:
    if len(table) < MIN_TRIALS or not (scores := normal_scores(-table[LATENCY].to_numpy(float))).any():
        return None
    random, order = np.random.default_rng(0), np.argsort(-scores, kind="stable")
    kept = random.permutation([*order[:BEST_KEPT], *random.permutation(order[BEST_KEPT:])[: MAX_TRIALS - BEST_KEPT]])
    theirs, ours = [], []
    for name, setting in settings.items():
        if name in table:
            both = scaled(features([*map(as_key, table[name].iloc[kept]), *setting.values]))
            theirs.append(both[: len(kept)])
            ours.append((both[len(kept) :], setting))
    if not theirs or not np.ptp(known := np.hstack(theirs), axis=0).any():
        return None
    surrogate = Surrogate(known.shape[1])
    surrogate.learn_scales(known[:MAX_TO_FIT], scores[kept[:MAX_TO_FIT]])
    surrogate.fit(known, scores[kept])
    if not (skill := surrogate.skill()) > MIN_SKILL:
        return None
    return lambda points: skill * surrogate.mean(np.hstack([rows[setting.of(points)] for rows, setting in ours]))
