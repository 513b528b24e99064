"""Reads the shared tuning table, the HVX table and tables of knobs, as spreadsheets and people save them."""

import csv
import math
import re
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from workbench.common.errors import InputError, as_input_error
from workbench.compiler.spaces.knobs import status_of
from workbench.reports.logs.cells import EMPTY, Notation, Row, compact, with_given

COMMENTS = ("#", "//", "```")
MAX_TITLE_LINES = 50
# The columns that each kind of table must have. A header's key is its letters and digits, in lower case.
TUNING = ("trials", "mean", "median")
HVX = ("dtype", "schedtype", "memscope", "numvecspertensor", "status", "mediansec")
KNOBS = ("latencyms",)
NUMBERS = {"trials", "mean", "median", "max", "min", "std", "cores", "duration", "kappa", "log", "xi"}
NUMBERS |= {"numvecspertensor", "mediansec", "minsec", "maxsec", "packets", "gflops"}
# In a table of knobs, these columns are not knobs. Nor are VERDICTS and FAULTS, if their values say how a trial went.
MEASURES = {"trial": "trial", "bestms": "best_ms", "gflops": "gflops", "searchs": "search_s"}
REMARKS = {"comment", "comments", "note", "notes", "remarks", "evidence"}
VERDICTS = {"state", "result", "outcome", "ok", "success", "passed", "valid", "correct", "correctness", "validity"}
FAULTS = {"failed", "failure", "error", "errorno", "errorcode", "errormsg", "exitcode", "returncode", "exception"}
SUMMARIES = {"total", "totals", "sum", "mean", "average", "avg", "median", "min", "max", "best", "std", "stdev"}
TRUTHS = {"1": "ok", "0": "failed"}

Verdict = tuple[str | None, str]  # a row's status, or None if it is unknown, and the cell that says so


class Header(NamedTuple):
    start: int  # the number of lines up to its end
    separator: str
    names: list[str]
    kind: tuple[str, ...]


def _key(header: str) -> str:
    return re.sub(r"[^a-z0-9]", "", re.sub(r"\(\s*u(?=s)", "(", header.lower()))


def find_header(path: Path, lines: Sequence[str]) -> Header | None:
    """Find a table's header, which may follow a title. numpy writes it as a comment, so comments are tried last."""
    filled = [n for n, line in enumerate(lines[: 100 * MAX_TITLE_LINES]) if line.strip()]
    comments = [n for n in filled if lines[n].lstrip().startswith(COMMENTS)]
    for start in sorted(set(filled) - set(comments))[:MAX_TITLE_LINES] + comments[::-1][:MAX_TITLE_LINES]:
        first = re.sub(r"^\s*#\s+(?![,;|])", "", lines[start])
        for separator in "\t,;|":
            reader = csv.reader([first, *lines[start + 1 : start + 20]], delimiter=separator, skipinitialspace=True)
            try:
                names = [" ".join(cell.split()) for cell in next(reader)]
            except csv.Error:
                continue
            keys = set(map(_key, names))
            for kind in (TUNING, HVX, KNOBS):
                if len(names) > 1 and keys >= set(kind):
                    _check_names(f"{path}, line {start + 1}", names, kind)
                    if kind == KNOBS and keys >= {"strategy", "repeat", "trial"}:
                        raise InputError(f"{path} lists a run's trials, and is no tuning log; give the run's folder")
                    return Header(start + reader.line_num, separator, names, kind)
    return None


def _check_names(where: str, names: list[str], kind: tuple[str, ...]) -> None:
    """Refuse a column that is there twice. Knobs such as `M` and `m` differ; other headers are compared by key."""
    labels = [_key(name) or name if kind != KNOBS or _key(name) in {*kind, "status"} else name for name in names]
    for name, label in zip(names, labels, strict=True):
        if label and labels.count(label) > 1:
            raise InputError(f"{where}: the column {name!r} is there twice")


