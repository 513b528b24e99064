"""Records the cells that a kernel runs, with their outputs.

A kernel is never told which file its cells came from or go to. With its own record, a run writes the same
notebook and report from JupyterLab, from plain papermill and from the command line.
"""

import base64
import contextlib
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.common.errors import first_line
from workbench.common.progress import Progress, is_interactive
from workbench.reports.parameters.notebooks import read_notebook
from workbench.reports.session import jupyter_internals

KEPT_TYPES = ("text/html", "image/png", "text/plain")
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
WIDGET = "application/vnd.jupyter.widget-view+json"
STUDIED = {"schedule", "operators"}  # the tags of cells that define what is studied


@dataclass(eq=False)
class Cell:
    """One execution of a code cell."""

    source: str = ""
    tags: list[str] = field(default_factory=list)
    outputs: list[dict[str, Any]] = field(default_factory=list)
    key: str = ""  # the same for each execution of one cell
    position: float = 0  # in the source notebook
    has_results: bool = False
    has_new_results: bool = False
    has_findings: bool = False
    has_failed: bool = False
    was_interrupted: bool = False
    is_stale: bool = False  # an earlier cell has changed since this one ran

    def node(self) -> dict[str, Any]:
        content = {"source": self.source, "outputs": self.outputs, "execution_count": None}
        return {"cell_type": "code", "metadata": {"tags": self.tags}} | content


