"""A run's tables as CSV. Text stays text: a spreadsheet must not take it for a formula, nor pandas for a number."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.common.errors import InputError, first_line
from workbench.common.files import write_atomically

if TYPE_CHECKING:
    import pandas as pd

TEXT_COLUMNS = ("workload", "variant", "target", "dtype", "comment", "layer", "tag", "run", "records")
_FORMULA = r"(?='*[=+\-@\t\r])"  # text that starts like this is saved with a ' before it


def number(value: float) -> str:
    """Format a number with three significant digits, or with all of those before the point."""
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if abs(value) >= 0.001 and value % 1 else f"{value:.3g}"


def as_text(value: Any) -> str:
    """Return a parameter's value as a user would type it."""
    if isinstance(value, list):
        return ", ".join(map(as_text, value))
    return "" if value is None else json.dumps(value) if isinstance(value, dict | bool) else str(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _substituted(table: "pd.DataFrame", pattern: str, replacement: str) -> "pd.DataFrame":
    def change(value: Any) -> Any:
        return re.sub(pattern, replacement, value) if isinstance(value, str) else value

    return table.assign(**{name: table[name].map(change) for name in table.select_dtypes(exclude=["number", "bool"])})


def csv_text(table: "pd.DataFrame", separator: str = ",") -> str:
    return _substituted(table, f"^{_FORMULA}", "'").to_csv(index=False, sep=separator)


def write_table(path: Path, table: "pd.DataFrame") -> None:
    write_atomically(path, csv_text(table, "\t" if path.suffix == ".tsv" else ","))


def read_table(path: Path) -> "pd.DataFrame":
    """Read one of our own tables. It is empty if there is no such file."""
    import pandas as pd

    try:
        table = pd.read_csv(path, dtype=dict.fromkeys(TEXT_COLUMNS, object), keep_default_na=False, na_values=[""])
    except (FileNotFoundError, pd.errors.EmptyDataError):
        return pd.DataFrame()
    except ValueError as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}") from error
    return _substituted(table, f"^'{_FORMULA}", "")
