"""Priors predict a point's score before it is measured: from earlier trials, or from how hardware is built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from workbench.compiler.spaces.knobs import LATENCY, as_key, features, powers_of_two, scaled
from workbench.lab.search.surrogate import Surrogate, normal_scores

Model = Callable[[np.ndarray], np.ndarray]  # from rows of points to their predicted normal scores

POWER_OF_TWO_BONUS = 0.3  # in standard deviations of the scores
MIN_TRIALS, MIN_CORRELATION = 6, 0.2
# A long history is modelled by its best trials and a random sample of the others.
MAX_TRIALS, BEST_KEPT, MAX_TO_FIT = 300, 100, 100


@dataclass(frozen=True)
class Prior:
    predict: Model
    weight: float = 1.0  # the initial one. Measurements then show how well the prior predicts them
    is_transfer: bool = False  # whether it was fitted to earlier trials


@dataclass(frozen=True)
class SharedKnob:
    """A knob of this space that tables of earlier trials may have too."""

    values: Sequence[Any]
    index: Callable[[np.ndarray], np.ndarray]  # from rows of points to an index into `values` for each


def power_of_two_priors(knobs: Sequence[Sequence[Any]]) -> list[Prior]:
    """Prefer sizes that are powers of two, as warps, vectors and cache lines are. Empty if no knob is a size."""
    bonuses = [POWER_OF_TWO_BONUS * (each - each.mean()) for each in map(powers_of_two, knobs)]
    prior = Prior(lambda points: np.sum([each[column] for each, column in zip(bonuses, points.T, strict=True)], 0))
    return [prior] if any(each.any() for each in bonuses) else []


def from_history(tables: Sequence[pd.DataFrame], knobs: Mapping[Any, SharedKnob]) -> list[Prior]:
    """Fit a transfer model to each table of knobs and latencies, and keep those that predict their own trials."""
    models = [model for table in tables if (model := _transfer_model(table, knobs))]
    return [Prior(model, 1 / len(models), is_transfer=True) for model in models]


def _transfer_model(table: pd.DataFrame, knobs: Mapping[Any, SharedKnob]) -> Model | None:
    if len(table) < MIN_TRIALS or not (scores := normal_scores(-table[LATENCY].to_numpy(float))).any():
        return None
    random, order = np.random.default_rng(0), np.argsort(-scores, kind="stable")
    kept = random.permutation([*order[:BEST_KEPT], *random.permutation(order[BEST_KEPT:])[: MAX_TRIALS - BEST_KEPT]])
    theirs, ours = [], []
    for name, knob in knobs.items():
        if name in table:
            both = scaled(features([*map(as_key, table[name].iloc[kept]), *knob.values]))
            theirs.append(both[: len(kept)])
            ours.append((both[len(kept) :], knob))
    if not theirs or not np.ptp(known := np.hstack(theirs), axis=0).any():
        return None
    surrogate = Surrogate(known.shape[1])
    surrogate.learn_scales(known[:MAX_TO_FIT], scores[kept[:MAX_TO_FIT]])
    surrogate.fit(known, scores[kept])
    correlation = surrogate.leave_one_out_correlation()
    if not correlation > MIN_CORRELATION:
        return None
    return lambda points: correlation * surrogate.mean(np.hstack([rows[knob.index(points)] for rows, knob in ours]))
