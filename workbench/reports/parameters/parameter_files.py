"""Reads YAML and JSON parameter files. Values stay text until their declaration gives them a type."""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from workbench.common.errors import InputError, first_line
from workbench.common.validation import Values

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 8
WHOLE, FRACTIONS = r"true|false|0|[1-9][0-9]{0,18}", r"|-?(0|[1-9][0-9]{0,18})(\.[0-9]+)?([eE][-+]?[0-9]+)?"


def read_parameters(path: Path) -> Values:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path}: a parameter file may have at most {MAX_BYTES:,} bytes")
        text = content.decode(json.detect_encoding(content))  # JSON and YAML allow only Unicode encodings
        root = yaml.compose(_as_yaml(text, path), yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: {error.problem}") from error
    except UnicodeError as error:
        raise InputError(f"{path}: not UTF-8 or UTF-16 text; save it as UTF-8") from error
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path}: {first_line(error)}") from error
    if root is None:
        return Values({})
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{_origin(path, root)}: expected lines of the form `name: value`")
    return _value(root, path, set(), depth=0, parameter=None)


def _as_yaml(text: str, path: Path) -> str:
    """YAML's parser gives line numbers, and reads JSON too, apart from tabs and some characters in strings."""

    def in_yaml(string: re.Match[str]) -> str:
        return '"' + json.loads(string[0]).encode("unicode_escape").decode().replace('"', r"\"") + '"'

    with contextlib.suppress(ValueError):
        json.loads(text)
        return re.sub(r'"(?:[^"\\]|\\.)*"', in_yaml, text).replace("\t", " ")
    return text.replace("\t", " ") if path.suffix.lower() == ".json" else text  # such as with a comma too many


def _origin(path: Path, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def _value(node: yaml.Node, path: Path, seen: set[int], depth: int, parameter: str | None, typed: str = "") -> Any:
    """Return the value of a node inside `parameter`. Scalars stay text, unless they match the pattern `typed`."""
    if isinstance(node, yaml.ScalarNode):
        if typed and not node.style and re.fullmatch(typed, node.value):
            return json.loads(node.value)
        return None if not node.style and node.value in ("null", "~") else node.value
    if id(node) in seen or depth > MAX_DEPTH:
        problem = f"aliases of lists or mappings, and nesting past {MAX_DEPTH} levels, are not allowed"
        raise InputError(f"{_origin(path, node)}: {problem}")
    seen.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, path, seen, depth + 1, parameter, typed) for item in node.value]
    # Inside a mapping that is a parameter's value, such as a TVM target, no declaration gives the values their types.
    values, is_users = Values({}), parameter not in (None, "target")
    typed = "" if parameter is None else WHOLE + FRACTIONS if is_users else WHOLE
    for key, item in node.value:
        name = str(key.value) if is_users else str(key.value).strip().lower()
        if name in values:
            raise InputError(f"{_origin(path, key)}: {name!r} is given twice")
        is_grid = (name, depth) == ("grid", 0)  # a sweep's, whose names are parameters too
        values[name] = _value(item, path, seen, depth + 1, None if is_grid else parameter or name, typed)
        values.origins[name] = _origin(path, key)
    return values


def parameters_text(values: Mapping[str, Any]) -> str:
    """Return YAML that means the same to `read_parameters` and to papermill."""
    return yaml.safe_dump(json.loads(json.dumps(dict(values))), sort_keys=False, allow_unicode=True)
