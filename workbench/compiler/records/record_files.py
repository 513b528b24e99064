"""Chooses and applies tuning records, and reads and writes the small files that hold a run's best schedules."""

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import pydantic
from tvm import s_tir
from tvm.target import Target

from workbench.common.errors import InputError
from workbench.common.files import write_atomically
from workbench.common.migrations import plan_before_later_choices, plan_for_old_records
from workbench.common.shipped import records_folder
from workbench.compiler.plan import Plan
from workbench.compiler.records import database
from workbench.compiler.records.database import AlgorithmRecord, Record, fastest
from workbench.compiler.records.file_names import WINNERS
from workbench.compiler.spaces.tasks import Task, extract_tasks
from workbench.runtime.targets import describe


class _Entry(pydantic.BaseModel):
    workload: str  # the kernel's structural hash; as a number it would not survive most JSON tools
    target: str
    seconds: float = pydantic.Field(gt=0)
    trace: list[Any]
    gpu: str = ""

    @classmethod
    def of(cls, record: Record) -> Self:
        return cls.model_validate(vars(record) | {"workload": str(record.workload), "trace": json.loads(record.trace)})

    def record(self, origin: str) -> Record:
        return Record(int(self.workload), self.target, self.seconds, json.dumps(self.trace), origin, self.gpu)


class _File(pydantic.BaseModel):
    format_version: Literal[1, 2]
    records: list[_Entry]
    algorithms: list[AlgorithmRecord] = []  # since format 2


@dataclass(frozen=True)
class RecordSet:
    """The records that a compile or a search starts from."""

    records: list[Record]
    name: str = ""
    any_target: bool = False
    asked_for: bool = False  # if so, the user is warned when none applies
    algorithms: Sequence[AlgorithmRecord] = ()

    def plan(self, target: Target, make: Callable[[Mapping[str, str]], Plan]) -> Plan:
        """Plans with the algorithms that the records were measured with. `make` takes them by their choices' keys."""
        ours = [each for each in self.algorithms if self.any_target or each.target == describe(target)]
        stored = {each.choice: each.algorithm for each in database.same_threads_if_any(ours, target)}
        plan = make(stored)
        if not self.asked_for or not plan.choices:
            return plan
        known = {each.workload for each in self.records if self.any_target or each.is_for(target)}

        def recorded(plan: Plan) -> set[str]:
            return {name for name, task in extract_tasks(plan).items() if task.identity in known}

        plan = plan_before_later_choices(plan, stored, make, recorded)
        if self.algorithms or len(recorded(plan)) == len(known):
            return plan
        return plan_for_old_records(plan, make, recorded)

    def for_tasks(self, tasks: Mapping[str, Task]) -> dict[str, list[Record]]:
        return database.records_for(tasks, self.records, self.any_target, quiet=not self.asked_for)

    def schedules(self, plan: Plan) -> dict[str, s_tir.Schedule]:
        tasks = extract_tasks(plan)
        found = self.for_tasks(tasks) if self.records else {}
        return {name: best.schedule(tasks[name]) for name in found for best in fastest(found[name], 1)}


def export_records(sources: Iterable[str | Path], path: Path) -> int:
    """Writes the best record for each kernel and target, and returns how many there are.

    Where the sources took different algorithms for a layer, the last one's counts.
    """
    algorithms: dict[tuple[str, str], AlgorithmRecord] = {}
    groups: dict[tuple[str, str, int], list[Record]] = defaultdict(list)
    for found in map(_read, sources):
        algorithms |= {(each.target, each.choice): each for each in found.algorithms}
        for record in found.records:
            groups[record.target, record.gpu, record.workload].append(record)
    if path.exists():
        _read_file(path)  # only a file of this kind may be replaced
    entries = [_Entry.of(best) for key in sorted(groups) for best in fastest(groups[key], 1)]
    lists = f'"records": [\n{_lines(entries)}\n], "algorithms": [\n{_lines(algorithms.values())}\n]'
    write_atomically(path, f'{{"format_version": 2, {lists}}}\n')
    return len(entries)


def _lines(items: Iterable[pydantic.BaseModel]) -> str:
    return ",\n".join(each.model_dump_json(exclude_defaults=True) for each in items)


def read_records(source: str | Path, part: str = WINNERS) -> list[Record]:
    """Reads a run folder, a MetaSchedule database, an exported file, or the shipped file of that name."""
    return _read(source, part).records


def _read(source: str | Path, part: str = WINNERS) -> RecordSet:
    path = shipped_files().get(str(source), Path(source).expanduser())
    if not path.exists():
        raise InputError(f"records: there is no {path}. The shipped records are: {', '.join(shipped_files())}")
    if path.is_file() and not path.name.startswith("database_"):
        return _read_file(path)
    folder = database.database_folder(path, part)
    return RecordSet(database.read_database(folder), algorithms=database.read_algorithms(folder))


@functools.cache
def shipped_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(records_folder().glob("*.json"))}


def choose_records(
    source: str | Path | None, any_target: bool = False, shipped_for: Target | None = None, part: str = WINNERS
) -> RecordSet:
    """Returns the user's records, or else the shipped ones that were measured on the target `shipped_for`."""
    if source is not None:
        # Naming shipped records is how a user picks those of a similar CPU.
        any_target = any_target or source in shipped_files()
        return replace(_read(source, part), name=Path(source).name, any_target=any_target, asked_for=True)
    for name in shipped_files() if shipped_for is not None else []:
        shipped = _read(name)
        if ours := [record for record in shipped.records if record.target == describe(shipped_for)]:
            return replace(shipped, records=ours, name=f"the shipped records {name}")
    return RecordSet([])


def is_record_file(path: Path) -> bool:
    """Tells a file of `export_records` from a log, by its first bytes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b'"format_version"' in file.read(128).replace(b"\0", b"")  # the zero bytes of UTF-16


def _read_file(path: Path) -> RecordSet:
    try:
        file = _File.model_validate(json.loads(path.read_bytes()))
        records = [each.record(f"{path}, record {number}") for number, each in enumerate(file.records, start=1)]
        return RecordSet(records, algorithms=file.algorithms)
    except ValueError as error:
        detail = database.fault_in(error)
        raise InputError(
            f"records: {path} is not a file from `workbench export-records`, format 1 or 2 ({detail}). "
            "AutoTVM and Ansor logs describe kernels that today's TVM does not have: tune again"
        ) from error
