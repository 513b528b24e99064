"""Spaces of named knobs, and their values as features for a model. This module does not import TVM."""

import hashlib
import json
import math
import pickle
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from workbench.common.errors import InputError

Point = tuple[int, ...]  # an option's index for each knob

LATENCY = "latency_ms"
# In a table of measurements, these columns say how a trial went, and are not knobs.
OUTCOMES = (LATENCY, "trial", "status", "best_ms", "comment", "evidence", "gflops", "search_s")
MAX_OPTIONS, MAX_NAMES, MAX_ROWS = 100_000, 1000, 1_000_000
MAX_PARTS = 64  # an array with more elements is identified by its hash
STATUS_WORDS = {
    "ok": "^(ok|okay|success(ful)?|succeeded|pass(ed)?|done|valid|correct|completed?|finished|true|yes|no ?error)$",
    "skipped": "skip|prune|cancel|pending|running|waiting|not run",
    "failed": "fail|err|timed? ?out|crash|wrong|invalid|incorrect|mismatch|abort|kill|oom|out of|^(false|no|not .*)$",
}


def features(values: Sequence[Any]) -> np.ndarray:
    """Return a row for each value: a size's logarithm and whether it is a power of two, or a one-hot code."""
    if all(isinstance(each, tuple) for each in values) and len(sizes := set(map(len, values))) == 1 and min(sizes):
        return np.hstack([features(part) for part in zip(*values, strict=True)])
    names = [(isinstance(each, bool), each) for each in values]
    mixes_booleans = len({is_bool for is_bool, _ in names}) > 1 and len(set(names)) <= MAX_NAMES
    if mixes_booleans or not all(isinstance(each, Real) and math.isfinite(each) for each in values):
        places = {name: place for place, name in enumerate(dict.fromkeys(names))}
        if len(places) > MAX_NAMES:
            raise InputError(f"space: a knob may have at most {MAX_NAMES:,} values that are not numbers")
        return np.eye(len(places))[[places[each] for each in names]]
    numbers = np.array(values, float)
    if numbers.min() > 0:
        return np.column_stack([np.log2(numbers), powers_of_two(values)])
    return (np.arcsinh(numbers) if not (numbers % 1).any() else numbers)[:, None]


def powers_of_two(values: Sequence[Any]) -> np.ndarray:
    """Return 1 for each power of two and 0 for any other value. If the values are not sizes, all are 0."""
    if len(set(values)) < 3 or not all(isinstance(each, Real) and each % 1 == 0 and not each < 1 for each in values):
        return np.zeros(len(values))
    return np.array([int(each).bit_count() == 1 for each in values], float)


def scaled(knob: np.ndarray) -> np.ndarray:
    """Scale each feature to run from 0 to 1, and drop those that are constant."""
    span = np.ptp(knob, axis=0)
    return (knob - knob.min(axis=0))[:, span > 0] / span[span > 0]


def as_key(value: Any) -> Hashable:
    """Return a key that is equal for values that mean the same to a model, such as 16 and 16.0."""
    if type(value) in (int, str):  # first, since a large table has millions of these
        return value
    if isinstance(value, list | tuple):
        return tuple(map(as_key, value))
    if _is_array(value):
        is_small = math.prod(value.shape) <= MAX_PARTS
        return as_key(value.tolist()) if is_small else hashlib.sha256(pickle.dumps(value.tolist())).digest()
    if not isinstance(value, Hashable):
        return repr(value)
    return None if pd.isna(value) else value


def identity(value: Any) -> Any:
    """Return a key that differs for all values that an objective can tell apart, such as True, 1 and 1.0."""
    if type(value) in (int, str):
        return value
    if isinstance(value, np.generic):
        return identity(value.item())
    if isinstance(value, list | tuple):
        return type(value), tuple(map(identity, value))
    if isinstance(value, Mapping | Set):
        return type(value), frozenset(map(identity, value.items() if isinstance(value, Mapping) else value))
    if _is_array(value):
        return type(value), str(value.dtype), tuple(value.shape), str(getattr(value, "device", "")), as_key(value)
    return type(value), repr(value) if isinstance(value, float) else value if isinstance(value, Hashable) else id(value)


def _is_array(value: Any) -> bool:
    """Recognise an array of numpy, PyTorch or a similar library, without importing it."""
    return hasattr(value, "tolist") and hasattr(value, "shape") and not isinstance(value, type)


def column(values: Sequence[Any]) -> pd.Series:
    """Make a column that keeps its values. pandas would turn None and 16 into floats, and arrays into axes."""
    if len(kinds := set(map(type, values))) == 1 and kinds <= {bool, int, float, str}:
        return pd.Series(values)
    return pd.Series(np.fromiter(values, object, len(values)), dtype=object)


def measurements(table: pd.DataFrame) -> pd.DataFrame:
    """Return only the knobs and `latency_ms`. A log's table and a kernel's trials have their knobs in `config`."""
    if {"config", "format", "workload"} <= set(table) or {"config", "task", "strategy"} <= set(table):
        knobs = pd.DataFrame([_settings(text) for text in table.config], index=table.index, dtype=object)
    else:
        knobs = table.drop(columns=list(OUTCOMES), errors="ignore")
    latency = table[LATENCY]
    if "status" in table:
        has_failed = table.status.map(lambda word: status_of(str(word)) in ("failed", "skipped"))
        latency = latency.mask(has_failed.astype(bool))
    try:
        return knobs.assign(**{LATENCY: pd.to_numeric(latency).astype(float).replace(np.inf, np.nan)})
    except (ValueError, TypeError) as error:
        raise InputError(f"{LATENCY} must hold numbers, and be empty for a failure: {error}") from error


