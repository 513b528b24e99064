"""A precision for each layer, as the keyword `dtype` gives it: one name for all layers, or a dict by their names."""

import difflib
import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from workbench.common.errors import InputError
from workbench.common.precisions import MIXABLE, PRECISIONS, precision_of

REST = "*"
DtypeLike = str | Mapping[str, str]


@dataclass(frozen=True)
class Mix:
    rest: str
    named: tuple[tuple[str, str], ...] = ()  # each key with its dtype, the longest key first
    is_by_layer: bool = False  # whether it was given as a dict

    @classmethod
    def of(cls, dtype: Any) -> "Mix":
        if not isinstance(dtype, Mapping):
            precision_of(dtype)
            return cls(dtype)
        for key, each in dtype.items():
            if not (isinstance(key, str) and key and isinstance(each, str) and each in MIXABLE):
                raise InputError(
                    f"dtype: a dict gives a layer's name one of {', '.join(MIXABLE)}; got {key!r}: {each!r}"
                )
        named = sorted((pair for pair in dtype.items() if pair[0] != REST), key=lambda pair: -len(pair[0]))
        return cls(dtype.get(REST, "float32"), tuple(named), is_by_layer=True)

    @property
    def dtypes(self) -> set[str]:
        return {self.rest, *(each for _, each in self.named)}

    @property
    def coarsest(self) -> str:
        """The dtype whose arithmetic is least exact, which sets the tolerance of the checks."""
        ranked = sorted(self.dtypes, key=lambda each: (PRECISIONS[each].sum_error, each))
        return ranked[-1]

    def dtype_of(self, layer: str) -> str:
        return next((dtype for key, dtype in self.named if covers(key, layer)), self.rest)

    def require_layers(self, layers: Iterable[str]) -> None:
        """Refuse a key that names none of these layers. They are read only until every key is found."""
        missing, seen = [key for key, _ in self.named], []
        for layer in layers if missing else ():
            seen.append(layer)
            if not (missing := [key for key in missing if not covers(key, layer)]):
                return
        if missing:
            nearest = ", ".join(difflib.get_close_matches(missing[0], dict.fromkeys(seen), cutoff=0))
            raise InputError(f"dtype: the model has no layer {missing[0]!r}; nearest: {nearest}")


def covers(key: str, layer: str) -> bool:
    """Return whether a key names this layer or a module around it. A star in it stands for any characters."""
    pattern = key.rstrip("./").replace("[", "[[]").replace("?", "[?]")
    return any(fnmatch.fnmatchcase(layer, pattern + end) for end in ("", "[./]*"))
