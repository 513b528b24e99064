"""HTML: pieces for notebook cells, a run's self-contained report, and the index over runs."""

import base64
import contextlib
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

from workbench.errors import InputError
from workbench.files import write_atomically
from workbench.runs import RECORD, RunRecord, in_use, read_record

if TYPE_CHECKING:
    import pandas as pd

REPORT = "report.html"
FINDINGS_CLASS = "workbench-findings"
_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("workbench.views"), autoescape=True, trim_blocks=True)


def table_html(table: "pd.DataFrame", rows: int | None = None) -> str:
    def number(value: float) -> str:
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"

    shown = table.head(rows or len(table)).astype(dict.fromkeys(table.select_dtypes("Int64"), float))
    html = shown.to_html(index=False, na_rep="", float_format=number, border=0, escape=True)
    rest = f"<p><small>The first {len(shown)} of {len(table)} rows.</small></p>" if len(shown) < len(table) else ""
    return f'<div style="overflow-x:auto">{html}</div>{rest}'


def code_html(title: str, code: str, folded: bool) -> str:
    body = f'<pre style="max-height:32em;overflow:auto;white-space:pre">{escape(code)}</pre>'
    return f"<details{'' if folded else ' open'}><summary>{escape(title)}</summary>{body}</details>"


def image_html(png: bytes, description: str) -> str:
    source = "data:image/png;base64," + base64.b64encode(png).decode()
    return f'<img src="{source}" alt="{escape(description)}" style="width:100%;max-width:860px">'


def findings_html(findings: Sequence[str]) -> str:
    return f'<ul class="{FINDINGS_CLASS}">' + "".join(f"<li>{escape(finding)}</li>" for finding in findings) + "</ul>"


def write_report(folder: Path, record: RunRecord, notebook: Any) -> None:
    from nbconvert.filters import markdown2html

    cells = list(notebook.cells) if notebook else []
    # The title and question open the page; the findings move up to follow them.
    lead = cells.pop(0).source if cells and cells[0].cell_type == "markdown" else f"# {record.notebook}"
    cells = [
        cell
        for cell in cells
        if not any(
            f'"{FINDINGS_CLASS}"' in output.get("data", {}).get("text/html", "") for output in cell.get("outputs", [])
        )
    ]
    cells = [cell for cell in cells if "set-up" not in cell.metadata.get("tags", [])]  # parameters close the page
    files = sorted(path.name for path in folder.iterdir() if path.suffix in (".csv", ".json", ".ipynb"))
    page = _TEMPLATES.get_template("report.html").render(
        record=record, lead=lead, cells=cells, files=files, markdown=lambda text: Markup(markdown2html(text))
    )
    write_atomically(folder / REPORT, page)


def write_index(outputs: Path) -> Path:
    runs: list[dict[str, Any]] = []
    for path in outputs.glob(f"*/{RECORD}"):
        with contextlib.suppress(InputError):
            record = read_record(path.parent)
            if record.status == "running" and not in_use(path.parent):
                record.status = "interrupted"
            runs.append({"folder": path.parent.name, "record": record, "has_report": (path.parent / REPORT).exists()})
    runs.sort(key=lambda run: run["record"].started, reverse=True)
    write_atomically(outputs / "index.html", _TEMPLATES.get_template("index.html").render(runs=runs))
    return outputs / "index.html"
