"""Reads and writes a folder of tuning records: MetaSchedule's two JSON files, and the algorithms beside them."""

import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pydantic
import tvm
import tvm_ffi
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from workbench.common.errors import InputError, as_input_error, first_line
from workbench.common.files import whole_lines, write_atomically
from workbench.compiler.ir import takes_sizes
from workbench.compiler.plan import Plan
from workbench.compiler.records.file_names import ALGORITHMS, ALL_TRIALS, RECORDS, WORKLOADS
from workbench.compiler.spaces.tasks import Task
from workbench.runtime.targets import describe, gpu_of, threads_of

Measured = TypeVar("Measured", "Record", "AlgorithmRecord")
FAILED_SECONDS = 1e10  # how MetaSchedule stores a failure


def mean_seconds(run_secs: Sequence[Any] | None) -> float | None:
    seconds = float(np.mean([float(each) for each in run_secs])) if run_secs else FAILED_SECONDS
    return seconds if 0 < seconds < FAILED_SECONDS else None


@dataclass(frozen=True)
class Record:
    workload: int  # the structural hash of its module
    target: str
    seconds: float | None  # None for a failure
    trace: str  # as JSON; replaying it is slow, and most are never replayed
    origin: str = field(default="", compare=False, repr=False)  # its file and line
    gpu: str = ""  # the physical one, where it is known

    def is_for(self, target: tvm.target.Target) -> bool:
        return self.target == describe(target) and len({self.gpu, gpu_of(target)} - {""}) < 2

    def schedule(self, task: Task) -> s_tir.Schedule:
        sch = s_tir.Schedule(task.module, seed=1, error_render_level="none")
        which = f"{task.name} in {self.origin}" if self.origin else task.name
        with as_input_error(f"records: the record for {which} does not replay", RuntimeError, ValueError, TypeError):
            s_tir.schedule.Trace.apply_json_to_schedule(json.loads(self.trace), sch)
        return sch


class AlgorithmRecord(pydantic.BaseModel, frozen=True):
    """The algorithm that a tuned program takes for all the layers of one shape."""

    target: str
    choice: str  # the pass, and the shapes of the layers
    algorithm: str


_ALGORITHM_FILE = pydantic.TypeAdapter(list[AlgorithmRecord])


def write_algorithms(folder: Path, plan: Plan) -> None:
    """Stores defaults too, because the schedules fit only these kernels, whatever a later version's defaults are."""
    target = describe(plan.target)
    records = [AlgorithmRecord(target=target, choice=key, algorithm=name) for key, name in plan.algorithms.items()]
    if records:
        write_atomically(folder / ALGORITHMS, _ALGORITHM_FILE.dump_json(records, indent=1) + b"\n")


def read_algorithms(folder: Path) -> list[AlgorithmRecord]:
    if not (path := folder / ALGORITHMS).is_file():
        return []
    try:
        return _ALGORITHM_FILE.validate_python(json.loads(path.read_bytes()))
    except ValueError as error:
        raise InputError(f"records: {path} cannot be read: {fault_in(error)}") from error


def fault_in(error: ValueError) -> str:
    return error.errors()[0]["msg"] if isinstance(error, pydantic.ValidationError) else first_line(error)


def workload_line(task: Task) -> str:
    return json.dumps(ms.database.Workload(task.module).as_json())


def arguments_of(module: tvm.IRModule, remove_preproc: bool) -> list[Any]:
    """Describes a kernel's arguments to MetaSchedule, which has no way to say that a size varies."""
    if takes_sizes(module["main"]):
        return []
    return list(ms.arg_info.ArgInfo.from_entry_func(module, remove_preproc))


def record_line(number: int, task: Task, sch: s_tir.Schedule, seconds: float | None) -> str:
    """Returns a record's line of JSON. `number` is the line of the task's workload in the workload file."""
    workload, arguments = ms.database.Workload(task.module), arguments_of(task.module, remove_preproc=False)
    # A record cannot write the index maps in dlight's traces, but a trace by itself can.
    empty = s_tir.schedule.Trace([], {})
    _, *rest = ms.database.TuningRecord(empty, workload, [seconds or FAILED_SECONDS], task.target, arguments).as_json()
    return json.dumps([number, [sch.trace.as_json(), *rest]], separators=(",", ":"), default=lambda each: each.value)


