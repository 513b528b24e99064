"""`workbench.importance`: which knobs of a search matter, and what each of their values does to the time."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.model_selection import KFold

from workbench.common.errors import InputError
from workbench.common.validation import nearest
from workbench.compiler.spaces.knobs import LATENCY, as_key, configurations, features, measurements
from workbench.lab.search.minimizing import workloads

FEWEST_TRIALS, MOST_TRIALS = 10, 3000
FOLDS, TREES, SHUFFLES = 5, 60, 4
MOST_VALUES = 12  # of a knob, whose effects are given
BACKGROUND = 200  # trials over which an effect is averaged


def importance(trials: pd.DataFrame, task: str | None = None) -> pd.DataFrame:
    """Say which knobs decide the time, from a forest of trees that is fitted to the logarithms of the trials' times.

    Args:
        trials: The result of `minimize` or `read_log`, or a kernel's or a program's `.trials`.
        task: The kernel or workload to look at, if there are several. By default, the one with most valid trials.

    Returns:
        A row for each value of each knob, the most important knob first. `importance` is the knob's share of what
        the forest explains, and `explained` is the share of the variance that it predicts for trials left out of it.
        `relative_time` is the predicted time with that value, over that with the knob's best.

    Raises:
        InputError: The table has too few valid trials, or no knob that varies.
    """
    name, table = _chosen(trials, task)
    table = table.sample(min(len(table), MOST_TRIALS), random_state=0)
    keys = {knob: list(map(as_key, table[knob])) for knob in table.columns.drop(LATENCY)}
    encoded = {knob: _encoded(values) for knob, values in keys.items() if len(set(values)) > 1}
    if len(table) < FEWEST_TRIALS or not encoded:
        raise InputError(
            f"trials: it takes {FEWEST_TRIALS} valid trials whose knobs differ, and there are {len(table)}"
        )
    x, y, random = np.hstack(list(encoded.values())), np.log(table[LATENCY].to_numpy()), np.random.default_rng(0)
    owners = np.repeat(range(len(encoded)), [each.shape[1] for each in encoded.values()])

    def forest(rows: np.ndarray | slice) -> ExtraTreesRegressor:
        return ExtraTreesRegressor(TREES, random_state=0).fit(x[rows], y[rows])

    # A knob matters by how much worse the forest predicts new trials when that knob's values are shuffled.
    error, losses = 0.0, np.zeros(len(encoded))
    for fitted, held_out in KFold(FOLDS).split(x):
        model, rows = forest(fitted), np.tile(held_out, SHUFFLES)
        error += (plain := np.sum((model.predict(x[rows]) - y[rows]) ** 2) / SHUFFLES)
        for number in range(len(encoded)):
            shuffled = np.where(owners == number, x[random.integers(len(x), size=len(rows))], x[rows])
            losses[number] += np.sum((model.predict(shuffled) - y[rows]) ** 2) / SHUFFLES - plain
    shares, model, parts = losses.clip(0) / (losses.clip(0).sum() or 1), forest(slice(None)), []
    for number, knob in sorted(enumerate(encoded), key=lambda item: -shares[item[0]]):
        places, values = pd.factorize(pd.Series(keys[knob], dtype=object), use_na_sentinel=False)
        counts, firsts = np.bincount(places), np.unique(places, return_index=True)[1]
        shown = sorted(np.argsort(-counts, kind="stable")[:MOST_VALUES], key=lambda at: _order(keys[knob][firsts[at]]))
        logs = np.array(
            [model.predict(np.where(owners == number, x[firsts[at]], x[:BACKGROUND])).mean() for at in shown]
        )
        own = {"value": [_label(values[at]) for at in shown], "relative_time": np.exp(logs - logs.min())}
        parts.append(pd.DataFrame({"knob": knob, "importance": shares[number], **own, "trials": counts[shown]}))
    explained = max(1 - error / (len(y) * y.var() or np.inf), 0) if y.var() else 0
    return pd.concat(parts, ignore_index=True).assign(explained=explained, task=name, evidence="modelled")


def _chosen(trials: pd.DataFrame, task: str | None) -> tuple[str, pd.DataFrame]:
    """Return the name of one task, and the knobs and times of its valid trials."""
    if not isinstance(trials, pd.DataFrame) or LATENCY not in trials or not trials.columns.is_unique:
        raise InputError(f"trials: must be a table of trials, with the column {LATENCY}")
    label = next((name for name in ("task", "workload") if name in trials and "config" in trials), None)
    parts = [part for _, part in trials.groupby(label, sort=False)] if label == "task" else workloads(trials)
    named = [(str(part[label].iloc[0]) if label and len(part) else "", part) for part in parts]
    if task is not None and task not in (names := [name for name, _ in named]):
        raise InputError(f"task: there is no {task!r}; the nearest is {nearest(str(task), names)!r}")
    tables = [(name, configurations(measurements(part))) for name, part in named if task in (None, name)]
    valid = [(name, table[table[LATENCY] > 0]) for name, table in tables]
    return max(valid, key=lambda each: len(each[1]), default=("", trials[[LATENCY]]))


def _encoded(values: list[Hashable]) -> np.ndarray:
    """A knob is absent from the trials whose loop structure has no such decision."""
    is_set = np.array([each is not None for each in values])
    known = features([each for each in values if each is not None])
    columns = np.tile(known.min(0) - 1, (len(values), 1))
    columns[is_set] = known
    return columns


def _order(value: Hashable) -> tuple[bool, tuple[float, ...], str]:
    parts = value if isinstance(value, tuple) else (value,)
    return value is None, tuple(each for each in parts if isinstance(each, int | float)), str(value)


def _label(value: object) -> str:
    if isinstance(value, tuple):
        return "x".join(map(_label, value))
    return "none" if pd.isna(value) else f"{value:g}" if isinstance(value, float) else str(value)
