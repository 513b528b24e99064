"""Records the cells that a kernel runs, with their outputs.

A kernel is never told which file its cells came from or go to. With its own record, a run writes the same
notebook and report from JupyterLab, from plain papermill and from the command line.
"""

import base64
import json
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
from nbformat import v4

from workbench.common.errors import first_line
from workbench.reports.parameters.own_notebooks import read_notebook
from workbench.reports.session import shutdown
from workbench.reports.session.progress import is_interactive
from workbench.reports.session.ticker import Ticker

KEPT_TYPES = ("text/html", "image/png", "text/plain")
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
WIDGET = "application/vnd.jupyter.widget-view+json"
STUDIED = {"schedule", "operators"}  # the tags of cells that define what is studied


@dataclass(eq=False)
class _Cell:
    node: nbformat.NotebookNode
    key: str
    position: float  # in the source notebook
    has_results: bool = False
    has_findings: bool = False
    is_stale: bool = False  # an earlier cell has changed since it ran


class Transcript:
    """A cell that is run again takes the place of its earlier self."""

    def __init__(self, shell: Any, source: Path, after_cell: Callable[[BaseException | None], None]) -> None:
        """`source` lends its prose: each Markdown cell goes before the code that follows it there."""
        self._shell, self._after_cell = shell, after_cell
        self._source = nbformat.reads(json.dumps(read_notebook(source)), as_version=4)
        history = shell.history_manager.input_hist_raw[1:-1]
        self._set_up = [v4.new_code_cell(text, metadata={"tags": ["set-up"]}) for text in dict.fromkeys(history)]
        self._cells: list[_Cell] = []
        self._owed: list[_Cell] = []
        self._outputs: list[Any] = []
        self._position, self.ticker = 0.0, Ticker("Working")
        self.in_any_order = is_interactive()  # a batch run goes through its cells once
        self.was_interrupted = self.has_results = self.has_new_results = self.has_findings = (
            False  # of the current cell
        )
        shell.events.register("pre_run_cell", self._on_cell_start)
        shell.display_pub.register_hook(self._on_display)
        shell.events.register("post_run_cell", self._on_cell_end)
        shell.extension_manager.load_extension(shutdown.__name__)

    def stop(self) -> None:
        self.ticker.close()
        self._shell.events.unregister("pre_run_cell", self._on_cell_start)
        self._shell.display_pub.unregister_hook(self._on_display)
        self._shell.events.unregister("post_run_cell", self._on_cell_end)

    def follow(self, earlier: "Transcript") -> None:
        """The kernel's variables still hold that run's results, until the cells that made them have run again."""
        cells = [*earlier._owed, *(cell for cell in earlier._cells if cell.has_results and not cell.has_findings)]
        self._owed = [cell for cell in cells if self._find(cell.node, cell.key) is not None]  # not those deleted since

    def stale_cells(self) -> list[str]:
        """The first lines of those whose results are older than a change above them."""
        done = {mark for cell in self._cells for mark in (cell.key, self._find(cell.node, cell.key))}
        owed = [cell for cell in self._owed if not done & {cell.key, self._find(cell.node, cell.key)}]
        stale = [cell for cell in self._cells if cell.is_stale and cell.has_results and not cell.has_findings]
        return list(dict.fromkeys(_first_line(cell.node) for cell in (*owed, *stale)))

    def notebook(self, with_errors: bool) -> nbformat.NotebookNode:
        prose, waiting = {}, []
        for position, cell in enumerate(self._source.cells):
            if cell.cell_type == "markdown":
                waiting.append(cell)
            else:
                prose[float(position)], waiting = waiting, []
        ordered = sorted(self._cells, key=lambda cell: cell.position) if self.in_any_order else self._cells
        kept = [
            cell for cell in ordered if with_errors or "error" not in [each.output_type for each in cell.node.outputs]
        ]
        lead = (
            [each for position in list(prose) if position < self._cells[0].position for each in prose.pop(position)]
            if kept
            else []
        )
        cells = [*lead, *self._set_up, *(each for cell in kept for each in [*prose.pop(cell.position, []), cell.node])]
        return v4.new_notebook(
            cells=cells, metadata={"kernelspec": KERNEL | self._source.metadata.get("kernelspec", {})}
        )

    def _on_cell_start(self, _: Any) -> None:
        """TVM turns Ctrl-C inside a callback into a RuntimeError, so the signal itself is noted."""

        def interrupt(*_: Any) -> None:
            self.was_interrupted = True
            raise KeyboardInterrupt

        self.was_interrupted = self.has_results = self.has_new_results = self.has_findings = False
        self.ticker.close()
        self.ticker = Ticker("Working")
        signal.signal(signal.SIGINT, interrupt)  # the kernel puts its own handler back after each cell

    def _on_display(self, message: dict[str, Any]) -> dict[str, Any]:
        if message["msg_type"] == "display_data":
            self._keep(message["content"]["data"])
        return message

    def _keep(self, data: dict[str, Any]) -> None:
        if WIDGET not in data:  # widgets are dead on a static page, so each has a static twin
            kept = {kind: data[kind] for kind in KEPT_TYPES if kind in data}
            encoded = {
                kind: base64.b64encode(value).decode() if isinstance(value, bytes) else value
                for kind, value in kept.items()
            }
            self._outputs.append(v4.new_output("display_data", data=encoded))

    def _on_cell_end(self, result: Any) -> None:
        # A client interrupts a kernel to shut it down, and that would be logged as a fault, or cut a report short.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        self.ticker.close()
        if result.result is not None:
            self._keep(self._shell.display_formatter.format(result.result)[0])
        if (error := result.error_before_exec or result.error_in_exec) is not None:
            self._outputs.append(
                v4.new_output("error", ename=type(error).__name__, evalue=first_line(error), traceback=[])
            )
        self.was_interrupted |= isinstance(error, KeyboardInterrupt)
        self._add(v4.new_code_cell(result.info.raw_cell, outputs=self._outputs), result.info.cell_id)
        self._outputs = []
        self._after_cell(error)

    def _add(self, node: nbformat.NotebookNode, cell_id: str | None) -> None:
        position = self._find(node, cell_id)
        tags = set() if position is None else STUDIED & set(self._source.cells[position].metadata.get("tags", []))
        if "schedule" in tags:
            node.metadata.tags = ["schedule"]  # the thing studied, which the report shows unfolded
        self._position = self._position + 1e-6 if position is None else position
        cell = _Cell(
            node,
            cell_id or (str(position) if tags else node.source),
            self._position,
            self.has_results,
            self.has_findings,
        )
        if earlier := next((each for each in self._cells if self.in_any_order and each.key == cell.key), None):
            self._cells[self._cells.index(earlier)] = cell
            self._position = cell.position = earlier.position
            if self.has_new_results or (tags and node.source != earlier.node.source):
                for later in self._cells:
                    later.is_stale |= later.position > cell.position
        else:
            self._cells.append(cell)

    def _find(self, node: nbformat.NotebookNode, cell_id: str | None) -> int | None:
        """Its position in the source. A cell that was edited is known by its id, or else by its first line."""
        code = {position: cell for position, cell in enumerate(self._source.cells) if cell.cell_type == "code"}
        tests = (
            lambda cell: cell_id and cell.get("id") == cell_id,
            lambda cell: cell.source.strip() == node.source.strip(),
            lambda cell: _first_line(cell) == _first_line(node),
        )
        return next((position for test in tests for position, cell in code.items() if test(cell)), None)


def _first_line(cell: nbformat.NotebookNode) -> str:
    return cell.source.strip().partition("\n")[0]
