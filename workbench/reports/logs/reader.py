"""`workbench.read_log`: finds a log's format, and reads it into one kind of table."""

import gzip
import io
import unicodedata
import zlib
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.common.errors import InputError
from workbench.common.files import decoded
from workbench.compiler.records.file_names import RECORDS, WORKLOADS
from workbench.compiler.spaces.knobs import column
from workbench.reports.logs.cells import Row
from workbench.reports.logs.json_logs import is_document, read_document, read_json_log
from workbench.reports.logs.text_tables import COMMENTS, MAX_TITLE_LINES, find_header, read_text_table

COLUMNS = ["workload", "status", "latency_ms", "gflops", "target", "config", "comment", "line", "format"]
MAX_BYTES, GZIP = 1024**3, b"\x1f\x8b"
SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".log", ".gz")


def is_log(name: str) -> bool:
    """Tell whether the value of a `model` parameter names a log."""
    path = Path(name).expanduser()
    return path.suffix.lower() in SUFFIXES or _database_in(path) is not None


def read_log(path: str | Path) -> pd.DataFrame:
    """Read a log of MetaSchedule, AutoTVM, Ansor or Kernel Tuner, or a table of times, with a row for each record.

    `status` is `ok`, `failed` or `skipped`, and only `ok` rows have a `latency_ms`.
    """
    path = Path(path).expanduser()
    if path.is_dir() and not _database_in(path):
        raise InputError(f"{path} is a folder without {RECORDS}")
    path = _database_in(path) or (path.with_name(RECORDS) if path.name == WORKLOADS else path)
    rows = _rows(path, _text(path))
    names = dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)])
    table = pd.DataFrame({name: _column(name, [row.get(name) for row in rows]) for name in names})
    return table.assign(evidence="recorded")


def _database_in(folder: Path) -> Path | None:
    return next(filter(Path.is_file, (folder / RECORDS, folder / "database" / RECORDS)), None)


def _text(path: Path) -> str:
    try:
        with path.open("rb") as plain, gzip.open(plain) if plain.peek(2).startswith(GZIP) else plain as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    if len(content) > MAX_BYTES:
        raise InputError(f"{path}: a log may have at most {MAX_BYTES:,} bytes once it is unpacked; split it")
    text = decoded(content)
    if "\0" in text[:64]:
        raise InputError(f"{path}: it is not text, or is UTF-16 without a byte order mark; save it as UTF-8")
    return unicodedata.normalize("NFC", text).replace("\ufeff", "")  # files that were joined have a mark at each start


def _rows(path: Path, text: str) -> list[Row]:
    lines = io.StringIO(text, newline=None).readlines()
    if header := find_header(path, lines):
        return read_text_table(path, lines, header)
    filled = [(n, line) for n, line in enumerate(lines, 1) if line.strip() and not line.lstrip().startswith(COMMENTS)]
    if not filled:
        return []
    if is_document("".join(line[:4096] for _, line in filled[:2])):
        return read_document(path, "".join("\n" if line.lstrip().startswith(COMMENTS) else line for line in lines))
    starts = [place for place, (_, line) in enumerate(filled[:MAX_TITLE_LINES]) if line.lstrip().startswith(("{", "["))]
    if not starts:
        raise InputError(
            f"{path}, line {filled[0][0]}: not a tuning log. Expected JSON records, or a header with knobs and "
            "latency_ms, with trials, mean and median, or with dtype, sched_type, mem_scope, num_vecs_per_tensor, "
            "status and median(µsec)"
        )
    # Lines before the first record are a title, unless they look like the rest of a damaged record.
    damaged = [entry for entry in filled[: starts[0]] if any(mark in entry[1] for mark in '{}[]"')]
    return read_json_log(path, [*damaged, *filled[starts[0] :]])


def _column(name: str, values: list[Any]) -> pd.Series:
    if name in ("latency_ms", "gflops"):
        return pd.to_numeric(pd.Series(values, dtype=object), errors="coerce").astype(float)
    return pd.Series(values) if name in COLUMNS else column(values)
