"""Reads a notebook's parameters cell, and lists the notebooks with the declarations of their parameters."""

import ast
import contextlib
import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import pydantic

from workbench.common.errors import InputError, as_input_error
from workbench.common.shipped import notebook_path
from workbench.common.tables import as_text
from workbench.common.validation import AsList, Several, Text, nearest
from workbench.reports.parameters import declarations
from workbench.reports.parameters.declarations import Common, NetworkBenchmark, OneModel, Tuning

OWN = "own"  # in place of a study's name, for a user's notebook that does not call `workbench.Run`


def read_notebook(source: Path) -> dict[str, Any]:
    """Read a notebook without its outputs, and fill in what a script may leave out. nbformat is slow to import."""
    with as_input_error(f"{source} is not a notebook that can be read", OSError, ValueError, LookupError, TypeError):
        notebook = {"metadata": {}, "nbformat": 4, "nbformat_minor": 4} | json.loads(source.read_bytes())
        for cell in notebook["cells"]:
            cell |= {"source": "".join(cell["source"]), "metadata": dict(cell.get("metadata", {}))}
            if cell["cell_type"] == "code":
                cell |= {"outputs": [], "execution_count": None}
    return notebook


def _parameters_cell(source: Path) -> str:
    cells = read_notebook(source)["cells"]
    return "\n".join(cell["source"] for cell in cells if "parameters" in cell["metadata"].get("tags", []))


def own_defaults(source: Path) -> dict[str, Any]:
    """Return what the parameters cell assigns. A value that is not a literal becomes None."""
    with as_input_error(f"{source}: the parameters cell must be plain Python", SyntaxError):
        statements = ast.parse(_parameters_cell(source)).body
    defaults = {}
    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            try:
                defaults[ast.unparse(target)] = ast.literal_eval(statement.value)
            except ValueError:
                defaults[ast.unparse(target)] = None
    return defaults


def parameter_comments(notebook: str) -> dict[str, dict[str, str]]:
    """Return the comment after each parameter, grouped by the comment line above it. The first group has no title."""
    groups: dict[str, dict[str, str]] = {"": {}}
    group = groups[""]
    for line in _parameters_cell(notebook_path(notebook)).splitlines():
        if line.startswith("# "):
            group = groups.setdefault(line.removeprefix("# "), {})
        elif name := re.match(r"\w+", line):
            group[name[0]] = line.partition("  # ")[2]
    return groups


def own_declarations(source: Path, shared: Sequence[type[Common]] = ()) -> type[Common]:
    """Declare a notebook's parameters. Each has the type that `shared` gives its name, or else its default's."""

    def kind(default: Any) -> Any:
        if isinstance(default, list):
            kinds = {kind(each) for each in default}
            item = float if kinds == {int, float} else kinds.pop() if len(kinds) == 1 else Any
            # A study's list names things to try. Any other may be a shape, such as 3,3.
            return Several[item] if shared else Annotated[list[item], AsList]  # type: ignore[misc, valid-type]
        return Text if isinstance(default, str) else type(default) if isinstance(default, int | float) else Any

    defaults = {name: value for name, value in own_defaults(source).items() if name.isidentifier() and name[0] != "_"}
    defaults |= {name: list(value) for name, value in defaults.items() if isinstance(value, tuple)}  # as JSON has it
    known = {name: each.rebuild_annotation() for model in reversed(shared) for name, each in model.model_fields.items()}
    fields: Any = {
        name: (known.get(name, kind(value)), value)
        for name, value in defaults.items()
        if name not in Common.model_fields
    }
    return pydantic.create_model("OwnNotebook", __base__=Common, **fields)


def declared_by(notebook: str, *like: type[Common]) -> type[Common]:
    """Declare parameters from a notebook's parameters cell. A name that `like` declares keeps its type."""
    return own_declarations(notebook_path(notebook), [*like, OneModel, NetworkBenchmark])


NOTEBOOKS: dict[str, type[Common]] = {
    "tuning": Tuning,
    "network_benchmark": NetworkBenchmark,
    "vm_profiler": declarations.VmProfiler,
    "decoding": declarations.Decoding,
    "precision": declarations.Precision,
    "texture_conv2d": declarations.TextureConv2d,
    "hvx_elementwise": declarations.HvxElementwise,
    "compiler_passes": declared_by("compiler_passes"),
    "kernel_lab": declared_by("kernel_lab", Tuning),
    "compare": declarations.Compare,
}


def command_for(source: Path, parameters: Common) -> str:
    """Return the command that runs a notebook with these parameters. It names only those that differ from its cell."""
    cell = type(parameters).model_construct().model_dump()
    with contextlib.suppress(InputError):  # a cell that is not plain Python
        cell |= own_defaults(source)
    is_shipped = source.stem in NOTEBOOKS and source.read_bytes() == notebook_path(source.stem).read_bytes()
    words = ["workbench", "run", source.stem if is_shipped else str(source)]
    for name, value in parameters.model_dump(exclude={"out"}).items():
        if value != cell.get(name):
            words += ["-p", name, _argument(value)]
    return shlex.join(words)


def _argument(value: Any) -> str:
    if not isinstance(value, list):
        return as_text(value)
    items = list(map(as_text, value))
    return repr(value) if any("," in each for each in items) else ",".join(items)


def declarations_of(notebook: str) -> type[Common]:
    if notebook not in NOTEBOOKS:
        raise InputError(f"unknown notebook {notebook!r}; the nearest is {nearest(notebook, list(NOTEBOOKS))!r}")
    return NOTEBOOKS[notebook]
