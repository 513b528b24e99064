"""`workbench.Run`: what a notebook calls to validate its parameters, and to show and save its results."""

import dataclasses
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

from IPython import get_ipython
from IPython.display import HTML, display

from workbench.common.errors import RunError, first_line
from workbench.common.progress import Progress, is_interactive
from workbench.common.shipped import notebook_path
from workbench.common.statistics import Interval
from workbench.common.tables import csv_text, read_table
from workbench.common.validation import validated
from workbench.reports.pages import pages
from workbench.reports.pages.certainty import Caveat, caveats
from workbench.reports.pages.redacting import Redactor
from workbench.reports.pages.tables import table_html, table_latex, table_markdown
from workbench.reports.parameters.notebooks import command_for, declarations_of
from workbench.reports.runs.folder import RunFolder, unfinished_run
from workbench.reports.runs.record import REPORT, figure_files
from workbench.reports.session.jupyter_internals import injected_names, session_name
from workbench.reports.session.transcript import FILES, Transcript

if TYPE_CHECKING:
    import pandas as pd

    from workbench.reports.plots.theme import Plot

PLOT_SECONDS = 4  # between two drawings of a live plot
Value = TypeVar("Value")


class Run:
    """A notebook's run. It validates the parameters in `namespace`, and opens and locks the run folder.

    A bad parameter, or a folder that holds another run, raises InputError. Once a run is finished, no cell changes
    its results: new ones go to a copy of it, which is a new run.
    """

    _latest: "Run | None" = None

    def __init__(self, notebook: str, namespace: Mapping[str, Any]) -> None:
        declared = declarations_of(notebook)
        names = [*declared.model_fields, *injected_names(namespace)]
        given = validated(declared, {name: namespace[name] for name in names if name in namespace})
        self.parameters: Any = given.with_full_paths() if is_interactive() else given
        self._in_kernel = hasattr(get_ipython(), "kernel")
        if earlier := Run._latest:
            earlier._close()
        resumed = unfinished_run(notebook, self.parameters) if is_interactive() and not given.out else None
        if resumed:
            print(f"Resuming the unfinished run in {resumed}. To start afresh, set `out` to a new folder.")
        reruns_cells = self._in_kernel and (is_interactive() or earlier is not None)
        self._folder = RunFolder(notebook, self.parameters, resumed, keep_finished=reruns_cells)
        self.has_moved = self._folder.has_moved  # whether it began on another machine
        self._figures: dict[str, bool] = {}  # whether each is the main one
        self._facts: list[tuple[Any, ...]] = []
        self._findings: list[str] | None = None
        self._live_plot: Any = None
        self._transcript, source = Transcript(), _source(notebook, namespace)
        self.note(command=command_for(source, self.parameters))
        if self._in_kernel:
            self._transcript.start(get_ipython(), source, names, self._after_cell)
        if earlier and earlier._folder.record.notebook == notebook and is_interactive():
            self._transcript.follow(earlier._transcript)
        Run._latest = self

    def __repr__(self) -> str:
        record = self._folder.finished or self._folder.record
        return f"<Run of {record.notebook} in {self._folder.path}: {record.status}>"

    @property
    def folder(self) -> Path:
        """The run folder, for reading."""
        self._transcript.current.usage.reads.add(FILES)
        return self._folder.path

    @property
    def workspace(self) -> Path:
        """The run folder, for writing new results. It is never a finished run."""
        return self._for_new_results().path

    def note(self, **fields: Any) -> None:
        """Set these fields of run.json."""
        self._folder.update(fields)

    def progress(self, text: str) -> None:
        """Name the step that begins. If it takes long, its seconds are counted."""
        if Progress.current:
            Progress.current.begin(text)
        print(text, flush=True)

    def step(self, text: str, done: int, total: int, plot: "Callable[[], Plot | None] | None" = None) -> None:
        """Show progress with the time remaining. JupyterLab also redraws `plot` every few seconds."""
        if Progress.current is None:
            return
        if plot and self._live_plot is None and is_interactive():
            import ipywidgets

            self._live_plot, self._redraw_at = ipywidgets.HTML().add_class("live-plot"), 0.0
            display(self._live_plot)
        Progress.current.step(text, done, total)
        if plot and self._live_plot and (done == total or time.monotonic() > self._redraw_at):
            if drawn := plot():
                self._live_plot.value = pages.image_html(drawn.png(), drawn.title)
            self._redraw_at = time.monotonic() + PLOT_SECONDS

    def save(self, name: str, table: "pd.DataFrame") -> None:
        """Save a table as CSV, and for a paper as LaTeX and Markdown."""
        if self._write({f"{name}.csv": csv_text(table).encode()}, is_result=True) and "/" not in name:
            if len(table):
                self._folder.files.write({f"{name}.tex": table_latex(table), f"{name}.md": table_markdown(table)})
            else:
                self._folder.files.remove([f"{name}.tex", f"{name}.md"])

    def remove(self, subfolder: str) -> None:
        """Remove what the run wrote under this folder of its own. Any other file there stays."""
        files = self._for_new_results().files
        files.remove(name for name in files.listed if name.startswith(f"{subfolder}/"))

    def saved(self, name: str) -> "pd.DataFrame":
        """Return a table from an earlier attempt at this run. It is empty if there is none."""
        table = read_table(self.folder / f"{name}.csv")
        self._folder.files.accept_edits(f"{name}.csv")  # the run goes on from them, so they are not lost
        return table

    def show(
        self,
        table: "pd.DataFrame",
        save_as: str | None = None,
        rows: int | None = None,
        if_empty: str = "",
        links: Mapping[str, Path] | None = None,
    ) -> None:
        """Show a table, with any rows past `rows` folded away. `links` maps a cell's text to a run folder."""
        if save_as:
            self.save(save_as, table)
        if not table.empty:
            reports = {text: path / REPORT for text, path in (links or {}).items() if (path / REPORT).exists()}
            addresses = {text: quote(os.path.relpath(path, self._folder.path)) for text, path in reports.items()}
            display(HTML(table_html(table, rows, addresses)))
        elif if_empty:
            display(HTML(pages.remark_html(if_empty)))

    def show_code(self, title: str, code: str, folded: bool = True) -> None:
        display(HTML(pages.code_html(title, code, folded)))

    def plot(self, name: str, plot: "Plot | None", main: bool = False) -> None:
        """Show a figure, and save it with its data and a PDF for print. For None, nothing happens.

        The report and the index open with the first `main` figure, or else with the first of all.
        """
        if plot is None:
            return
        from workbench.reports.plots.print import for_print  # a bad parameter should not wait for matplotlib

        # A figure goes into papers and onto sites as it is drawn, so private names must come out first.
        redactor = Redactor(self._folder.record.parameters_shown())
        redactor.figure(plot.figure)
        plot = dataclasses.replace(plot, title=redactor.text(plot.title))
        image, (pdf, narrow), data = plot.png(), for_print(plot), redactor.table(csv_text(plot.data))
        self._figures[name] = main
        image_file, data_file, pdf_file, narrow_file = figure_files(name)
        if self._write({image_file: image, data_file: data.encode()}, is_result=False):
            self._folder.files.write({pdf_file: pdf, narrow_file: narrow})
        display(HTML(pages.image_html(image, plot.title, narrow, name)))

    def fact(self, name: str, value: Value) -> Value:
        """Return `value`, and add it to the table `summary`. Use it for a finding's number that no table holds."""
        self.require_latest()
        row = (name, value.median, value.low, value.high) if isinstance(value, Interval) else (name, value, None, None)
        self._facts += [] if row in self._facts else [row]
        return value

    def finish(self, findings: Sequence[str]) -> None:
        """Show the findings, of which the first is the answer. The run completes when this cell ends.

        It raises RunError if a result was computed from something that has changed since.
        """
        import pandas as pd

        self.require_latest()
        self._transcript.current.has_findings = True
        self._transcript.require_fresh()
        found = [*findings, *caveats(self.saved("results"), self.fact)]
        if machines := self._folder.record.earlier_machines:
            began = f"This run began on another machine ({machines[-1].get('cpu')}), which timed any earlier trials."
            found.append(Caveat(f"{began} Its results were all measured on this one."))
        display(HTML(pages.findings_html(found)))
        if self._facts:
            self.save(
                "summary", facts := pd.DataFrame(self._facts, columns=["what", "value", "low", "high"], dtype=object)
            )
            display(HTML(pages.facts_html(table_html(facts))))
        self._findings, self._facts = found, []
        if not self._in_kernel:
            self._after_cell(None)

    def require_latest(self) -> None:
        """Raise RunError if the kernel has begun a later run, which must not get this one's results."""
        if self._in_kernel and Run._latest is not self:
            raise RunError("this belongs to an earlier run of the notebook; run the cells below `workbench.Run` again")

    def _for_new_results(self) -> RunFolder:
        self.require_latest()
        self._transcript.current.has_results = self._transcript.current.has_new_results = True
        self._folder = self._folder.writable()
        return self._folder

    def _write(self, files: Mapping[str, bytes], is_result: bool) -> bool:
        """Write these files, unless a finished run has them already. Returns whether they were written."""
        self.require_latest()
        self._transcript.current.has_results = True
        present = {
            name: (self._folder.path / name).read_bytes() for name in files if (self._folder.path / name).exists()
        }
        if present == files and self._folder.finished:
            return False
        if present or not self._folder.is_closed:  # a file with a new name does no harm to a finished run
            self._transcript.current.has_new_results |= is_result and present != files
            self._folder = self._folder.writable()
        self._folder.files.write(files)
        return True

    def _after_cell(self, error: BaseException | None) -> None:
        findings, self._findings, self._live_plot = self._findings, None, None
        finished = self._folder.finished
        if error is not None and not finished:  # the folder stays locked: the user may fix the cell and go on
            status = "interrupted" if self._transcript.current.was_interrupted else "failed"
            self._folder.write_outcome(self._transcript.notebook(with_errors=True), status, error=first_line(error))
        elif error is None and findings is not None:
            if not finished or finished.findings != findings:
                self._folder, figures = (
                    self._folder.writable(),
                    sorted(self._figures, key=lambda name: not self._figures[name]),
                )
                self._folder.complete(self._transcript.notebook(with_errors=False), findings, figures)
            self._folder.close()
            self._transcript.in_any_order = True
            print(f"Report: {self._folder.path / REPORT}")

    def _close(self) -> None:
        try:
            if not self._folder.finished and self._folder.record.status == "running" and self._folder.path.exists():
                self._folder.write_outcome(self._transcript.notebook(with_errors=True), "interrupted")
        finally:
            self._transcript.stop()
            self._folder.close()
            Run._latest = None


def _source(notebook: str, namespace: Mapping[str, Any]) -> Path:
    """Return the file that is being run, or the shipped notebook if the kernel was not told."""
    named = Path(session_name(namespace))
    found = [path for path in (named, Path(named.name)) if path.suffix == ".ipynb" and path.is_file()]
    return found[0] if found else notebook_path(notebook)