def configurations(table: pd.DataFrame) -> pd.DataFrame:
    """Drop blank rows, such as a log's records without knobs. A row in which every knob is None is a real choice."""
    knobs = table.drop(columns=LATENCY, errors="ignore")
    is_blank = knobs.isna().all(axis=1).to_numpy(copy=True)
    is_blank[is_blank] = [
        not row.size or any(each is not None for each in row) for row in knobs[is_blank].to_numpy(object)
    ]
    return table[~is_blank]


def status_of(word: str) -> str | None:
    """Translate a status such as "Timed out" to `ok`, `failed` or `skipped`. An unknown word gives None."""
    text = re.sub(r"[\W_]+", " ", word.lower()).strip()
    return next((status for status, pattern in STATUS_WORDS.items() if re.search(pattern, text)), None)


def named_decisions(instructions: list[list[Any]], decisions: list[Any]) -> dict[str, Any]:
    """Name each decision of a stored trace for what it sets. A choice is stored as its index, and gets its value."""
    found, counts = {}, Counter[str]()
    for place, value in decisions:
        kind, _, attributes, outputs = instructions[place] if place < len(instructions) else ("decision", [], [], [])
        name = {"SamplePerfectTile": "tile", "SampleComputeLocation": "compute_at"}.get(kind, kind)
        if kind == "SampleCategorical":
            user = next((each for each in instructions[place:] if outputs[0] in each[1]), ["choice"])
            name, value = user[2][0].rpartition(".")[2] if user[0] == "Annotate" else user[0], attributes[0][value]
        counts[name] += 1
        found[f"{name.lower()}_{counts[name]}"] = value
    return found


def _settings(config: Any) -> dict[str, Any]:
    return json.loads(config) if isinstance(config, str) and config.startswith("{") else {}


@dataclass(frozen=True)
class Space:
    options: dict[Any, tuple[Any, ...]]  # by the knob's name
    listed: np.ndarray | None = None  # the valid points, unless all are

    @classmethod
    def of(cls, given: Any) -> "Space":
        """Make a space from a table of the valid configurations, or from a dict of each knob's values."""
        if isinstance(given, pd.DataFrame):
            if not given.columns.is_unique:
                raise InputError(f"space: the column {given.columns[given.columns.duplicated()][0]!r} is there twice")
            if len(given) > MAX_ROWS:
                raise InputError(f"space: a table may have at most {MAX_ROWS:,} rows")
            table = configurations(measurements(given).drop(columns=LATENCY) if LATENCY in given else given)
            space = cls.of({name: _values(table[name]) for name in table})
            return cls(space.options, np.unique(space.points(table), axis=0))
        if not isinstance(given, Mapping) or not given:
            raise InputError("space: must be a DataFrame with a column for each knob, or a dict of each knob's values")
        if taken := [name for name in given if name in OUTCOMES]:
            raise InputError(f"space: the table of trials has its own column {taken[0]!r}; rename that knob")
        return cls({name: _distinct(name, values) for name, values in given.items()})

    @property
    def keys(self) -> dict[Any, list[Hashable]]:
        return {name: list(map(as_key, values)) for name, values in self.options.items()}

    @property
    def size(self) -> int:
        return math.prod(map(len, self.options.values())) if self.listed is None else len(self.listed)

    def points(self, table: pd.DataFrame) -> np.ndarray:
        """Return the point of each row, which must lie in this space."""
        places = {name: {identity(each): n for n, each in enumerate(values)} for name, values in self.options.items()}
        return np.array([[places[name][identity(each)] for each in _values(table[name])] for name in places]).T

    def configuration(self, point: Point) -> dict[Any, Any]:
        return {name: values[place] for (name, values), place in zip(self.options.items(), point, strict=True)}


def _values(knob: pd.Series) -> list[Any]:
    """Return a column's values, with None for a gap. Integers that pandas made floats for a gap are restored."""
    if not knob.hasnans:
        return knob.tolist()
    is_whole = knob.dtype.kind == "f" and bool((knob.dropna() % 1 == 0).all())
    return [None if gap else int(each) if is_whole else each for each, gap in zip(knob, knob.isna(), strict=True)]


def _distinct(name: Any, values: Any) -> tuple[Any, ...]:
    """Return a knob's distinct values, sorted if they can be compared."""
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"space: {name} must have a list of values, got {values!r}")
    found: dict[Any, Any] = {}
    for value in values:
        found.setdefault(identity(value), value.item() if isinstance(value, np.generic) else value)
        if len(found) > MAX_OPTIONS:
            raise InputError(f"space: {name} may have at most {MAX_OPTIONS:,} values")
    if not found:
        raise InputError(f"space: {name} has no values")
    try:
        return tuple(sorted(found.values(), key=as_key))  # type: ignore[arg-type]
    except TypeError:
        return tuple(found.values())
