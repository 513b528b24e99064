"""Reads logs that have one JSON record on each line: MetaSchedule, AutoTVM and Ansor."""

import json
import math
import re
import statistics
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from workbench.common.errors import InputError, first_line
from workbench.common.files import decoded
from workbench.reports.logs.rows import Row

FAILED_SECONDS = 1e9  # all three store a failure as at least this
TEXTURE_STUDY = "conv2d_NCHWc_KCRSk"


def read_json_log(path: Path, lines: Iterable[tuple[int, str]]) -> list[Row]:
    hashes, rows = _workload_hashes(path), []
    for number, line in lines:
        try:
            record = _parse(line)
            row = _meta_schedule(record, hashes) if isinstance(record, list) else _autotvm_or_ansor(record)
            rows.append(row | {"line": number})
        except (ValueError, TypeError, LookupError, RecursionError, OverflowError) as error:
            if rows and isinstance(error, json.JSONDecodeError) and not line.endswith("\n"):
                warnings.warn(f"{path}, line {number}, is cut short and was left out.", stacklevel=3)
                break
            cause = first_line(getattr(error, "msg", None) or repr(error))
            raise InputError(f"{path}, line {number}: not a MetaSchedule, AutoTVM or Ansor record: {cause}") from error
    return rows


def _parse(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError:  # TVM's C++ writer writes inf and nan, which are not JSON
        return json.loads(re.sub(r"(?<=[\[,])\s*-?(inf|nan)\b", "Infinity", line))


def _workload_hashes(path: Path) -> list[str]:
    """Read the hashes from the workload file beside a MetaSchedule database, if it is there."""
    beside = path.with_name(path.name.replace("tuning_record", "workload"))
    text = decoded(beside.read_bytes()) if beside != path and beside.exists() else ""
    return re.findall(r'^\s*\[\s*"?(-?\d+)', text, re.MULTILINE)


def _timing(costs: Any, error_code: int = 0) -> Row:
    seconds = statistics.fmean(map(float, costs)) if costs and not error_code else math.nan
    if seconds > 0 and all(0 <= float(each) < FAILED_SECONDS for each in costs):
        return {"status": "ok", "latency_ms": seconds * 1e3}
    return {"status": "failed", "comment": f"error {error_code}" if error_code else "no valid time"}


def _meta_schedule(record: list[Any], hashes: list[str]) -> Row:
    number, (trace, costs, target, *rest) = record
    shapes = ", ".join("x".join(map(str, argument[2])) or "scalar" for argument in (rest and rest[0]) or [])
    if isinstance(target, dict):
        target = " ".join(str(target[key]) for key in ("kind", "mcpu", "arch") if key in target)
    workload = f"workload {int(number)}: {shapes}" if shapes else f"workload {int(number)}"
    row = {"workload": workload, "target": target, "format": "meta_schedule"}
    if 0 <= number < len(hashes):
        row["workload_hash"] = hashes[number]
    return row | {"config": json.dumps(trace[1], separators=(",", ":"))} | _timing(costs)


def _autotvm_or_ansor(record: dict[str, Any]) -> Row:
    record = {key.lower(): value for key, value in record.items()}
    costs, error_code, *_ = record["result" if "result" in record else "r"]
    timing = _timing(costs, int(error_code))
    if "input" not in record and isinstance(record["i"][0], list):
        key, target, *_ = record["i"][0]
        return {"workload": str(key), "target": target, "format": "ansor"} | timing
    target, task, arguments, *rest = record.get("input") or record["i"]
    entity = record["config"]["entity"] if "config" in record else rest[2]["e"]
    row = {"workload": f"{task} {json.dumps(arguments, separators=(',', ':'))}", "target": target, "format": "autotvm"}
    row["config"] = json.dumps({name: value for name, _, value in entity}, separators=(",", ":"))
    if task.startswith(TEXTURE_STUDY) and "latency_ms" in timing:
        row["gflops"] = _texture_flops(*arguments) / timing["latency_ms"] / 1e6
    return row | timing


def _texture_flops(data: list[int], filters: list[int], *_: Any) -> int:
    """Count the FLOPs of NCHW4c data convolved with KCRS4k filters, at stride 1 without padding."""
    return 2 * data[0] * (data[2] - filters[2] + 1) * (data[3] - filters[3] + 1) * math.prod(filters)
