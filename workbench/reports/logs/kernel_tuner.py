"""Reads logs that are one JSON document: Kernel Tuner's cache files, and the T4 format of results."""

import contextlib
import json
import re
import statistics
import warnings
from pathlib import Path
from typing import Any

from workbench.common.errors import InputError, first_line
from workbench.reports.logs.rows import Row, with_given

# The format's own writers spell it `miliseconds`.
MILLISECONDS = {"seconds": 1e3, "milliseconds": 1.0, "miliseconds": 1.0, "microseconds": 1e-3, "nanoseconds": 1e-6}
MILLISECONDS |= {"s": 1e3, "ms": 1.0, "us": 1e-3, "ns": 1e-6}
_FIRST_KEYS = "device_name|kernel_name|problem_size|tune_params|tune_params_keys|cache|metadata|results|schema_version"


def is_document(start: str) -> bool:
    return bool(re.match(rf'\s*\{{\s*"({_FIRST_KEYS}|version_number|objective)"', start))


def read_document(path: Path, text: str) -> list[Row]:
    document = _parse(path, text)
    try:
        return _cache(document) if "cache" in document else _t4(document, path.name.partition(".")[0])
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"{path}: not a Kernel Tuner cache file or T4 results: {first_line(repr(error))}") from error


def _parse(path: Path, text: str) -> Any:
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


def _row(configuration: dict[str, Any], latency_ms: Any, failure: str) -> Row:
    with contextlib.suppress(TypeError, ValueError):  # a failure is a word, or None
        latency_ms = float(latency_ms)
    is_timed = isinstance(latency_ms, float) and 0 < latency_ms < 1e20  # early versions store a failure as 1e20
    outcome = {"status": "ok", "latency_ms": latency_ms} if is_timed else {"status": "failed", "comment": failure}
    return with_given(outcome | {"config": json.dumps(configuration, separators=(",", ":"))}, configuration)


def _cache(document: dict[str, Any]) -> list[Row]:
    size = document.get("problem_size", "")
    shape = "x".join(map(str, size)) if isinstance(size, list) else str(size)
    shared = {"workload": f"{document['kernel_name']} {shape}".strip(), "target": document.get("device_name")}
    rows = []
    for record in document["cache"].values():
        time = record["time"] if "time" in record else record[document["objective"]]
        if "time" not in record and not isinstance(time, str):
            raise ValueError("its records hold no time")
        row = _row({name: record[name] for name in document["tune_params_keys"]}, time, str(time))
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
        rows.append(_row(result["configuration"], latency_ms, failure) | {"workload": name, "format": "t4"})
    return rows
