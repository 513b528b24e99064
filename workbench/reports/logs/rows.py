"""What the readers of all formats share."""

from typing import Any

Row = dict[str, Any]

COMMENTS = ("#", "//", "```")
MAX_TITLE_LINES = 50
OUR_COLUMNS = ("status", "latency_ms", "config", "line", "format", "evidence")


def with_given(row: Row, given: Row) -> Row:
    """Add a file's own columns to a row. One whose name the reader also uses is kept as `given_NAME`."""
    if given.get("status") == row["status"]:
        given = {name: value for name, value in given.items() if name != "status"}
    kept = {name: value for name, value in given.items() if value is not None or name not in row}
    return row | {f"given_{name}" if name in OUR_COLUMNS else name: value for name, value in kept.items()}
