"""Records the cells that a kernel runs, with their outputs.

A kernel is never told which file its cells came from or go to. With its own record, a run writes the same
notebook and report from JupyterLab, from plain papermill and from the command line.
"""

import base64
import contextlib
import re
import signal
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from workbench.common.errors import RunError, first_line
from workbench.common.progress import PROGRESS_TYPE, Progress, is_interactive
from workbench.reports.parameters.notebooks import read_notebook
from workbench.reports.session import jupyter_internals
from workbench.reports.session.dataflow import Usage, differences, state_of

KEPT_TYPES = ("text/html", "image/png", "text/plain")
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
WIDGET = "application/vnd.jupyter.widget-view+json"
STUDIED = {"schedule", "operators"}  # the tags of cells that define what is studied
FILES = "the run's folder"  # cells read and change it as they do a variable
INTERRUPTED = "Interrupted. What was measured is kept; run this cell again to go on."


@dataclass(eq=False)
class Cell:
    """One execution of a code cell."""

    source: str = ""
    key: str = ""  # the same for each execution of one cell
    tags: list[str] = field(default_factory=list)
    outputs: list[dict[str, Any]] = field(default_factory=list)
    position: float = 0  # in the source notebook
    usage: Usage = field(default_factory=Usage)
    sets: set[str] = field(default_factory=set)  # the variables that it computed or changed
    has_results: bool = False
    has_new_results: bool = False
    has_findings: bool = False
    has_failed: bool = False
    was_interrupted: bool = False
    is_stale: bool = False  # something that it read has changed since

    def node(self) -> dict[str, Any]:
        content = {"source": self.source, "outputs": self.outputs, "execution_count": None}
        return {"cell_type": "code", "metadata": {"tags": self.tags}} | content


