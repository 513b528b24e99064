"""HTML: pieces for notebook cells, a run's self-contained report, and the index over runs."""

import base64
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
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
FINDINGS_CLASS, FACTS_CLASS = "workbench-findings", "workbench-facts"
LAB_ONLY = "lab-only"  # the tag of a Markdown cell that makes no sense outside JupyterLab
AT_THE_TOP = '<p class="facts">The <a href="#answer">plot at the top of the page</a> belongs here.</p>'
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


def image_html(png: bytes, description: str, narrow: bytes | None = None, name: str = "") -> str:
    """A phone shows the `narrow` form, which is laid out for a column's width."""
    other = f'<source media="(max-width:640px)" srcset="{image_source(narrow)}">' if narrow else ""
    image = f'<img src="{image_source(png)}" alt="{escape(description)}" style="width:100%;max-width:860px">'
    return f"{_picture_tag(name)}{other}{image}</picture>"


def _picture_tag(name: str) -> str:
    return f'<picture data-figure="{escape(name)}">'


def facts_html(table: str) -> str:
    summary = "The numbers in the findings that no other table holds"
    return f'<details class="{FACTS_CLASS}"><summary>{summary}</summary>{table}</details>'


def findings_html(findings: Sequence[str]) -> str:
    return f'<ul class="{FINDINGS_CLASS}">' + "".join(f"<li>{escape(finding)}</li>" for finding in findings) + "</ul>"


def data_files(names: Iterable[str]) -> list[str]:
    """Return those of a run's files that its report links to."""
    found = (name for name in names if name.endswith(DATA_SUFFIXES) and name.rpartition("/")[0] in ("", "figures"))
    return sorted(found, key=lambda name: ("/" in name, name.rpartition(".")))


@dataclass
class Section:
    """A heading of the notebook with the cells below it. Its code is folded away, unless it is what is studied."""

    title: str = ""
    cells: list[dict[str, Any]] = field(default_factory=list)
    code: list[str] = field(default_factory=list)
    had_widget: bool = False

    @property
    def is_empty(self) -> bool:
        """Whether it showed nothing in this run. Its prose does not count if it introduces missing results."""
        could_show = self.had_widget or any(re.search(r"run\.(plot|show)", source) for source in self.code)
        has_shown = any(cell.get("outputs") or cell.get("is_studied") for cell in self.cells)
        return not has_shown and (could_show or not any(cell["cell_type"] == "markdown" for cell in self.cells))


def report_html(
    files: Iterable[str],
    record: RunRecord,
    notebook: Mapping[str, Any] | None,
    index: str,
    needs: Sequence[str] | None = None,
) -> str:
    """Return a run's report. It opens with the question, the answer, how sure that is, and the main figure.

    `index` is the address of the index of runs, if there is one. A published page also says what its command `needs`.
    """
    cells = (notebook or {}).get("cells", [])
    cells = [dict(cell) for cell in cells if not {"set-up", LAB_ONLY} & set(cell["metadata"].get("tags", []))]
    lead = cells.pop(0)["source"] if cells and cells[0]["cell_type"] == "markdown" else f"# {record.notebook}"
    _take_output(cells, f'"{FINDINGS_CLASS}"')
    main = _take_output(cells, _picture_tag(record.figures[0]), AT_THE_TOP) if record.figures else ""
    parts = {"lead": lead, "main": main, "facts": _take_output(cells, f'"{FACTS_CLASS}"'), "sections": _sections(cells)}
    by_stem = itertools.groupby(data_files(files), lambda name: name.rpartition(".")[0])
    links = {stem: list(names) for stem, names in by_stem}
    return TEMPLATES.get_template("report.html").render(record=record, files=links, index=index, needs=needs, **parts)


def _take_output(cells: list[dict[str, Any]], mark: str, instead: str = "") -> str:
    """Take the outputs whose HTML holds this mark out of their cells, and return the last."""
    taken, left = "", [{"output_type": "display_data", "data": {"text/html": instead}}] if instead else []
    for cell in cells:
        outputs: list[Any] = []
        for each in cell.get("outputs", []):
            is_marked = mark in (markup := each.get("data", {}).get("text/html", ""))
            outputs, taken = (outputs + left, markup) if is_marked else ([*outputs, each], taken)
        cell["outputs"] = outputs
    return taken


def _sections(cells: list[dict[str, Any]]) -> list[Section]:
    sections = [Section()]
    for cell in cells:
        if cell["cell_type"] == "markdown" and (heading := re.match(r"## +(.*)", cell["source"])):
            sections.append(Section(heading[1]))
            cell["source"] = cell["source"][heading.end() :]
        elif cell["cell_type"] == "code" and not cell["outputs"] and re.search(r"(?m)^widgets\.", cell["source"]):
            sections[-1].had_widget = True
        elif cell["cell_type"] == "code":
            cell["is_studied"] = "schedule" in cell["metadata"].get("tags", [])
            sections[-1].code += [] if cell["is_studied"] else [cell["source"]]
        sections[-1].cells.append(cell)
    return [section for section in sections if not section.is_empty]


def index_html(root: Path, runs: Mapping[Path, RunRecord]) -> str:
    """Return the index of the runs under `root`: a card for each study's newest complete run, and a table of all."""
    rows = sorted(runs.items(), key=lambda run: run[1].started, reverse=True)
    newest = {record.notebook: folder for folder, record in reversed(rows) if record.status == "complete"}
    cards = {newest[name]: _main_picture(newest[name], runs[newest[name]]) for name in NOTEBOOKS if name in newest}
    return TEMPLATES.get_template("index.html").render(usual=USUAL_CAVEAT, root=root, runs=dict(rows), cards=cards)


def _main_picture(folder: Path, record: RunRecord) -> str | None:
    """Return the figure that the report opens with, in its narrow form if it has one."""
    paths = (folder / file for wide, *_, narrow in map(figure_files, record.figures[:1]) for file in (narrow, wide))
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
