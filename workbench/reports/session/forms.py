"""A notebook's parameters as a form. Its groups and help texts are the comments in the parameters cell."""

import contextlib
import hashlib
import json
from collections import ChainMap
from collections.abc import Callable, Iterable, MutableMapping
from html import escape
from pathlib import Path
from typing import Any, get_origin

import ipywidgets
import pydantic
from IPython import get_ipython

from workbench.common.errors import InputError, first_line
from workbench.common.files import cache_folder, write_atomically
from workbench.common.tables import as_text
from workbench.common.validation import choices_of, problems_with
from workbench.reports.parameters.declarations import Common
from workbench.reports.parameters.notebooks import declarations_of, parameter_comments
from workbench.reports.parameters.parameter_files import parameters_text
from workbench.reports.session.jupyter_internals import session_name

Check = Callable[[str, Any], None]  # takes a parameter's name and value, and raises InputError if the value is bad
PROBLEM = "#b34700"


class Form:
    """A form that sets the notebook's variables. Its edits are kept on disk, so they survive a kernel restart."""

    _latest: "Form | None" = None

    def __init__(self, notebook: str, namespace: MutableMapping[str, Any], check: Check) -> None:
        self._declared, self._namespace, self._check = declarations_of(notebook), namespace, check
        place = f"{Path.cwd()} {session_name(namespace)} {notebook}"
        self._store = cache_folder() / "forms" / f"{hashlib.sha256(place.encode()).hexdigest()[:16]}.json"
        self._from_cell = {name: namespace[name] for name in namespace if name in self._declared.model_fields}
        self._edits: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError):
            for name, (in_cell, in_form) in json.loads(self._store.read_text()).items():
                if self._from_cell.get(name, ...) in (in_cell, in_form):  # a cell that was edited since then wins
                    self._from_cell[name], self._edits[name] = in_cell, in_form
        self._fields = {name: ipywidgets.Box() for name in self._from_cell}
        self._remarks = {name: ipywidgets.HTML().add_class(f"remark-{name}") for name in self._fields}
        groups = parameter_comments(notebook)
        self._meanings = ChainMap(*groups.values())
        shown = {title: [name for name in names if name in self._fields] for title, names in groups.items()}
        grids = {title: self._grid(names) for title, names in shown.items() if names}
        self._path, self._message = ipywidgets.Text(f"{notebook}.yaml").add_class("form-file"), ipywidgets.HTML()
        self._outcome = ipywidgets.HTML().add_class("form-outcome")
        save, reset = (ipywidgets.Button(description=text) for text in ("Save parameters", "Reset"))
        save.on_click(lambda _: self._save())
        reset.on_click(lambda _: self._reset())
        first = [ipywidgets.HTML("<b>Parameters</b>"), self._message, *([grids.pop("")] if "" in grids else [])]
        folded = ipywidgets.Accordion(list(grids.values()), titles=list(grids))
        last = ipywidgets.GridBox([self._path, save, reset, self._outcome], layout=_columns("auto auto auto"))
        self.widget = ipywidgets.VBox([*first, folded, last])
        self._show(self._fields)
        if shell := get_ipython():
            if Form._latest:
                shell.events.unregister("post_run_cell", Form._latest._follow_cells)
            shell.events.register("post_run_cell", self._follow_cells)
            Form._latest = self

    def _follow_cells(self, _: Any) -> None:
        """Keep the form and the variables alike. A cell that sets a new value wins; one that is only rerun does not."""
        now = {name: self._namespace.get(name) for name in self._fields}
        if differing := [name for name, value in now.items() if repr(value) != repr(self._value(name))]:
            for name in differing:
                if repr(now[name]) != repr(self._from_cell[name]):
                    self._from_cell[name] = now[name]
                    self._edits.pop(name, None)
            self._show(differing)

    def _value(self, name: str) -> Any:
        return self._edits.get(name, self._from_cell[name])

    def _show(self, names: Iterable[str]) -> None:
        """Put these parameters' values into their variables and their fields."""
        for name in names:
            self._namespace[name] = self._value(name)
            control = self._new_control(name, self._value(name)).add_class(f"parameter-{name}")
            control.layout.width = "100%"
            control.observe(lambda change, name=name: self._set(name, change.new), "value")
            self._fields[name].children = [control]
        self._update()

    def _new_control(self, name: str, value: Any) -> ipywidgets.Widget:
        annotation = self._declared.model_fields[name].annotation
        choices, is_list = choices_of(annotation), get_origin(annotation) is list
        if annotation is bool and isinstance(value, bool):
            return ipywidgets.Checkbox(value, indent=False)
        if is_list and isinstance(value, list) and choices and all(each in choices for each in value):
            return ipywidgets.SelectMultiple(options=choices, value=value, rows=len(choices))
        if not is_list and value in choices:
            return ipywidgets.Dropdown(options=choices, value=value)
        return ipywidgets.Text(as_text(value))

    def _grid(self, names: list[str]) -> ipywidgets.GridBox:
        rows = ((ipywidgets.HTML(f"<code>{name}</code>"), self._fields[name], self._remarks[name]) for name in names)
        return ipywidgets.GridBox([cell for row in rows for cell in row], layout=_columns("11em 18em"))

    def _set(self, name: str, value: Any) -> None:
        self._namespace[name] = self._edits[name] = list(value) if isinstance(value, tuple) else value
        self._update()

    def _reset(self) -> None:
        edited, self._edits = list(self._edits), {}
        self._show(edited)

    def _update(self) -> Common | None:
        """Store the edits, and mark each bad field with its reason. Returns the parameters, if all are valid."""
        edits = {name: [self._from_cell[name], value] for name, value in self._edits.items()}
        with contextlib.suppress(OSError, TypeError):
            write_atomically(self._store, json.dumps(edits))
        values = {name: self._value(name) for name in self._fields}
        problems = problems_with(self._declared, values)
        for name in self._edits.keys() - problems.keys():
            try:
                self._check(name, self._parsed(name))
            except (ValueError, RuntimeError, OSError) as error:  # a path alone can raise each of these
                problems[name] = first_line(error)
        for name, field in self._fields.items():
            self._remarks[name].value = _small(problems.get(name) or self._meanings.get(name, ""), name in problems)
            field.children[0].layout.border = f"2px solid {PROBLEM}" if name in problems else None
        overrides = ", ".join(f"{name} = {as_text(value)}" for name, value in self._edits.items())
        told = f"The form overrides the cell above: {overrides}. Run the cells below to use it." if overrides else ""
        self._refusal = problems.get("") or f"Not valid: {', '.join(problems)}."
        self._message.value, self._outcome.value = _small(self._refusal if problems else told, bool(problems)), ""
        return None if problems else self._declared.model_validate(values).with_full_paths()

    def _parsed(self, name: str) -> Any:
        """Return one field's value in its own type, whatever is wrong with the others."""
        annotation = self._declared.model_fields[name].rebuild_annotation()
        if choices_of(annotation):
            return self._value(name)
        value = pydantic.TypeAdapter(annotation).validate_python(self._value(name))
        return getattr(self._declared.model_construct(**{name: value}).with_full_paths(), name)

    def _save(self) -> None:
        try:
            if (parameters := self._update()) is None:
                raise InputError(self._refusal)
            # An edit back to the study's default is saved too, since it must override the cell.
            values = parameters.model_dump(include={*parameters.model_dump(exclude_defaults=True), *self._edits})
            path = Path(self._path.value).expanduser()
            if path.exists():
                raise FileExistsError(f"{path} exists; choose another name.")
            is_json = path.suffix.lower() == ".json"
            write_atomically(path, json.dumps(values, indent=2) if is_json else parameters_text(values))
            self._outcome.value = _small(f"Saved {path.absolute()}", False)
        except (OSError, ValueError, RuntimeError) as error:
            self._outcome.value = _small(f"Not saved. {error}", True)


def _columns(first: str) -> dict[str, str]:
    return {"grid_template_columns": f"{first} minmax(0, 1fr)"}


def _small(text: str, is_problem: bool) -> str:
    colour = PROBLEM if is_problem else "inherit"
    return f'<div style="color:{colour};font-size:90%;line-height:1.3;padding-top:.4em">{escape(text)}</div>'
