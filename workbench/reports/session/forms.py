"""A notebook's parameters as a form. Its groups and help texts are the comments in the parameters cell."""

import contextlib
import hashlib
import json
from collections import ChainMap
from collections.abc import Callable, MutableMapping
from html import escape
from pathlib import Path
from typing import Any, get_origin

import ipywidgets
import traitlets

from workbench.common.errors import InputError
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
        namespace.update(self._edits)
        self._controls = {name: self._new_control(name, namespace[name]) for name in self._from_cell}
        self._remarks = {name: ipywidgets.HTML().add_class(f"remark-{name}") for name in self._controls}
        groups = parameter_comments(notebook)
        self._meanings = ChainMap(*groups.values())
        shown = {title: [name for name in names if name in self._controls] for title, names in groups.items()}
        grids = {title: self._grid(names) for title, names in shown.items() if names}
        self._path, self._message = ipywidgets.Text(f"{notebook}.yaml").add_class("form-file"), ipywidgets.HTML()
        save, reset = (ipywidgets.Button(description=text) for text in ("Save parameters", "Reset"))
        save.on_click(lambda _: self._save())
        reset.on_click(lambda _: self._reset())
        first = [ipywidgets.HTML("<b>Parameters</b>"), self._message, *([grids.pop("")] if "" in grids else [])]
        folded = ipywidgets.Accordion(list(grids.values()), titles=list(grids))
        self.widget = ipywidgets.VBox([*first, folded, ipywidgets.HBox([self._path, save, reset])])
        self._update()

    def _new_control(self, name: str, value: Any) -> ipywidgets.Widget:
        annotation = self._declared.model_fields[name].annotation
        choices, is_list = choices_of(annotation), get_origin(annotation) is list
        if annotation is bool and isinstance(value, bool):
            return ipywidgets.Checkbox(value, indent=False)
        if choices and is_list and isinstance(value, list) and set(value) <= set(choices):
            return ipywidgets.SelectMultiple(options=choices, value=value, rows=len(choices))
        if value in choices and not is_list:
            return ipywidgets.Dropdown(options=choices, value=value)
        return ipywidgets.Text(as_text(value))

    def _grid(self, names: list[str]) -> ipywidgets.GridBox:
        cells = []
        for name in names:
            control = self._controls[name].add_class(f"parameter-{name}")
            control.layout.width = "auto"
            control.observe(lambda change, name=name: self._set(name, change.new), "value")
            cells += [ipywidgets.HTML(f"<code>{name}</code>"), control, self._remarks[name]]
        return ipywidgets.GridBox(cells, layout={"grid_template_columns": "11em 18em minmax(0, 1fr)"})

    def _set(self, name: str, value: Any) -> None:
        self._namespace[name] = self._edits[name] = list(value) if isinstance(value, tuple) else value
        self._update()

    def _reset(self) -> None:
        for name in list(self._edits):
            with contextlib.suppress(traitlets.TraitError):  # the form's value may have needed another kind of control
                self._controls[name].value = self._new_control(name, self._from_cell[name]).value
        self._edits.clear()
        self._namespace.update(self._from_cell)
        self._update()

    def _update(self) -> Common | None:
        """Store the edits, and mark each bad field with its reason. Returns the parameters, if all are valid."""
        edits = {name: [self._from_cell[name], value] for name, value in self._edits.items()}
        with contextlib.suppress(OSError, TypeError):
            write_atomically(self._store, json.dumps(edits))
        values = {name: self._namespace[name] for name in self._controls}
        problems = problems_with(self._declared, values)
        valid = {} if "" in problems else {name: values[name] for name in values if name not in problems}
        parameters = self._declared.model_validate(valid).with_full_paths()
        for name in self._edits.keys() & valid.keys():
            try:
                self._check(name, getattr(parameters, name))
            except InputError as error:
                problems[name] = str(error)
        for name, control in self._controls.items():
            self._remarks[name].value = _small(problems.get(name) or self._meanings.get(name, ""), name in problems)
            control.layout.border = f"2px solid {PROBLEM}" if name in problems else None
        overrides = ", ".join(f"{name} = {as_text(value)}" for name, value in self._edits.items())
        told = f"The form overrides the cell above: {overrides}. Run the cells below to use it." if overrides else ""
        refusal = problems.get("") or f"Not valid: {', '.join(problems)}."
        self._message.value = _small(refusal if problems else told, bool(problems))
        return None if problems else parameters

    def _save(self) -> None:
        if (parameters := self._update()) is None:
            return
        values = parameters.model_dump(exclude_defaults=True)
        try:
            path = Path(self._path.value).expanduser()
            if path.exists():
                raise FileExistsError(f"{path} exists; choose another name")
            is_json = path.suffix.lower() == ".json"
            write_atomically(path, json.dumps(values, indent=2) if is_json else parameters_text(values))
            self._message.value = _small(f"Saved {path.absolute()}", False)
        except (OSError, ValueError) as error:
            self._message.value = _small(str(error), True)


def _small(text: str, is_problem: bool) -> str:
    colour = PROBLEM if is_problem else "inherit"
    return f'<div style="color:{colour};font-size:90%;line-height:1.3;padding-top:.4em">{escape(text)}</div>'