def read_text_table(path: Path, lines: Sequence[str], header: Header) -> list[Row]:
    records = _records(path, lines, header)
    if not records:
        return []
    columns = zip(header.names, zip(*records.values(), strict=True), strict=True)
    named = {name or f"column_{n}": cells for n, (name, cells) in enumerate(columns, 1) if name or any(cells)}
    keys = {name: _key(name) for name in named}
    numeric = {*KNOBS, *MEASURES} if header.kind == KNOBS else NUMBERS
    numbers = (cell.removesuffix("ms").strip() for name in named if keys[name] in numeric for cell in named[name])
    notation = Notation(numbers, header.separator)
    outcomes = {name: found for name, cells in named.items() if (found := _outcomes(keys[name], cells))}
    knobs = {}
    for name in header.names if header.kind == KNOBS else ():
        if name and name not in outcomes and keys[name] not in numeric | REMARKS:
            with as_input_error(str(path), ValueError):
                knobs[name] = notation.knob(name, named[name])
    rows = []
    for place, number in enumerate(records):
        cells = {name: column[place] for name, column in named.items()}
        verdicts = [(each[place], f"{name}: {cells[name]}") for name, each in outcomes.items()]
        verdict = min(verdicts, key=lambda each: ["failed", "skipped", None, "ok"].index(each[0]), default=("ok", ""))
        with as_input_error(f"{path}, line {number}", ValueError):
            if header.kind == KNOBS:
                row = _knobs(path, {name: each[place] for name, each in knobs.items()}, cells, keys, notation, verdict)
            else:
                values = {
                    keys[name] or name: notation.number(text) if keys[name] in NUMBERS else text
                    for name, text in cells.items()
                }
                row = _tuning(path, values, verdict) if header.kind == TUNING else _hvx(values, verdict)
        rows.append(row | {"line": number})
    return rows


def _records(path: Path, lines: Sequence[str], header: Header) -> dict[int, list[str]]:
    """Return the cells of each row, by the number of the line where it starts."""
    names, keys = header.names, list(map(_key, header.names))
    # A row may end early only where nothing but remarks and measurements follow.
    optional = {"", *MEASURES, *REMARKS} if header.kind == KNOBS else set(keys) - {*header.kind[:5], "status"}
    least = max(n + 1 for n, key in enumerate(keys) if names[n] and (key not in optional or not key))
    records, like_comments, unread = dict[int, list[str]](), [], deque(lines[header.start :])
    # The reader takes lines as it needs them: a quoted cell may span lines, even ones that look like comments.
    reader = csv.reader(iter(unread.popleft, None), delimiter=header.separator, skipinitialspace=True)
    while unread:
        number, text = len(lines) - len(unread) + 1, unread[0].strip()
        is_comment = text.startswith(COMMENTS)
        if is_comment and (text.lstrip("#/`")[:1].isspace() or text.count(header.separator) < least - 1):
            unread.popleft()
            continue
        try:
            cells = [cell.strip() for cell in next(reader)]
        except (csv.Error, IndexError) as error:
            problem = "a quotation mark is never closed" if isinstance(error, IndexError) else error
            raise InputError(f"{path}, line {number}: {problem}") from error
        is_rule = all(re.fullmatch(r"(:?[-=]{3,}:?)?", cell) for cell in cells)  # or blank
        if is_rule or list(map(_key, cells)) == keys:  # tables are often pasted end to end
            continue
        if any(cells[len(keys) :]) or len(cells) < least:
            raise InputError(f"{path}, line {number}: {len(cells)} cells under {len(keys)} headers")
        records[number] = (cells + [""] * len(keys))[: len(keys)]
        if is_comment:
            like_comments.append(number)
    _refuse_totals(path, records, first_column=next(n for n, name in enumerate(names) if name))
    if 0 < len(like_comments) < len(records):
        advice = "quote its first cell, or put a space after #"
        raise InputError(f"{path}, line {like_comments[0]}: it could be a row or a comment; {advice}")
    return records


