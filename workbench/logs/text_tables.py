"""The shared tuning table and the HVX table, as spreadsheets and people save them."""

import csv
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from workbench.errors import InputError

Row = dict[str, Any]
# What each table must have, by its headers reduced to letters and digits.
TUNING = ("trials", "mean", "median")
HVX = ("dtype", "schedtype", "memscope", "numvecspertensor", "status", "mediansec")
NUMBERS = {"trials", "mean", "median", "max", "min", "std", "cores", "duration", "kappa", "log", "xi"}
NUMBERS |= {"numvecspertensor", "mediansec", "minsec", "maxsec", "packets"}
STATUSES = {"ok": "ok", "fail": "failed", "failed": "failed", "skip": "skipped", "skipped": "skipped"}
EMPTY = ("", "-", "na", "n/a", "nan", "null", "none")


def _key(header: str) -> str:
    return re.sub(r"[^a-z0-9]", "", re.sub(r"\(\s*u(?=s)", "(", header.lower()))


def read_text_table(path: Path, lines: Sequence[tuple[int, str]]) -> list[Row]:
    start, separator, keys = _find_header(path, lines)
    reader, records = (
        csv.reader((text for _, text in lines[start + 1 :]), delimiter=separator, skipinitialspace=True),
        [],
    )
    try:
        for cells in reader:
            number, cells = lines[start + reader.line_num][0], [cell.strip() for cell in cells]
            if not any(cells) or [_key(cell) for cell in cells] == keys:  # tables are often pasted end to end
                continue
            if any(cells[len(keys) :]) or len(cells) < max(map(keys.index, TUNING if "mean" in keys else HVX[:5])) + 1:
                raise InputError(f"{path}, line {number}: {len(cells)} cells under {len(keys)} headers")
            records.append((number, dict(zip(keys, cells + [""] * len(keys), strict=False))))
    except csv.Error as error:
        raise InputError(f"{path}, line {lines[start + reader.line_num][0]}: {error}") from error
    parse, rows = _number_parser([cells[key] for _, cells in records for key in NUMBERS & set(keys)], separator), []
    for number, record in records:
        try:
            values = {key: parse(text) if key in NUMBERS else text for key, text in record.items() if key}
            rows.append((_tuning(path, values) if "mean" in keys else _hvx(values)) | {"line": number})
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}") from error
    return rows


def _find_header(path: Path, lines: Sequence[tuple[int, str]]) -> tuple[int, str, list[str]]:
    for start, (number, text) in enumerate(lines[:50]):
        for separator in "\t,;|":
            keys = [_key(cell) for cell in text.split(separator)]
            if set(TUNING) <= set(keys) or set(HVX) <= set(keys):
                if twice := [key for key in keys if key and keys.count(key) > 1]:
                    raise InputError(f"{path}, line {number}: the column {twice[0]!r} is there twice")
                return start, separator, keys
    raise InputError(
        f"{path}, line {lines[0][0]}: not a tuning log. Expected JSON records, or a header with trials, mean and "
        "median, or with dtype, sched_type, mem_scope, num_vecs_per_tensor, status and median(µsec)"
    )


def _number_parser(cells: Sequence[str], separator: str) -> Callable[[str], float]:
    """The decimal mark is what the file's unmistakable numbers use: `1,234` could be either."""
    grouped = re.compile(r"[-+]?[1-9]\d{0,2}([.,]\d{3})+")
    marks = {found[-1] for cell in cells if not grouped.fullmatch(cell) and (found := re.findall("[.,]", cell))}
    marks = marks or {"," if separator == ";" and not any("." in cell for cell in cells) else ""}

    def parse(text: str) -> float:
        if text.lower() in EMPTY:
            return math.nan
        plain = re.sub(r"[\s']", "", text).replace("\u2212", "-")
        if grouped.fullmatch(plain):
            if len(marks) > 1 or (marks == {""} and "," in plain):
                raise ValueError(f"{text!r} could be thousands or decimals; write it with a decimal point only")
            mark = next(iter(marks)) or "."
        else:
            mark = (re.findall("[.,]", plain) or ["."])[-1]
        try:
            return float(plain.replace("," if mark == "." else ".", "").replace(mark, "."))
        except ValueError:
            raise ValueError(f"{text!r} is not a number") from None

    return parse


def _tuning(path: Path, values: Row) -> Row:
    if math.isnan(values["trials"]):
        raise ValueError("the row has no number of trials")
    strategy, _, model = path.stem.partition("_")
    named = strategy.lower() in ("bayesian", "evolutionary", "random") and model
    valid = 0 < values["mean"] < math.inf
    row = {"workload": model if named else path.stem, "status": "ok" if valid else "failed", "format": "tuning_table"}
    return row | {"latency_ms": values["mean"] if valid else None, "strategy": strategy if named else None} | values


def _hvx(values: Row) -> Row:
    if (status := STATUSES.get(values["status"].lower())) is None:
        raise ValueError(f"the status must be OK, FAIL or SKIP, got {values['status']!r}")
    size, latency = f"{values['numvecspertensor']:g} vectors", values["mediansec"] / 1e3 if status == "ok" else None
    workload = " ".join(filter(None, [values.get("operator"), values["dtype"].lower(), size]))
    row = {"workload": workload, "status": status, "latency_ms": latency, "format": "hvx_table"}
    config = f"schedule {values['schedtype']}, {values['memscope'].lower()}"
    return row | {"config": config, "comment": values.get("comment") or None, "target": values.get("target") or None}
