"""Reads JSON logs. MetaSchedule, AutoTVM and Ansor write a record on each line; Kernel Tuner writes one document."""

import contextlib
import json
import math
import re
import statistics
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from workbench.common.errors import InputError, first_line
from workbench.reports.logs import meta_schedule
from workbench.reports.logs.cells import Row, compact, with_given

FAILED_SECONDS = 1e9  # all three store a failure as at least this
TEXTURE_STUDY = "conv2d_NCHWc_KCRSk"
# T4's own writers spell it `miliseconds`.
MILLISECONDS = {"seconds": 1e3, "milliseconds": 1.0, "miliseconds": 1.0, "microseconds": 1e-3, "nanoseconds": 1e-6}
MILLISECONDS |= {"s": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6}
_FIRST_KEYS = "device_name|kernel_name|problem_size|tune_params|tune_params_keys|cache|metadata|results|schema_version"


def read_json_log(path: Path, lines: Iterable[tuple[int, str]]) -> list[Row]:
    rows: list[Row] = []
    for number, line in lines:
        try:
            record = _parse(line)
            is_list = isinstance(record, list)
            row = meta_schedule.described(record) | _timing(record[1][1]) if is_list else _autotvm_or_ansor(record)
            rows.append(row | {"line": number})
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError) as error:
            if rows and isinstance(error, json.JSONDecodeError) and not line.endswith("\n"):
                warnings.warn(f"{path}, line {number}, is cut short and was left out.", stacklevel=3)
                break
            cause = first_line(getattr(error, "msg", None) or repr(error))
            raise InputError(f"{path}, line {number}: not a MetaSchedule, AutoTVM or Ansor record: {cause}") from error
    meta_schedule.name_workloads(path, [row for row in rows if row["format"] == "meta_schedule"])
    return rows


def _parse(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError:  # TVM's C++ writer writes inf and nan, which are not JSON
        return json.loads(re.sub(r"(?<=[\[,])\s*-?(inf|nan)\b", "Infinity", line))


def _timing(costs: Any, error_code: int = 0) -> Row:
    seconds = statistics.fmean(map(float, costs)) if costs and not error_code else math.nan
    if seconds > 0 and all(0 <= float(each) < FAILED_SECONDS for each in costs):
        return {"status": "ok", "latency_ms": seconds * 1e3}
    return {"status": "failed", "comment": f"error {error_code}" if error_code else "no valid time"}


def _autotvm_or_ansor(record: dict[str, Any]) -> Row:
    record = {key.lower(): value for key, value in record.items()}
    costs, error_code, *_ = record["result" if "result" in record else "r"]
    timing = _timing(costs, int(error_code))
    if "input" not in record and isinstance(record["i"][0], list):
        key, target, *_ = record["i"][0]
        config = compact(_ansor_knobs(record["i"][1][1]))
        return {"workload": str(key), "target": target, "config": config, "format": "ansor"} | timing
    target, task, arguments, *rest = record.get("input") or record["i"]
    entity = record["config"]["entity"] if "config" in record else rest[2]["e"]
    row = {"workload": f"{task} {compact(arguments)}", "target": target, "format": "autotvm"}
    row["config"] = compact({name: value for name, _, value in entity})
    if task.startswith(TEXTURE_STUDY) and "latency_ms" in timing:
        data, filters, *_ = arguments  # NCHW4c and KCRS4k, convolved at stride 1 without padding
        flops = 2 * data[0] * (data[2] - filters[2] + 1) * (data[3] - filters[3] + 1) * math.prod(filters)
        row["gflops"] = flops / timing["latency_ms"] / 1e6
    return row | timing


def _ansor_knobs(steps: list[list[Any]]) -> dict[str, Any]:
    """Number the decisions of each kind. Ansor's other steps follow from the sketch."""
    kinds = {
        "tile": [step[4] for step in steps if step[0] == "SP"],
        "location": [step[3] for step in steps if step[0] == "CA"],
        "unroll": [int(step[3].partition("$")[2]) for step in steps if step[0] == "PR" and "unroll" in step[3]],
    }
    return {f"{kind}_{number}": value for kind, values in kinds.items() for number, value in enumerate(values, 1)}


def is_document(start: str) -> bool:
    return bool(re.match(rf'\s*\{{\s*"({_FIRST_KEYS}|version_number|objective)"', start))


def read_document(path: Path, text: str) -> list[Row]:
    """Read a cache file of Kernel Tuner, or results in the T4 format."""
    document = _parse_document(path, text)
    try:
        return _cache(document) if "cache" in document else _t4(document, path.name.partition(".")[0])
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"{path}: not a Kernel Tuner cache file or T4 results: {first_line(repr(error))}") from error


def _parse_document(path: Path, text: str) -> Any:
    """Parse the JSON. The cache file of an unfinished search lacks its last braces, and its last line may be cut."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        for whole in (text, text.rstrip().rpartition("\n")[0]):
            with contextlib.suppress(json.JSONDecodeError):
                document = json.loads(whole.rstrip().rstrip(",") + "}}")
                if "cache" in document:
                    if whole is not text:
                        warnings.warn(f"The last line of {path} is cut short and was left out.", stacklevel=4)
                    return document
        raise InputError(f"{path}, line {error.lineno}: {error.msg}") from error


def _configuration_row(configuration: dict[str, Any], latency_ms: Any, failure: str) -> Row:
    with contextlib.suppress(TypeError, ValueError):  # a failure is a word, or None
        latency_ms = float(latency_ms)
    is_timed = isinstance(latency_ms, float) and 0 < latency_ms < 1e20  # early versions store a failure as 1e20
    outcome = {"status": "ok", "latency_ms": latency_ms} if is_timed else {"status": "failed", "comment": failure}
    return with_given(outcome | {"config": compact(configuration)}, configuration)


def _cache(document: dict[str, Any]) -> list[Row]:
    size = document.get("problem_size", "")
    shape = "x".join(map(str, size)) if isinstance(size, list) else str(size)
    shared = {"workload": f"{document['kernel_name']} {shape}".strip(), "target": document.get("device_name")}
    rows = []
    for record in document["cache"].values():
        time = record["time"] if "time" in record else record[document["objective"]]
        if "time" not in record and not isinstance(time, str):
            raise ValueError("its records hold no time")
        row = _configuration_row({name: record[name] for name in document["tune_params_keys"]}, time, str(time))
        rate = {"gflops": record.get("GFLOP/s")} if row["status"] == "ok" else {}
        rows.append(row | shared | rate | {"format": "kernel_tuner"})
    return rows


def _t4(document: dict[str, Any], name: str) -> list[Row]:
    rows, unit = [], document.get("metadata", {}).get("timeunit", "milliseconds")
    for result in document["results"]:
        latency_ms, validity = None, result.get("invalidity", "correct")
        if validity == "correct" and result.get("correctness", 1):
            timed: Row = next((each for each in result.get("measurements", []) if each["name"] == "time"), {})
            runs = [timed["value"]] if timed else result["times"]["runtimes"]
            if runs and not isinstance(runs[0], str):
                latency_ms = statistics.fmean(runs) * MILLISECONDS[timed.get("unit") or unit.lower()]
        failure = "no valid time" if validity == "correct" else validity
        rows.append(_configuration_row(result["configuration"], latency_ms, failure))
    return [row | {"workload": name, "format": "t4"} for row in rows]
