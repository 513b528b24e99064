"""HTML: pieces for notebook cells, a run's self-contained report, and the index over runs."""

import base64
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import jinja2
import mistune
from markupsafe import Markup

from workbench.common.errors import InputError
from workbench.common.folders import Folder
from workbench.common.tables import counted
from workbench.reports.pages.certainty import USUAL_CAVEAT
from workbench.reports.parameters.notebooks import NOTEBOOKS
from workbench.reports.runs.record import RunRecord, figure_files, find_runs, outputs_of, readable_records, subject

INDEX = "index.html"
DATA_SUFFIXES = (".csv", ".tsv", ".json", ".ipynb", ".tex", ".md", ".pdf")
FINDINGS_CLASS = "workbench-findings"
TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True)
MARKDOWN = mistune.create_markdown(escape=False, plugins=["table", "strikethrough", "url", "task_lists", "def_list"])
TEMPLATES.globals |= {"subject": subject, "counted": counted, "markdown": lambda text: Markup(MARKDOWN(text))}


def remark_html(text: str) -> str:
    return f"<p><em>{escape(text)}</em></p>"


def code_html(title: str, code: str, folded: bool) -> str:
    body = f'<pre style="max-height:32em;overflow:auto;white-space:pre">{escape(code)}</pre>'
    return f"<details{'' if folded else ' open'}><summary>{escape(title)}</summary>{body}</details>"


def image_source(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def image_html(png: bytes, description: str, narrow: bytes | None = None) -> str:
    """A phone shows the `narrow` form, which is laid out for a column's width."""
    other = f'<source media="(max-width:640px)" srcset="{image_source(narrow)}">' if narrow else ""
    image = f'<img src="{image_source(png)}" alt="{escape(description)}" style="width:100%;max-width:860px">'
    return f"<picture>{other}{image}</picture>"


def findings_html(findings: Sequence[str]) -> str:
    return f'<ul class="{FINDINGS_CLASS}">' + "".join(f"<li>{escape(finding)}</li>" for finding in findings) + "</ul>"


def data_files(names: Iterable[str]) -> list[str]:
    """Return those of a run's files that its report links to."""
    found = (name for name in names if name.endswith(DATA_SUFFIXES) and name.rpartition("/")[0] in ("", "figures"))
    return sorted(found, key=lambda name: ("/" in name, name.rpartition(".")))


def report_html(files: Iterable[str], record: RunRecord, notebook: Mapping[str, Any] | None, **extras: Any) -> str:
    """Return a run's report. It opens with the title and the findings, and ends with the parameters."""
    cells = [cell for cell in (notebook or {}).get("cells", []) if "set-up" not in cell["metadata"].get("tags", [])]
    lead = cells.pop(0)["source"] if cells and cells[0]["cell_type"] == "markdown" else f"# {record.notebook}"
    cells = _without_empty_sections([_without_findings(cell) for cell in cells])
    by_stem = itertools.groupby(data_files(files), lambda name: name.rpartition(".")[0])
    links = {stem: list(names) for stem, names in by_stem}
    return TEMPLATES.get_template("report.html").render(record=record, lead=lead, cells=cells, files=links, **extras)


def _without_findings(cell: dict[str, Any]) -> dict[str, Any]:
    mark, outputs = f'"{FINDINGS_CLASS}"', cell.get("outputs", [])
    return {**cell, "outputs": [each for each in outputs if mark not in each.get("data", {}).get("text/html", "")]}


def _without_empty_sections(cells: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Drop each section whose code could have shown a table or a plot, but showed nothing in this run."""
    sections: list[list[dict[str, Any]]] = [[]]
    for cell in cells:
        if cell["cell_type"] == "markdown" and cell["source"].startswith("## "):
            sections.append([])
        sections[-1].append(cell)

    def closes(cell: dict[str, Any]) -> bool:
        return "run.finish(" in cell["source"]  # what it shows is about the whole run

    def is_empty(section: list[dict[str, Any]]) -> bool:
        code = [cell for cell in section if cell["cell_type"] == "code" and not closes(cell)]
        could_show = any(re.search(r"run\.(plot|show)|^widgets\.", cell["source"]) for cell in code)
        return could_show and all(not cell["outputs"] or cell["source"].startswith("widgets.") for cell in code)

    return [cell for section in sections for cell in section if closes(cell) or not is_empty(section)]


def index_html(root: Path, runs: Mapping[Path, RunRecord]) -> str:
    """Return the index of the runs under `root`: a card for each study's newest complete run, and a table of all."""
    rows = sorted(runs.items(), key=lambda run: run[1].started, reverse=True)
    newest = {record.notebook: folder for folder, record in reversed(rows) if record.status == "complete"}
    cards = {newest[name]: _first_picture(newest[name], runs[newest[name]]) for name in NOTEBOOKS if name in newest}
    return TEMPLATES.get_template("index.html").render(usual=USUAL_CAVEAT, root=root, runs=dict(rows), cards=cards)


def _first_picture(folder: Path, record: RunRecord) -> str | None:
    paths = (folder / file for wide, *_, narrow in map(figure_files, record.figures) for file in (narrow, wide))
    return next((image_source(path.read_bytes()) for path in paths if path.exists()), None)


def write_index(outputs: Path) -> Path:
    with Folder(outputs, "index").replacing() as draft:
        (draft / INDEX).write_text(index_html(outputs, readable_records(find_runs(outputs))), "utf-8")
    return outputs / INDEX


def refresh_index(run: Path) -> None:
    if outputs := outputs_of(run):
        try:
            write_index(outputs)
        except InputError as error:  # the run itself is whole
            print(f"The index of runs is not written: {error}")
