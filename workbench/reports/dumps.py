"""Reads the folder that `workbench.compile(..., dump=folder)` wrote."""

import difflib
import itertools
from pathlib import Path

from workbench.common.folders import Folder

MAX_COMPARED_LINES, MAX_CHANGED_LINES, MAX_LISTED_LINES = 1500, 40, 2000


def names(folder: Path) -> list[str]:
    return sorted(Folder(folder, "dump").listed)


def listing(folder: Path, name: str) -> dict[str, str]:
    return {name: _beginning(_lines(folder, name), MAX_LISTED_LINES)}


def changes(folder: Path) -> dict[str, str]:
    """Return each step's first differences from the step before, or its first lines if it has another form."""
    found = {}
    for before, name in itertools.pairwise(["", *names(folder)]):
        lines = _lines(folder, name)
        if Path(before).suffixes == Path(name).suffixes:
            pairs = itertools.zip_longest(earlier := _lines(folder, before), lines)
            start = next((number for number, (old, new) in enumerate(pairs) if old != new), len(lines))
            part = slice(max(start - 1, 0), start + MAX_COMPARED_LINES)  # comparing megabytes would take minutes
            lines = [line for line in difflib.unified_diff(earlier[part], lines[part], n=1) if not line.endswith("\n")]
        found[name if lines else f"{name}: no change"] = _beginning(lines, MAX_CHANGED_LINES)
    return found


def _lines(folder: Path, name: str) -> list[str]:
    return (folder / name).read_text().splitlines()


def _beginning(lines: list[str], count: int) -> str:
    return "\n".join(lines if len(lines) <= count else [*lines[:count], "..."])