def parse_record(line: str, workloads: list[int], targets: dict[str, tuple[str, str]]) -> Record:
    number, (trace, run_secs, target, _) = json.loads(line)
    if (key := json.dumps(target)) not in targets:
        parsed = tvm.target.Target(target)
        targets[key] = describe(parsed), gpu_of(parsed)
    return Record(workloads[number], targets[key][0], mean_seconds(run_secs), json.dumps(trace), gpu=targets[key][1])


def write_records(folder: Path, entries: Iterable[tuple[Task, Record]]) -> None:
    entries = list(entries)
    lines = [record_line(n, task, record.schedule(task), record.seconds) for n, (task, record) in enumerate(entries)]
    write_atomically(folder / WORKLOADS, "".join(workload_line(task) + "\n" for task, _ in entries))
    write_atomically(folder / RECORDS, "".join(line + "\n" for line in lines))


def database_folder(path: Path, part: str) -> Path:
    """Finds the database, given its folder, either of its files, or a run folder that has it as `part`."""
    is_own_file = path.is_file() and path.name in (WORKLOADS, RECORDS)
    places = [path.parent] if is_own_file else [path / part, path / ALL_TRIALS, path]
    folder = next((place for place in places if (place / RECORDS).is_file()), None)
    if folder is None or not (folder / WORKLOADS).is_file():
        raise InputError(f"records: {path} is not a run folder or a folder with {WORKLOADS} and {RECORDS}")
    return folder


def read_database(folder: Path) -> list[Record]:
    """Reads all the records in a database. It skips a last line that a crash cut short."""
    modules = _parsed(folder / WORKLOADS, lambda line, _: ms.database.Workload.from_json(json.loads(line)).mod)
    workloads, targets = list(map(tvm_ffi.structural_hash, modules)), dict[str, tuple[str, str]]()
    return _parsed(folder / RECORDS, lambda line, at: replace(parse_record(line, workloads, targets), origin=at))


def _parsed(path: Path, parse: Any) -> list[Any]:
    lines, rest = whole_lines(path)
    items = []
    for number, line in enumerate([*lines, rest], start=1):
        if not line.strip() or line.lstrip().startswith(("#", "//")):
            continue
        try:
            items.append(parse(line, f"{path}, line {number}"))
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            if number <= len(lines):
                raise InputError(f"records: {path}, line {number}, cannot be read: {first_line(error)}") from error
    return items


def same_threads_if_any(records: list[Measured], target: tvm.target.Target) -> list[Measured]:
    """Times on more threads are shorter, and say nothing about which is best on fewer."""
    return [each for each in records if each.target.endswith(f" x{threads_of(target)}")] or records


def records_for(
    tasks: Mapping[str, Task], records: list[Record], any_target: bool = False, quiet: bool = False
) -> dict[str, list[Record]]:
    """Returns each task's records for its target. MetaSchedule's own look-up would ignore the target."""
    found = {name: [each for each in records if each.workload == task.identity] for name, task in tasks.items()}
    ours = {
        name: same_threads_if_any([each for each in found[name] if any_target or each.is_for(task.target)], task.target)
        for name, task in tasks.items()
    }
    if records and tasks and not quiet and not any(ours.values()):
        target, matches = next(iter(tasks.values())).target, [each for some in found.values() for each in some]
        others = ", ".join(sorted({" on ".join(filter(None, [each.target, each.gpu])) for each in matches or records}))
        if matches:
            reason = f"they were measured on {others}; set any_target to use them"
        elif any(each.is_for(target) for each in records):
            reason = "they are for other kernels"
        else:
            reason = f"they were measured on {others}, which has other kernels than {describe(target)}"
        warnings.warn(f"None of the records apply: {reason}.", stacklevel=2)
    return {name: matches for name, matches in ours.items() if matches}


def fastest(records: Iterable[Record], count: int) -> list[Record]:
    ranked = sorted((each for each in records if each.seconds), key=lambda each: each.seconds or 0)
    distinct: dict[str, Record] = {}
    for each in ranked:
        distinct.setdefault(each.trace, each)
    return list(distinct.values())[:count]
