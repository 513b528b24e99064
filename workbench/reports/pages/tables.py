"""A table for a reader: as HTML, LaTeX and Markdown. Markup in a cell is escaped in each."""

import re
from collections.abc import Mapping
from html import escape
from typing import TYPE_CHECKING

from workbench.common.tables import counted, number

if TYPE_CHECKING:
    import pandas as pd

MAX_HTML_ROWS = 2000
_CELL = "padding:.25em .5em;text-align:left"  # JupyterLab does not style tables inside widgets
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row, these two would be read as options of the line break before it
    "*": "{*}",
}


def _cells(table: "pd.DataFrame") -> list[list[str]]:
    """Return the header and the rows as text. A column with nothing in it is left out."""
    blank = table.isna() | table.astype(str).eq("")
    kept = table.columns[~blank.all()] if len(table) else table.columns
    rows = table[kept].astype(object).mask(blank[kept], "").to_numpy().tolist()
    return [
        [number(each) if isinstance(each, float) else " ".join(str(each).split()) for each in row]
        for row in [kept, *rows]
    ]


def _is_number(table: "pd.DataFrame", header: list[str]) -> list[bool]:
    return [name in set(map(str, table.select_dtypes("number"))) for name in header]


def table_html(table: "pd.DataFrame", rows: int | None = None, links: Mapping[str, str] | None = None) -> str:
    """Return HTML with any rows past `rows` folded away. `links` maps a cell's text to an address."""
    header, *body = _cells(table.head(MAX_HTML_ROWS))

    def cell(text: str) -> str:
        width = "white-space:nowrap" if len(text) < 26 else "min-width:13em"
        link = links and links.get(text)
        content = f'<a class="run" href="{escape(link)}">{escape(text)}</a>' if link else escape(text)
        return f'<td style="{_CELL};{width}">{content}</td>'

    def html(part: list[list[str]]) -> str:
        names = "".join(f'<th style="{_CELL}">{escape(name).replace("_", "_<wbr>")}</th>' for name in header)
        lines = "</tr><tr>".join([names, *("".join(map(cell, row)) for row in part)])
        return f'<div style="overflow-x:auto"><table class="dataframe"><tr>{lines}</tr></table></div>'

    note = f"<p><small>The first {len(body):,} of {len(table):,} rows.</small></p>" if len(body) < len(table) else ""
    if rest := body[rows or len(body) :]:
        summary = counted(len(rest), "more row")
        return f"{html(body[:rows])}<details><summary>{summary}</summary>{html(rest)}{note}</details>"
    return html(body) + note


def table_latex(table: "pd.DataFrame") -> str:
    """Return a LaTeX tabular, which needs the booktabs package."""
    cells = _cells(table)
    header, *body = (" & ".join(text.translate(str.maketrans(_LATEX)) for text in row) + r" \\" for row in cells)
    start = r"\begin{tabular}{" + "".join("r" if each else "l" for each in _is_number(table, cells[0])) + "}"
    return "\n".join([start, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


def table_markdown(table: "pd.DataFrame") -> str:
    cells = _cells(table)
    header, *body = ([re.sub(r"[\\`*\[\]<>|$~&]|(?<!\w)_|_(?!\w)", r"\\\g<0>", text) for text in row] for row in cells)
    rule = ["---:" if each else "---" for each in _is_number(table, cells[0])]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *body))
