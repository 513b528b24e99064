"""Reads YAML and JSON parameter files. Values stay text until their declaration gives them a type."""

import bisect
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
        # YAML also takes JSON with a comma too many, though not with tabs between its values.
        loose = text.replace("\t", " ") if path.suffix.lower() == ".json" else text
        root = _compose_json(text) or yaml.compose(loose, yaml.BaseLoader)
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


def _compose_json(text: str) -> yaml.Node | None:
    """The same nodes as YAML gives, or None if it is not JSON. YAML would misread some of JSON's strings."""
    try:
        # An object stays a tuple of pairs, so that a name given twice shows.
        root = json.loads(text, object_pairs_hook=tuple)
    except ValueError:
        return None
    # The parser keeps no places, but it meets the values and names in the order in which they stand.
    tokens = re.finditer(r'"(?:[^"\\]|\\.)*"|[\[{]|[-+.\w]+', text)
    newlines = [found.start() for found in re.finditer("\n", text)]

    def node(value: Any) -> yaml.Node:
        token = next(tokens)
        mark = yaml.Mark("", 0, bisect.bisect(newlines, token.start()), 0, None, 0)
        if isinstance(value, tuple):
            return yaml.MappingNode("", [(node(name), node(each)) for name, each in value], mark)
        if isinstance(value, list):
            return yaml.SequenceNode("", list(map(node, value)), mark)
        is_text = isinstance(value, str)
        return yaml.ScalarNode("", value if is_text else token[0], mark, style='"' if is_text else None)

    return node(root)


def _origin(path: Path, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def _value(node: yaml.Node, path: Path, seen: set[int], depth: int, parameter: str | None, typed: str = "") -> Any:
    """`parameter` is the one whose value holds this node. Text that matches `typed` is read as JSON reads it."""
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
    typed = "" if parameter is None else WHOLE + FRACTIONS * is_users
    for key, item in node.value:
        if (name := str(key.value) if is_users else str(key.value).strip().lower()) in values:
            raise InputError(f"{_origin(path, key)}: {name!r} is given twice")
        is_grid = (name, depth) == ("grid", 0)  # a sweep's, whose names are parameters too
        values[name] = _value(item, path, seen, depth + 1, None if is_grid else parameter or name, typed)
        values.origins[name] = _origin(path, key)
    return values


def parameters_text(values: Mapping[str, Any]) -> str:
    """YAML that means the same to `read_parameters` and to papermill."""
    return yaml.safe_dump(json.loads(json.dumps(dict(values))), sort_keys=False, allow_unicode=True)
