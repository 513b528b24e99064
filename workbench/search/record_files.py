"""The small file of a run's best schedules, and those that ship with the workbench."""

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import pydantic

from workbench.errors import InputError, first_line
from workbench.files import decoded, write_atomically
from workbench.search.records import WINNERS, Record, fastest, read_database
from workbench.shipped import records_folder


class _Entry(pydantic.BaseModel):
    workload: str  # the kernel's structural hash; as a number it would not survive most JSON tools
    target: str
    seconds: float = pydantic.Field(gt=0)
    trace: list[Any]


class _File(pydantic.BaseModel):
    format_version: Literal[1]
    records: list[_Entry]


def export_records(sources: Iterable[str | Path], path: Path) -> int:
    """Write the best record for each kernel and target. Returns how many there are."""
    groups: dict[tuple[str, int], list[Record]] = {}
    for record in (record for source in sources for record in read_records(source)):
        groups.setdefault((record.target, record.workload), []).append(record)
    if path.exists():
        _read_file(path)  # only a file of this kind may be replaced
    entries = [
        _Entry(workload=str(best.workload), target=best.target, seconds=best.seconds or 0, trace=json.loads(best.trace))
        for key in sorted(groups)
        for best in fastest(groups[key], 1)
    ]
    lines = ",\n".join(entry.model_dump_json() for entry in entries)
    write_atomically(path, f'{{"format_version": 1, "records": [\n{lines}\n]}}\n')
    return len(entries)


def read_records(source: str | Path, part: str = WINNERS) -> list[Record]:
    """From a run folder, a MetaSchedule database, an exported file, or the name of a shipped one."""
    path = shipped_files().get(str(source), Path(source).expanduser())
    if path.is_file() and not path.name.startswith("database_"):
        return _read_file(path)
    if not path.exists():
        raise InputError(f"records: there is no {path}. The shipped records are: {', '.join(shipped_files())}")
    return read_database(path, part)


@functools.cache
def shipped_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(records_folder().glob("*.json"))}


def is_shipped(source: str | Path | None) -> bool:
    """Naming shipped records is how a user chooses those of a similar CPU, so they apply on any target."""
    return source in shipped_files()


def records_to_apply(source: str | Path | None, pretuned: bool, target: str) -> tuple[list[Record], str]:
    """The user's records, or else the shipped ones that were measured on `target`, and what to call them."""
    if source is not None:
        return read_records(source), Path(source).name
    for name in shipped_files() if pretuned else []:
        if ours := [record for record in read_records(name) if record.target == target]:
            return ours, f"the shipped records {name}"
    return [], ""


def is_record_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return '"format_version"' in decoded(file.read(128))


def _read_file(path: Path) -> list[Record]:
    try:
        entries = _File.model_validate_json(decoded(path.read_bytes())).records
        return [Record(int(each.workload), each.target, each.seconds, json.dumps(each.trace)) for each in entries]
    except ValueError as error:
        detail = error.errors()[0]["msg"] if isinstance(error, pydantic.ValidationError) else first_line(error)
        raise InputError(
            f"records: {path} is not a file from `workbench export-records`, format 1 ({detail}). "
            "AutoTVM and Ansor logs describe kernels that today's TVM does not have: tune again"
        ) from error
