"""Puts MetaSchedule's records into words: a workload's operator and shapes, and a trace's tiles."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from workbench.common.files import decoded
from workbench.compiler.records.file_names import ALL_TRIALS
from workbench.compiler.spaces.knobs import named_decisions
from workbench.reports.logs.cells import Row, compact

Instruction = list[Any]  # its kind, inputs, attributes and outputs


def described(record: list[Any]) -> Row:
    """Return a record's row without its time. `name_workloads` then completes `workload`."""
    number, ((instructions, decisions), _, target, *rest) = record
    shapes = ", ".join("x".join(map(str, argument[2])) or "scalar" for argument in (rest and rest[0]) or [])
    if isinstance(target, dict):
        target = " ".join(str(target[key]) for key in ("kind", "mcpu", "arch") if key in target)
    workload = int(number), _operator(instructions), shapes
    config = compact(named_decisions(instructions, decisions))
    return {"workload": workload, "target": target, "format": "meta_schedule"} | {"config": config}


def name_workloads(path: Path, rows: list[Row]) -> None:
    """Give all the records of a workload one name, which no other workload has."""
    tasks, hashes, names = _tasks(path), _hashes(path), dict[int, str]()
    for row in rows:
        number, operator, shapes = row["workload"]
        if number not in names:
            task = tasks.get(row["line"])
            shapes = "" if task and "x" not in shapes else shapes  # our kernels take flat buffers, and name their sizes
            name = f"{task or operator or 'workload'}: {shapes}".removesuffix(": ")
            names[number] = f"{name} (workload {number})" if name in names.values() else name
        row["workload"] = names[number]
        if 0 <= number < len(hashes):
            row["workload_hash"] = hashes[number]


def _operator(instructions: list[Instruction]) -> str:
    """Return the name of the block whose loops are tiled, or else of the first block."""
    blocks = {outputs[0]: named[0] for kind, _, named, outputs in instructions if kind in ("GetBlock", "GetSBlock")}
    owners = {loop: inputs[0] for kind, inputs, _, loops in instructions if kind == "GetLoops" for loop in loops}
    tiled = [blocks.get(owners.get(inputs[0])) for kind, inputs, *_ in instructions if kind == "SamplePerfectTile"]
    return next((name.removeprefix("T_") for name in (*tiled, *blocks.values()) if name and name != "root"), "")


def _tasks(path: Path) -> dict[int, str]:
    """In a run's folder, trials.csv names the kernel of the record on each line."""
    trials = path.parent.with_name("trials.csv") if path.parent.name == ALL_TRIALS else None
    text = decoded(trials.read_bytes()) if trials and trials.is_file() else ""
    return {line: row.get("task", "") for line, row in enumerate(csv.DictReader(io.StringIO(text)), start=1)}


def _hashes(path: Path) -> list[str]:
    """Read the hashes from the workload file beside the records, if it is there."""
    beside = path.with_name(path.name.replace("tuning_record", "workload"))
    text = decoded(beside.read_bytes()) if beside != path and beside.exists() else ""
    return re.findall(r'^\s*\[\s*"?(-?\d+)', text, re.MULTILINE)
