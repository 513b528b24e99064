"""The types that parameters are declared with, and errors that name the parameter, its rule and where it was set."""

import ast
import difflib
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from workbench.common.errors import InputError


def _parsed_sequence(value: Any) -> Any:
    """Parse text such as "(1, 2)" into a list, because papermill passes a tuple as its repr."""

    def item(node: ast.expr) -> Any:
        if isinstance(node, ast.Call) and len(node.args) == 1:  # PosixPath('a'), np.int64(1), array([1, 2])
            return item(node.args[0])
        if isinstance(node, ast.Tuple | ast.List | ast.Set):
            return list(map(item, node.elts))
        return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)

    if not isinstance(value, str) or not re.fullmatch(r"\s*(\(.*\)|\[.*\]|\{.*\}|\w+\(\[.*\]\))\s*", value, re.DOTALL):
        return value
    try:
        found = item(ast.parse(value.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        return value
    return found if isinstance(found, list) else value


def _as_list(value: Any) -> Any:
    value = _parsed_sequence(value)
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _as_targets(value: Any) -> Any:
    """Keep one target whole: an old target string or JSON may hold commas of its own."""
    value = _parsed_sequence(value)
    return [value] if isinstance(value, str) and (" -" in value or "{" in value) else value


def _refusing(is_bad: Callable[[Any], Any], rule: str) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if is_bad(value):
            raise ValueError(rule)
        return value

    return check


def _or_nothing(value: Any) -> Any:
    return None if isinstance(value, str) and value.strip().lower() in ("", "~", "null", "none") else value


_distinct = _refusing(lambda values: len(set(map(repr, values))) < len(values), "must not name anything twice")
_not_a_switch = _refusing(lambda value: isinstance(value, bool), "must be a number")
_shape = _refusing(lambda text: not re.fullmatch(r"[1-9]\d*(x[1-9]\d*)*", text), "must be sizes such as 1x3x224x224")
_unicode = _refusing(lambda value: re.search("[\ud800-\udfff]", str(value)), "must be valid Unicode text")
# By now `007` has become 7, and there is no telling what was typed.
_not_a_number = _refusing(
    lambda value: isinstance(value, int | float), "must be text: put it in quotes, or give it to papermill with -r"
)

T = TypeVar("T")
Number = BeforeValidator(_not_a_switch)
AsList = BeforeValidator(_as_list)
Count = Annotated[int, Number, Field(ge=1)]
Whole = Annotated[int, Number, Field(ge=0)]
Amount = Annotated[float, Number, Field(ge=0, allow_inf_nan=False)]
Text = Annotated[str, BeforeValidator(_not_a_number), BeforeValidator(_unicode)]
Name = Annotated[Text, Field(min_length=1)]
Shape = Annotated[str, BeforeValidator(str), AfterValidator(_shape)]
Maybe = Annotated[T | None, BeforeValidator(_or_nothing)]
MaybeText = Maybe[Text]
Several = Annotated[list[T], AsList, AfterValidator(_distinct)]
OneOrMore = Annotated[Several[T], Field(min_length=1)]
Target = Text | dict[str, Any]
Targets = Annotated[OneOrMore[Target], BeforeValidator(_as_targets)]


def choices_of(annotation: Any) -> tuple[Any, ...]:
    """Return the values that a parameter, or each item of a list, may take, if they are a fixed set."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(choice for inner in get_args(annotation) for choice in choices_of(inner))


class Declarations(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _in_any_case(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if not choices_of(cls.model_fields[str(info.field_name)].annotation):
            return value
        if isinstance(value, list | tuple):
            return [item.lower() if isinstance(item, str) else item for item in value]
        return value.lower() if isinstance(value, str) else value


class Values(dict[str, Any]):
    """Parameter values that remember the file and line that each came from."""

    def __init__(self, values: Mapping[str, Any], origins: Mapping[str, str] | None = None) -> None:
        super().__init__(values)
        self.origins = dict(origins or getattr(values, "origins", {}))

    def __or__(self, other: Any) -> "Values":  # type: ignore[override]
        kept = {name: origin for name, origin in self.origins.items() if name not in other}
        return Values({**self, **other}, kept | getattr(other, "origins", {}))


D = TypeVar("D", bound=Declarations)


def validated(declarations: type[D], values: Mapping[str, Any]) -> D:
    """Return the parameters, or raise an InputError that names each bad one, its rule and where it was set."""
    if problems := problems_with(declarations, values):
        origins = {name: f"{origin}: " for name, origin in getattr(values, "origins", {}).items()}
        raise InputError("; ".join(origins.get(name, "") + problem for name, problem in problems.items()))
    return declarations.model_validate(dict(values))


def problems_with(declarations: type[Declarations], values: Mapping[str, Any]) -> dict[str, str]:
    """Return each bad parameter's first problem. A problem with a combination of parameters has an empty key."""
    problems: dict[str, str] = {}
    try:
        declarations.model_validate(dict(values))
    except pydantic.ValidationError as error:
        for detail in error.errors():
            problems.setdefault("".join(map(str, detail["loc"][:1])), _problem(declarations, detail))
    return problems


def _problem(declarations: type[Declarations], detail: Mapping[str, Any]) -> str:
    rule = detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if not detail["loc"]:
        return rule
    name = str(detail["loc"][0])
    if detail["type"] == "extra_forbidden":
        return f"{name}: unknown parameter; the nearest is {nearest(name, list(declarations.model_fields))!r}"
    problem = f"{name}: {rule}, got {detail['input']!r:.80}"
    if detail["type"] == "literal_error":
        choices = [str(choice) for choice in choices_of(declarations.model_fields[name].annotation)]
        problem += f"; the nearest is {nearest(str(detail['input']), choices)!r}"
    return problem


def nearest(name: str, names: list[str]) -> str:
    return difflib.get_close_matches(name.lower(), names, n=1, cutoff=0)[0]
