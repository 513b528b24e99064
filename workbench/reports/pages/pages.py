"""HTML: pieces for notebook cells, a run's self-contained report, and the index over runs."""

import base64
import contextlib
import copy
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from workbench.common.errors import InputError
from workbench.common.folders import Folder
from workbench.common.tables import counted
from workbench.reports.pages.certainty import INTERVALS_HOLD
from workbench.reports.parameters.notebooks import NOTEBOOKS
from workbench.reports.runs.record import OUTPUTS, REPORT, RunRecord, current_record, find_runs, subject

INDEX, NARROW = "index.html", "figures/narrow"
DATA_SUFFIXES = (".csv", ".tsv", ".json", ".ipynb", ".tex", ".md", ".pdf")
FINDINGS_CLASS = "workbench-findings"
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("workbench.reports.pages"), autoescape=True, trim_blocks=True
)


TEMPLATES.globals |= {"subject": subject, "counted": counted}


@dataclass(frozen=True)
class Entry:
    folder: Path
    link: str  # from the index to the folder
    record: RunRecord

    @property
    def has_report(self) -> bool:
        return (self.folder / REPORT).exists()

    @property
    def picture(self) -> str | None:
        paths = (self.folder / each / f"{name}.png" for name in self.record.figures for each in (NARROW, "figures"))
        return next((image_source(path.read_bytes()) for path in paths if path.exists()), None)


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


def write_report(files: Folder, record: RunRecord, notebook: Any) -> None:
    files.write({REPORT: report_html(filter(files.owns, data_files(files.listed)), record, notebook)})


def data_files(names: Iterable[str]) -> list[str]:
    """Those of a run's files that are for readers."""
    found = (name for name in names if name.endswith(DATA_SUFFIXES) and name.rpartition("/")[0] in ("", "figures"))
    return sorted(found, key=lambda name: ("/" in name, name.rpartition(".")))


def report_html(files: Iterable[str], record: RunRecord, notebook: Any, **extras: Any) -> str:
    from nbconvert.filters import markdown2html

    cells = copy.deepcopy(list(notebook.cells)) if notebook else []
    # The title and question open the page; the findings move up to follow them.
    lead = cells.pop(0).source if cells and cells[0].cell_type == "markdown" else f"# {record.notebook}"
    for cell in cells:  # the findings open the page
        if cell.cell_type == "code":
            cell.outputs = [
                each for each in cell.outputs if f'"{FINDINGS_CLASS}"' not in each.get("data", {}).get("text/html", "")
            ]
    cells = [cell for cell in cells if "set-up" not in cell.metadata.get("tags", [])]  # parameters close the page
    return TEMPLATES.get_template("report.html").render(
        record=record,
        lead=lead,
        cells=_without_empty_sections(cells),
        files={
            stem: list(names)
            for stem, names in itertools.groupby(data_files(files), lambda name: name.rpartition(".")[0])
        },
        **extras,
        markdown=lambda text: Markup(markdown2html(text)),
    )


def _without_empty_sections(cells: list[Any]) -> list[Any]:
    """A section whose code showed nothing has nothing to say about this run."""
    sections: list[list[Any]] = [[]]
    for cell in cells:
        sections += [[]] * (cell.cell_type == "markdown" and cell.source.startswith("## "))
        sections[-1].append(cell)

    def closes(cell: Any) -> bool:
        return "run.finish(" in cell.source  # what it shows is about the whole run

    def is_empty(section: list[Any]) -> bool:
        code = [cell for cell in section if cell.cell_type == "code" and not closes(cell)]
        could_show = any(re.search(r"run\.(plot|show)|^widgets\.", cell.source) for cell in code)
        return could_show and all(not cell.outputs or cell.source.startswith("widgets.") for cell in code)

    return [cell for section in sections for cell in section if closes(cell) or not is_empty(section)]


def index_entries(outputs: Path) -> list[Entry]:
    """The runs under a folder, newest first. One whose record cannot be read is left out."""
    entries = []
    for folder in find_runs(outputs):
        with contextlib.suppress(InputError):
            entries.append(Entry(folder, folder.relative_to(outputs).as_posix(), current_record(folder)))
    return sorted(entries, key=lambda entry: entry.record.started, reverse=True)


def index_html(entries: Sequence[Entry]) -> str:
    """Each study's newest complete run as a card, over a table of all runs."""
    newest = {entry.record.notebook: entry for entry in reversed(entries) if entry.record.status == "complete"}
    cards = [newest[name] for name in NOTEBOOKS if name in newest]
    return TEMPLATES.get_template("index.html").render(usual=INTERVALS_HOLD, cards=cards, entries=entries)


def write_index(outputs: Path) -> Path:
    with Folder(outputs, "index").replacing() as draft:
        (draft / INDEX).write_text(index_html(index_entries(outputs)), "utf-8")
    return outputs / INDEX


def refresh_index(run: Path) -> None:
    if outputs := [folder for folder in run.absolute().parents[:2] if folder.name == OUTPUTS.name]:
        try:
            write_index(outputs[0])
        except InputError as error:  # the run itself is whole
            print(f"The index of runs is not written: {error}")
