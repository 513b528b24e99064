"""Turns the trials of other shapes and targets into priors for a kernel's search.

Their knobs have other options, so traces are compared by their settings: each factor of each split, each annotation,
and the loop structure.
"""

import functools
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.common.errors import InputError
from workbench.compiler.records.database import Record
from workbench.compiler.records.file_names import ALL_TRIALS
from workbench.compiler.records.record_files import read_records
from workbench.compiler.spaces.decisions import DecisionSpace
from workbench.compiler.spaces.knobs import LATENCY
from workbench.lab.search.surrogate import MIN_TRIALS, Prior, SharedKnob, from_history

MAX_SOURCES = 8  # each costs a prediction for every point that is scored
STRUCTURE, UNSET = "structure", 1


class _Decided(NamedTuple):
    """Points to a trace's sampling instruction number `sample`, and for a tiling to its factor number `part`."""

    sample: int
    part: int | None


def read_history(sources: Iterable[str | Path]) -> list[Record]:
    try:
        return [record for source in sources for record in read_records(source, ALL_TRIALS)]
    except InputError as error:
        raise InputError(str(error).replace("records:", "history:", 1)) from error


def related(space: DecisionSpace, records: Iterable[Record]) -> list[pd.DataFrame]:
    """Return a table of settings and latencies for each workload and target that schedules the same blocks."""
    ours, rows = set().union(*(_blocks(trace[0]) for trace in space.sketches)), defaultdict(list)
    for record in records:
        if record.trace and (found := _recorded(record.trace)) and found[0] <= ours:
            latency = np.nan if record.seconds is None else record.seconds * 1e3
            rows[record.workload, record.target, record.gpu].append(found[1] | {LATENCY: latency})
    longest = sorted((each for each in rows.values() if len(each) >= MIN_TRIALS), key=len, reverse=True)
    tables = [pd.DataFrame(each) for each in longest[:MAX_SOURCES]]
    return [table.fillna({name: UNSET for name in table if name != LATENCY}) for table in tables]


def transfer_priors(space: DecisionSpace, records: Sequence[Record]) -> list[Prior]:
    tables = related(space, records)
    return from_history(tables, settings_of(space)) if tables else []


def settings_of(space: DecisionSpace) -> dict[str, SharedKnob]:
    sketches = [_settings(trace[0]) for trace in space.sketches]
    names = dict.fromkeys(name for each in sketches for name in each)
    return {name: _setting(space, [each.get(name) for each in sketches]) for name in names}


def _setting(space: DecisionSpace, by_sketch: list[Any]) -> SharedKnob:
    values, starts, slots = list[Any](), [], []
    for sketch, source in enumerate(by_sketch):
        starts.append(len(values))
        if isinstance(source, _Decided):
            slots.append(slot := space.slot(sketch, source.sample))
            values += [each if source.part is None else each[source.part] for each in space.knobs[slot].shown]
        else:
            slots.append(0)
            values.append(UNSET if source is None else source)

    def place(points: np.ndarray) -> np.ndarray:
        slot = np.take(slots, points[:, 0])
        return np.take(starts, points[:, 0]) + (slot > 0) * points[np.arange(len(points)), slot]

    return SharedKnob(values, place)


@functools.lru_cache(maxsize=20_000)
def _recorded(trace: str) -> tuple[set[str], dict[str, Any]] | None:
    """Return a trace's blocks and settings, or None if it decides nothing or another version of TVM wrote it."""
    try:
        instructions, decisions = json.loads(trace)
        decided = [
            instructions[at][2][0][decision] if instructions[at][0] == "SampleCategorical" else decision
            for at, decision in sorted(decisions, key=lambda each: each[0])
        ]

        def value(source: Any) -> Any:
            if not isinstance(source, _Decided):
                return source
            return decided[source.sample] if source.part is None else decided[source.sample][source.part]

        instructions = list(itertools.takewhile(lambda each: each[0] != "EnterPostproc", instructions))
        settings = {name: value(source) for name, source in _settings(instructions).items()}
        return (_blocks(instructions), settings) if decided else None
    except (ValueError, TypeError, LookupError):
        return None


def _blocks(instructions: list[Any]) -> set[str]:
    return {attributes[0] for kind, _, attributes, _ in instructions if kind == "GetSBlock"} - {"root"}


def _settings(instructions: list[Any]) -> dict[str, Any]:
    """Map each setting's name to a constant, or to the `_Decided` that chooses it."""
    variables: dict[str, _Decided] = {}
    settings, seen, structure = dict[str, Any](), Counter[str](), []
    for kind, inputs, attributes, outputs in instructions:
        if kind.startswith("Sample"):
            for part, output in enumerate(outputs):
                variables[output] = _Decided(seen["sample"], part if kind == "SamplePerfectTile" else None)
            seen["sample"] += 1
        elif not kind.startswith("Get"):
            structure.append(kind)
            name = f"{kind} {attributes[0]}" if kind == "Annotate" else kind
            seen[name] += 1
            for place, each in enumerate(inputs):
                if isinstance(each, int) or (isinstance(each, str) and each in variables):
                    settings[f"{name} {seen[name]}.{place}"] = each if isinstance(each, int) else variables[each]
            if kind == "ComputeAt":  # the loop that it names tells two sketches apart
                structure.append(str(next((o.index(inputs[1]) for *_, o in instructions if inputs[1] in o), "")))
    return settings | {STRUCTURE: " ".join(structure)}
