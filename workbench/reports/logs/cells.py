"""What the cells of a saved table mean: numbers in their file's notation, and a knob's values."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

EMPTY = ("", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "nan", "null", "none")
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # thousands, or three decimals


def _form(mark: str) -> re.Pattern[str]:
    groups = "[" + ".,".replace(mark, "") + " ']"
    whole = rf"(\d+|[1-9]\d{{0,2}}({groups}\d{{2,3}})*{groups}\d{{3}})"
    return re.compile(rf"[-+]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?", re.ASCII)


_FORMS = {mark: _form(mark) for mark in ".,"}


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u2019", "'")


def _marks(text: str) -> set[str]:
    """The decimal marks with which it is a number."""
    return {mark for mark, form in _FORMS.items() if form.fullmatch(_plain(text))}


def _read(text: str, mark: str) -> int | float:
    digits = re.sub(rf"[^-+\deE{mark}]", "", _plain(text)).replace(mark, ".")
    return int(digits) if re.fullmatch(r"[-+]?\d+", digits) else float(digits)


class Notation:
    """The decimal mark is what the file's unmistakable numbers use: `1,234` could be either."""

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
        """A column is read as a whole: `8,128` is a pair beside `16,10`, and 1.1 and 1.10 are two versions."""
        texts = set(cells)
        numbers = {text for text in texts if _marks(text)}
        commas = {text for text in texts if re.fullmatch(r"[\d,]+", text) and "," in text}
        if "," not in self._marks and commas:
            if any("." not in _marks(text) for text in commas):
                numbers -= commas
            elif commas == numbers and all(_EITHER.fullmatch(text) and ",0" not in text for text in commas):
                raise ValueError(f"{min(commas)!r} under {name} could be a number or a pair; write it without a comma")
        values: dict[str, Any] = {text: self._exact(text) for text in numbers}
        values = {text: int(each) if each % 1 == 0 and abs(each) < 2**53 else each for text, each in values.items()}
        fractions = [each for each in values.values() if each % 1]
        if len(set(fractions)) < len(fractions) or any(re.fullmatch(r"0\d+", text) for text in numbers):
            values = {} if len(set(values.values())) < len(values) else values
        words = {"true": True, "false": False, "": None}
        return [values[text] if text in values else words.get(text.lower(), text) for text in cells]

    def _exact(self, text: str) -> int | float:
        if not (marks := _marks(text)):
            raise ValueError(f"{text!r} is not a number")
        if len(marks) > 1 and _EITHER.fullmatch(_plain(text)):
            marks = self._marks or ({"."} if "." in text else marks)
            if len(marks) > 1:
                raise ValueError(f"{text!r} could be thousands or decimals; write it with a decimal point only")
        return _read(text, max(marks))
