"""The small file of a run's best schedules, and those that ship with the workbench."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pydantic
from tvm import s_tir
from tvm.target import Target

from workbench.common.errors import InputError, first_line
from workbench.common.files import decoded, write_atomically
from workbench.common.migrations import plan_for_old_records
from workbench.common.shipped import records_folder
from workbench.compiler.plan import Plan
from workbench.compiler.records.database import (
    AlgorithmRecord,
    Record,
    by_choice,
    database_folder,
    fastest,
    read_algorithms,
    read_database,
    records_for,
    same_threads_if_any,
)
from workbench.compiler.records.file_names import WINNERS
from workbench.compiler.spaces.tasks import Task, extract_tasks
from workbench.runtime.targets import describe

Planning = Callable[[Mapping[str, str]], Plan]  # from algorithms, by their choices' keys


class _Entry(pydantic.BaseModel):
    workload: str  # the kernel's structural hash; as a number it would not survive most JSON tools
    target: str
    seconds: float = pydantic.Field(gt=0)
    trace: list[Any]
    gpu: str = ""


class _File(pydantic.BaseModel):
    format_version: Literal[1, 2]
    records: list[_Entry]
    algorithms: list[AlgorithmRecord] = []  # since format 2


def export_records(sources: Iterable[str | Path], path: Path) -> int:
    """Write the best record for each kernel and target. Returns how many there are.

    Where the sources took different algorithms for a layer, the last one's counts.
    """
    sources = list(sources)
    algorithms = {(each.target, each.choice): each for source in sources for each in _algorithms_in(source, WINNERS)}
    groups: dict[tuple[str, str, int], list[Record]] = {}
    for record in (record for source in sources for record in read_records(source)):
        groups.setdefault((record.target, record.gpu, record.workload), []).append(record)
    if path.exists():
        _read_file(path)  # only a file of this kind may be replaced
    entries = [
        _Entry(
            workload=str(best.workload),
            target=best.target,
            seconds=best.seconds or 0,
            trace=json.loads(best.trace),
            gpu=best.gpu,
        )
        for key in sorted(groups)
        for best in fastest(groups[key], 1)
    ]
    lists = f'"records": [\n{_lines(entries)}\n], "algorithms": [\n{_lines(algorithms.values())}\n]'
    write_atomically(path, f'{{"format_version": 2, {lists}}}\n')
    return len(entries)


def _lines(items: Iterable[pydantic.BaseModel]) -> str:
    return ",\n".join(each.model_dump_json(exclude_defaults=True) for each in items)


def read_records(source: str | Path, part: str = WINNERS) -> list[Record]:
    """From a run folder, a MetaSchedule database, an exported file, or the name of a shipped one."""
    path = _located(source, part)
    return _read_file(path)[0] if path.is_file() else read_database(path)


def _algorithms_in(source: str | Path, part: str) -> list[AlgorithmRecord]:
    path = _located(source, part)
    return _read_file(path)[1] if path.is_file() else read_algorithms(path)


def _located(source: str | Path, part: str) -> Path:
    """An exported file, or a database's folder."""
    path = shipped_files().get(str(source), Path(source).expanduser())
    if not path.exists():
        raise InputError(f"records: there is no {path}. The shipped records are: {', '.join(shipped_files())}")
    return path if path.is_file() and not path.name.startswith("database_") else database_folder(path, part)


@functools.cache
def shipped_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(records_folder().glob("*.json"))}


@dataclass(frozen=True)
class RecordSet:
    """The records that a compile or a search starts from."""

    records: list[Record]
    name: str = ""
    any_target: bool = False
    asked_for: bool = False  # if so, the user is warned when none applies
    algorithms: Sequence[AlgorithmRecord] = ()

    def plan(self, target: Target, make: Planning) -> Plan:
        """With the algorithms that the records were measured with."""
        ours = [each for each in self.algorithms if self.any_target or each.target == describe(target)]
        plan = make(by_choice(same_threads_if_any(ours, target)))
        if not self.asked_for or self.algorithms or not plan.choices:
            return plan
        known = {each.workload for each in self.records if self.any_target or each.is_for(target)}

        def recorded(plan: Plan) -> set[str]:
            return {name for name, task in extract_tasks(plan).items() if task.identity in known}

        return plan if len(recorded(plan)) == len(known) else plan_for_old_records(plan, make, recorded)

    def for_tasks(self, tasks: Mapping[str, Task]) -> dict[str, list[Record]]:
        return records_for(tasks, self.records, self.any_target, quiet=not self.asked_for)

    def schedules(self, plan: Plan) -> dict[str, s_tir.Schedule]:
        tasks = extract_tasks(plan)
        found = self.for_tasks(tasks) if self.records else {}
        return {name: best.schedule(tasks[name]) for name in found for best in fastest(found[name], 1)}


def choose_records(
    source: str | Path | None, any_target: bool = False, shipped_for: Target | None = None, part: str = WINNERS
) -> RecordSet:
    """The user's records, or else the shipped ones that were measured on the target `shipped_for`."""
    if source is not None:
        # Naming shipped records is how a user picks those of a similar CPU.
        any_target = any_target or source in shipped_files()
        return RecordSet(read_records(source, part), Path(source).name, any_target, True, _algorithms_in(source, part))
    for name in shipped_files() if shipped_for is not None else []:
        if ours := [record for record in read_records(name) if record.target == describe(shipped_for)]:
            return RecordSet(ours, f"the shipped records {name}", algorithms=_algorithms_in(name, part))
    return RecordSet([])


def is_record_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return '"format_version"' in decoded(file.read(128))


def _read_file(path: Path) -> tuple[list[Record], list[AlgorithmRecord]]:
    try:
        file = _File.model_validate_json(decoded(path.read_bytes()))
        records = [
            Record(
                int(each.workload),
                each.target,
                each.seconds,
                json.dumps(each.trace),
                f"{path}, record {number}",
                each.gpu,
            )
            for number, each in enumerate(file.records, start=1)
        ]
        return records, file.algorithms
    except ValueError as error:
        detail = error.errors()[0]["msg"] if isinstance(error, pydantic.ValidationError) else first_line(error)
        raise InputError(
            f"records: {path} is not a file from `workbench export-records`, format 1 or 2 ({detail}). "
            "AutoTVM and Ansor logs describe kernels that today's TVM does not have: tune again"
        ) from error
