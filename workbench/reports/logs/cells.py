"""The cells of a log's rows: numbers with a decimal point or comma, the values of a knob, and a file's own columns."""

import functools
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

Row = dict[str, Any]

OUR_COLUMNS = ("status", "latency_ms", "config", "line", "format", "evidence")
EMPTY = ("", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none")
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # thousands, or three decimals


def with_given(row: Row, given: Row) -> Row:
    """Add a file's own columns to a row. One whose name the reader also uses is kept as `given_NAME`."""
    if given.get("status") == row["status"]:
        given = {name: value for name, value in given.items() if name != "status"}
    kept = {name: value for name, value in given.items() if value is not None or name not in row}
    return row | {f"given_{name}" if name in OUR_COLUMNS else name: value for name, value in kept.items()}


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


@functools.cache
def _form(mark: str) -> re.Pattern[str]:
    groups = "[" + ".,".replace(mark, "") + " ']"
    whole = rf"(\d+|[1-9]\d{{0,2}}({groups}\d{{2,3}})*{groups}\d{{3}})"
    return re.compile(rf"[-+]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?", re.ASCII)


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u2019", "'")


def _marks(text: str) -> set[str]:
    """Return the decimal marks with which the text is a valid number: `1,234` is one with both."""
    return {mark for mark in ".," if _form(mark).fullmatch(_plain(text))}


class Notation:
    """One file's way of writing numbers. Numbers such as `2,5` show its decimal mark, which settles `1,234`."""

    def __init__(self, numbers: Iterable[str], separator: str) -> None:
        cells = set(numbers)
        self._marks = {mark for marks in map(_marks, cells) if len(marks) == 1 for mark in marks}
        if not self._marks and separator == ";" and not any("." in cell for cell in cells):
            self._marks = {","}

    def number(self, text: str) -> float:
        if text.lower() in EMPTY:
            return math.nan
        return float(text) if re.fullmatch(r"[-+]?inf(inity)?", text.lower()) else float(self._exact(text))

    def knob(self, name: str, cells: Sequence[str]) -> list[Any]:
        """Read a knob's column as a whole. Beside `16,10`, `8,128` is a pair; beside `1.1`, `1.10` is a name."""
        texts = set(cells)
        numbers = {text for text in texts if _marks(text)}
        commas = {text for text in texts if re.fullmatch(r"[\d,]+", text) and "," in text}
        if "," not in self._marks and commas:
            if any("." not in _marks(text) for text in commas):
                numbers -= commas
            elif commas == numbers and all(_AMBIGUOUS.fullmatch(text) and ",0" not in text for text in commas):
                raise ValueError(f"{min(commas)!r} under {name} could be a number or a pair; write it without a comma")
        values: dict[str, Any] = {text: self._exact(text) for text in numbers}
        values = {text: int(each) if each % 1 == 0 and abs(each) < 2**53 else each for text, each in values.items()}
        fractions = [each for each in values.values() if each % 1]
        look_like_names = len(set(fractions)) < len(fractions) or any(re.fullmatch(r"0\d+", text) for text in numbers)
        if look_like_names and len(set(values.values())) < len(values):  # as numbers, two of them would become one
            values = {}
        words = {"true": True, "false": False, "": None}
        return [values[text] if text in values else words.get(text.lower(), text) for text in cells]

    def _exact(self, text: str) -> int | float:
        if not (marks := _marks(text)):
            raise ValueError(f"{text!r} is not a number")
        if len(marks) > 1 and _AMBIGUOUS.fullmatch(_plain(text)):
            marks = self._marks or ({"."} if "." in text else marks)
            if len(marks) > 1:
                raise ValueError(f"{text!r} could be thousands or decimals; write it with a decimal point only")
        digits = re.sub(rf"[^-+\deE{max(marks)}]", "", _plain(text)).replace(",", ".")
        return int(digits) if re.fullmatch(r"[-+]?\d+", digits) else float(digits)