class Transcript:
    """The cells of one run. A cell that runs again replaces its earlier execution. It is empty until `start`."""

    def __init__(self) -> None:
        self.current = Cell()
        self.in_any_order = is_interactive()  # a batch run goes through its cells once
        self._source: dict[str, Any] = {"cells": [], "metadata": {}}
        self._set_up: list[Cell] = []
        self._cells: list[Cell] = []
        self._owed: list[Cell] = []
        self._position, self._hooks = 0.0, contextlib.ExitStack()

    def start(self, shell: Any, source: Path, after_cell: Callable[[BaseException | None], None]) -> None:
        """Record the cells of this kernel. Each gets the Markdown cells that stand before it in `source`."""
        self._shell, self._after_cell, self._source = shell, after_cell, read_notebook(source)
        self._set_up = [Cell(text, ["set-up"]) for text in dict.fromkeys(shell.user_ns["In"][1:-1])]
        self._progress = Progress()
        for event, handler in (("pre_run_cell", self._on_cell_start), ("post_run_cell", self._on_cell_end)):
            shell.events.register(event, handler)
            self._hooks.callback(shell.events.unregister, event, handler)
        self._hooks.callback(jupyter_internals.watch_displays(shell, self._on_display))
        self._hooks.callback(lambda: self._progress.close())
        shell.extension_manager.load_extension(jupyter_internals.__name__)

    def stop(self) -> None:
        self._hooks.close()

    def follow(self, earlier: "Transcript") -> None:
        """Note that the kernel's variables hold an earlier run's results, until their cells have run again."""
        cells = [*earlier._owed, *(cell for cell in earlier._cells if cell.has_results and not cell.has_findings)]
        self._owed = [cell for cell in cells if self._find(cell) is not None]  # not those deleted since

    def stale_cells(self) -> list[str]:
        """Return the first line of each cell whose results are older than a change above it."""
        done = {mark for cell in self._cells for mark in (cell.key, self._find(cell))}
        owed = [cell for cell in self._owed if not done & {cell.key, self._find(cell)}]
        stale = [cell for cell in self._cells if cell.is_stale and cell.has_results and not cell.has_findings]
        return list(dict.fromkeys(_first_line(cell.source) for cell in (*owed, *stale)))

    def notebook(self, with_errors: bool) -> dict[str, Any]:
        """Return the cells that ran as a notebook. It is built by hand, as nbformat takes over a second to import."""
        prose: dict[float, list[Any]] = {}  # by the position of the code that follows
        waiting: list[Any] = []
        for position, node in enumerate(self._source["cells"]):
            if node["cell_type"] == "markdown":
                waiting.append(node)
            else:
                prose[position], waiting = waiting, []
        ordered = sorted(self._cells, key=lambda cell: cell.position) if self.in_any_order else self._cells
        kept = [cell for cell in ordered if with_errors or not cell.has_failed]
        opening = [position for position in prose if kept and position < self._cells[0].position]
        nodes = [node for position in opening for node in prose.pop(position)] + [cell.node() for cell in self._set_up]
        nodes += [node for cell in kept for node in (*prose.pop(cell.position, []), cell.node())]
        cells = [node | {"id": f"cell-{number}"} for number, node in enumerate(nodes)]
        metadata = {"kernelspec": KERNEL | self._source["metadata"].get("kernelspec", {})}
        return {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}

    def _on_cell_start(self, _: Any) -> None:
        def interrupt(*_: Any) -> None:
            self.current.was_interrupted = True  # TVM turns KeyboardInterrupt inside a callback into RuntimeError
            raise KeyboardInterrupt

        self._progress.close()
        self.current, self._progress = Cell(), Progress()
        signal.signal(signal.SIGINT, interrupt)  # the kernel puts its own handler back after each cell

    def _on_display(self, data: dict[str, Any]) -> None:
        self._progress.begin()  # wipes the line of progress, which could not be reached behind this output
        self._keep(data)

    def _keep(self, data: dict[str, Any]) -> None:
        if WIDGET not in data:  # widgets do not work on a static page, so notebooks also show a static form of each
            kept = {kind: data[kind] for kind in KEPT_TYPES if kind in data}
            if isinstance(kept.get("image/png"), bytes):
                kept["image/png"] = base64.b64encode(kept["image/png"]).decode()
            self.current.outputs.append({"output_type": "display_data", "data": kept, "metadata": {}})

    def _on_cell_end(self, result: Any) -> None:
        # A client interrupts a kernel to shut it down, and that would be logged as a fault, or cut a report short.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        self._progress.close()
        cell, error = self.current, result.error_before_exec or result.error_in_exec
        cell.source, cell.key, cell.has_failed = result.info.raw_cell, result.info.cell_id, error is not None
        cell.was_interrupted |= isinstance(error, KeyboardInterrupt)
        if result.result is not None:
            self._keep(self._shell.display_formatter.format(result.result)[0])
        if error is not None:
            about = {"ename": type(error).__name__, "evalue": first_line(error), "traceback": []}
            cell.outputs.append({"output_type": "error"} | about)
        self._add(cell)
        self._after_cell(error)
        self.current = Cell()  # what a widget does between two cells belongs to neither

    def _add(self, cell: Cell) -> None:
        position = self._find(cell)
        if position is not None:
            cell.tags = sorted(STUDIED.intersection(self._source["cells"][position]["metadata"].get("tags", [])))
        cell.key = cell.key or (str(position) if cell.tags else cell.source)
        cell.position = self._position + 1e-6 if position is None else position
        if earlier := next((each for each in self._cells if self.in_any_order and each.key == cell.key), None):
            self._cells[self._cells.index(earlier)] = cell
            cell.position = earlier.position
            if cell.has_new_results or (cell.tags and cell.source != earlier.source):
                for later in self._cells:
                    later.is_stale |= later.position > cell.position
        else:
            self._cells.append(cell)
        self._position = cell.position

    def _find(self, cell: Cell) -> int | None:
        """Return a cell's position in the source. An edited cell is known by its id, or else by its first line."""
        code = {position: node for position, node in enumerate(self._source["cells"]) if node["cell_type"] == "code"}
        tests = (
            lambda node: cell.key and node.get("id") == cell.key,
            lambda node: node["source"].strip() == cell.source.strip(),
            lambda node: _first_line(node["source"]) == _first_line(cell.source),
        )
        return next((position for test in tests for position, node in code.items() if test(node)), None)


def _first_line(source: str) -> str:
    return source.strip().partition("\n")[0]
