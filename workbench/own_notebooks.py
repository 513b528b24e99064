"""Declarations for a notebook that is not one of the studies, from the defaults in its parameters cell."""

import ast
import json
from pathlib import Path
from typing import Any

import pydantic

from workbench.errors import InputError
from workbench.files import decoded
from workbench.parameters import Common
from workbench.validation import Several, Text

OWN = "own"


def own_defaults(source: Path) -> dict[str, Any]:
    cells = json.loads(decoded(source.read_bytes()))["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if "parameters" in cell["metadata"].get("tags", []))
    try:
        statements = ast.parse(code).body
    except SyntaxError as error:
        raise InputError(f"{source}: the parameters cell must be plain Python: {error}") from error
    defaults = {}
    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            try:
                defaults[ast.unparse(target)] = ast.literal_eval(statement.value)
            except ValueError:
                defaults[ast.unparse(target)] = None
    return defaults


def own_declarations(source: Path) -> type[Common]:
    """Each parameter has the type of its default."""

    def kind(default: Any) -> Any:
        if isinstance(default, list):
            return Several[kind(default[0]) if default else Any]  # type: ignore[misc]
        return Text if isinstance(default, str) else type(default) if isinstance(default, int | float) else Any

    defaults = {name: value for name, value in own_defaults(source).items() if name.isidentifier() and name[0] != "_"}
    fields: Any = {name: (kind(value), value) for name, value in defaults.items() if name not in Common.model_fields}
    return pydantic.create_model("OwnNotebook", __base__=Common, **fields)