class Transcript:
    """The cells of one run. A cell that runs again replaces its earlier execution. It is empty until `start`."""

    def __init__(self) -> None:
        self.current = self._opening = Cell()  # the one that opens the run
        self.in_any_order = is_interactive()  # a batch run goes through its cells once
        self._source: dict[str, Any] = {"cells": [], "metadata": {}}
        self._set_up: list[Cell] = []
        self._cells: list[Cell] = []
        self._position, self._hooks = 0.0, contextlib.ExitStack()

    def start(
        self, shell: Any, source: Path, parameters: Iterable[str], after_cell: Callable[[BaseException | None], None]
    ) -> None:
        """Record the cells of this kernel, from the one that is running, which reads the variables in `parameters`.

        Each cell gets the Markdown cells that stand before it in `source`.
        """
        self._shell, self._after_cell, self._source = shell, after_cell, read_notebook(source)
        self._set_up = [Cell(text, tags=["set-up"]) for text in dict.fromkeys(shell.user_ns["In"][1:-1])]
        self._progress, self._state, self._parameters = Progress(), state_of(shell.user_ns), set(parameters)
        for event, handler in (("pre_run_cell", self._on_cell_start), ("post_run_cell", self._on_cell_end)):
            shell.events.register(event, handler)
            self._hooks.callback(shell.events.unregister, event, handler)
        self._hooks.callback(jupyter_internals.watch_displays(shell, self._on_display))
        self._hooks.callback(jupyter_internals.shorten_tracebacks(shell, self._in_one_line))
        self._hooks.callback(lambda: self._progress.close())
        shell.extension_manager.load_extension(jupyter_internals.__name__)

    def stop(self) -> None:
        self._hooks.close()

    def follow(self, earlier: "Transcript") -> None:
        """Take over an earlier run's cells, whose variables the kernel still holds. Those with results are stale."""
        below = (cell for cell in earlier._cells if cell.position > earlier._opening.position)
        self._cells = [cell for cell in below if self._find(cell) is not None]  # not those deleted since
        for cell in self._cells:
            cell.is_stale |= cell.has_results

    def require_fresh(self) -> None:
        """Raise RunError if a cell above the running one was computed from something that has changed since."""
        above = [cell for cell in self._in_order() if cell.position < self.current.position or cell.has_results]
        stale = [cell for cell in above if cell.is_stale and not cell.has_findings and self._is_needed(cell)]
        if self._opening.is_stale:
            raise RunError("the parameters have changed since this run began; run all cells from `workbench.Run` on")
        if places := ", ".join(dict.fromkeys(map(self._place, stale))):
            raise RunError(f"some results are out of date. First run the cells of these sections again: {places}")

    def notebook(self, with_errors: bool) -> dict[str, Any]:
        """Return the cells that ran as a notebook. It is built by hand, as nbformat takes over a second to import."""
        prose: dict[float, list[Any]] = {}  # by the position of the code that follows
        waiting: list[Any] = []
        for position, node in enumerate(self._source["cells"]):
            if node["cell_type"] == "markdown":
                waiting.append(node)
            else:
                prose[position], waiting = waiting, []
        kept = [cell for cell in self._in_order() if with_errors or not (cell.has_failed or cell.is_stale)]
        opening = [position for position in prose if kept and position < self._opening.position]
        nodes = [node for position in opening for node in prose.pop(position)] + [cell.node() for cell in self._set_up]
        nodes += [node for cell in kept for node in (*prose.pop(cell.position, []), cell.node())]
        cells = [node | {"id": f"cell-{number}"} for number, node in enumerate(nodes)]
        metadata = {"kernelspec": KERNEL | self._source["metadata"].get("kernelspec", {})}
        return {"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}

    def _in_order(self) -> list[Cell]:
        return sorted(self._cells, key=lambda cell: cell.position) if self.in_any_order else self._cells

    def _is_needed(self, cell: Cell) -> bool:
        """A cell that the user only tried out may be gone by now, so it is left out of the report instead."""
        is_read = any(cell.sets & later.usage.reads for later in self._cells if later.position > cell.position)
        return cell.has_results or is_read or (bool(cell.outputs) and self._find(cell) is not None)

    def _place(self, cell: Cell) -> str:
        """Name a cell by the heading above it, or else by its first line."""
        before = self._source["cells"][: int(cell.position) + 1]
        prose = "\n".join(node["source"] for node in before if node["cell_type"] == "markdown")
        headings = re.findall(r"^##+ +(.*)", prose, re.MULTILINE)
        return f"“{headings[-1]}”" if headings else f"`{_first_line(cell.source)}`"

    def _on_cell_start(self, info: Any) -> None:
        def interrupt(*_: Any) -> None:
            self.current.was_interrupted = True  # TVM turns KeyboardInterrupt inside a callback into RuntimeError
            raise KeyboardInterrupt

        self._progress.close()
        self._outdate(self._changes(), -1)  # the form sets variables between cells
        self.current, self._progress = Cell(), Progress()
        self._identify(self.current, info)
        signal.signal(signal.SIGINT, interrupt)  # the kernel puts its own handler back after each cell

    def _in_one_line(self, error: BaseException) -> str | None:
        if self.current.was_interrupted or isinstance(error, KeyboardInterrupt):
            return INTERRUPTED
        return f"RunError: {error}" if isinstance(error, RunError) else None

    def _on_display(self, data: dict[str, Any]) -> None:
        if PROGRESS_TYPE not in data:
            self._progress.begin()  # the step has ended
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
        if cell is self._opening:  # it began before this transcript did
            self._identify(cell, result.info)
            cell.usage.reads |= self._parameters
        cell.has_failed = error is not None
        cell.was_interrupted |= isinstance(error, KeyboardInterrupt)
        if result.result is not None:
            self._keep(self._shell.display_formatter.format(result.result)[0])
        if error is not None:
            about = {"ename": type(error).__name__, "evalue": first_line(error), "traceback": []}
            cell.outputs.append({"output_type": "error"} | about)
        self._add(cell)
        self._after_cell(error)
        self.current = Cell()  # what a widget does between two cells belongs to neither

    def _identify(self, cell: Cell, info: Any) -> None:
        cell.source, cell.key = info.raw_cell, info.cell_id
        cell.usage = Usage(self._shell.transform_cell(cell.source), self._shell.user_ns)
        position = self._find(cell)
        if position is not None:
            cell.tags = sorted(STUDIED.intersection(self._source["cells"][position]["metadata"].get("tags", [])))
        cell.key = cell.key or (str(position) if cell.tags else cell.source)
        cell.position = self._position + 1e-6 if position is None else position
        if earlier := self._earlier(cell):
            cell.position = earlier.position

    def _earlier(self, cell: Cell) -> Cell | None:
        return next((each for each in self._cells if self.in_any_order and each.key == cell.key), None)

    def _add(self, cell: Cell) -> None:
        changed, earlier = self._changes() | cell.usage.stores_into, self._earlier(cell)
        if cell.has_new_results:  # they are in the run's folder, and a study also keeps them inside it
            values = {name: self._shell.user_ns.get(name) for name in cell.usage.calls_methods_of}
            objects = {name for name, each in values.items() if not isinstance(each, ModuleType)}
            changed |= {FILES} | objects - self._opening.sets
        cell.sets = (changed | cell.usage.assigns) - cell.usage.imports
        if earlier:
            self._cells[self._cells.index(earlier)] = cell
            cell.sets |= earlier.sets
        else:
            self._cells.append(cell)
        if cell.has_failed and self.in_any_order:  # its variables may still hold what an earlier version computed
            cell.has_results |= bool(earlier and earlier.has_results)
            cell.is_stale, changed = True, cell.sets
        self._outdate(changed, cell.position)
        self._position = cell.position

    def _changes(self) -> set[str]:
        """Return the variables that have changed since the last call."""
        before, self._state = self._state, state_of(self._shell.user_ns)
        return differences(before, self._state)

    def _outdate(self, changed: set[str], position: float) -> None:
        """Mark the cells below a position that read these variables, and in turn the cells that read theirs."""
        for cell in self._in_order() if self.in_any_order else ():
            if cell.position > position and changed & cell.usage.reads:
                cell.is_stale, changed = True, changed | cell.sets
            elif cell.position > position:
                changed = changed - cell.usage.assigns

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