def _refuse_totals(path: Path, records: dict[int, list[str]], first_column: int) -> None:
    """A row of totals has a word such as "Mean" where the others have a number, or leaves their other knobs empty."""
    totals = {number: cells for number, cells in records.items() if _key(cells[first_column]) in SUMMARIES}
    others = [cells for number, cells in records.items() if number not in totals]
    for number, cells in totals.items():
        is_sparse = sum(map(bool, cells)) <= 2 and all(sum(map(bool, each)) > 2 for each in others)
        if others and (is_sparse or all(each[first_column][:1].isdigit() for each in others)):
            raise InputError(f"{path}, line {number}: the row {cells[first_column]!r} is no trial; delete it")


def _outcomes(key: str, cells: Sequence[str]) -> list[str | None]:
    """Return each row's status by this column, with None for an unknown word. For any other column, return []."""
    texts = {text for text in cells if text.lower() not in EMPTY}
    if key == "status":
        found = {text: status_of(text) for text in texts}
    elif key in VERDICTS:
        found = {text: TRUTHS.get(text) or status_of(text) for text in texts}
    elif key in FAULTS and not any(re.fullmatch(r"\d*[.,]\d+(e.*)?|\d+e-\d+", text.lower()) for text in texts):
        found = {text: "ok" if text.lower() in ("0", "false", "no", "ok") else "failed" for text in texts}
    else:  # this includes an `error` column that holds numerical errors
        return []
    if key in VERDICTS and not any(found.values()):
        return []
    return [found.get(text, "ok") for text in cells]


def _outcome(latency_ms: float, verdict: Verdict) -> Row:
    """A time counts only if no column says that its row failed."""
    status, cell = verdict
    if status is None and 0 < latency_ms < math.inf:
        raise ValueError(f"{cell!r} does not say whether the trial succeeded; write ok, failed or skipped")
    if status == "ok" and 0 < latency_ms < math.inf:
        return {"status": "ok", "latency_ms": latency_ms}
    return {"status": "skipped" if status == "skipped" else "failed"}


def _tuning(path: Path, values: Row, verdict: Verdict) -> Row:
    if math.isnan(values["trials"]):
        raise ValueError("the row has no number of trials")
    strategy, _, model = path.stem.partition("_")
    named = strategy.lower() in ("bayesian", "evolutionary", "random") and model
    row = {"workload": model if named else path.stem, "format": "tuning_table", "strategy": strategy if named else None}
    return with_given(row | _outcome(values["mean"], verdict), values)


def _knobs(path: Path, knobs: Row, cells: Row, keys: dict[str, str], notation: Notation, verdict: Verdict) -> Row:
    given, latency = dict(knobs), math.nan
    for name, text in cells.items():
        if keys[name] in KNOBS and verdict[0] in ("ok", None) and status_of(text) in ("ok", None):
            latency = notation.number(text.removesuffix("ms").strip() or text)
            if latency <= 0:
                raise ValueError(f"latency_ms must be above 0, or empty for a failure, got {text!r}")
        elif keys[name] in KNOBS and verdict[0] == "ok":
            verdict = status_of(text), text
        elif keys[name] in MEASURES:
            given[MEASURES[keys[name]]] = math.nan if status_of(text) else notation.number(text)
        elif name not in knobs and keys[name] not in KNOBS:
            given[keys[name] if keys[name] in {"status", *REMARKS} else name] = text or None
    row = {"workload": path.name.partition(".")[0], "config": compact(knobs)}
    return with_given(row | _outcome(latency, verdict) | {"format": "knob_table"}, given)


def _hvx(values: Row, verdict: Verdict) -> Row:
    if (status := verdict[0]) is None or not values["status"]:
        raise ValueError(f"the status must be OK, FAIL or SKIP, got {values['status']!r}")
    size, latency = f"{values['numvecspertensor']:g} vectors", values["mediansec"] / 1e3
    outcome = {"status": status} if math.isnan(latency) else _outcome(latency, verdict)  # an emulated row has no time
    workload = " ".join(filter(None, [values.get("operator"), values["dtype"].lower(), size]))
    row = outcome | {"workload": workload, "format": "hvx_table"}
    config = f"schedule {values['schedtype'].removesuffix('.0')}, {values['memscope'].lower()}"
    return with_given(row | {"config": config}, {name: None if each == "" else each for name, each in values.items()})
