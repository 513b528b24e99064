"""A notebook's side of a run: validates its parameters, saves what it shows, and writes the report."""

import ast
import dataclasses
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

import nbformat
from IPython import get_ipython
from IPython.display import HTML, display

from workbench.common.errors import RunError, first_line
from workbench.common.shipped import SOURCE_VARIABLE, notebook_path
from workbench.common.tables import csv_text, read_table
from workbench.common.validation import validated
from workbench.reports.pages import pages
from workbench.reports.pages.certainty import Caveat, caveats
from workbench.reports.pages.redacting import Redactor
from workbench.reports.pages.tables import table_html, table_latex, table_markdown
from workbench.reports.parameters.notebooks import declarations_of
from workbench.reports.parameters.paths import with_full_paths
from workbench.reports.runs.folder import RunFolder, new_folder, unfinished_run
from workbench.reports.runs.record import NOTEBOOK, RECORD, REPORT, parameters_of
from workbench.reports.runs.storage import copy_results, share_weights
from workbench.reports.session.progress import Progress, is_interactive
from workbench.reports.session.transcript import Transcript

if TYPE_CHECKING:
    import pandas as pd

    from workbench.reports.plots.theme import Plot

Figure = TypeVar("Figure", bound=float)


class Run:
    """A notebook's run. It validates the parameters in `namespace`, and opens and locks the run folder.

    A bad parameter, or a folder that holds another run, raises InputError. Once a run is finished, no cell changes
    its results: new ones go to a copy of it, which is a new run.
    """

    _open: "Run | None" = None  # until it is finished
    _latest: "Run | None" = None

    def __init__(self, notebook: str, namespace: Mapping[str, Any]) -> None:
        declared = declarations_of(notebook)
        names = [*declared.model_fields, *_injected_names(namespace)]
        given = validated(declared, {name: namespace[name] for name in names if name in namespace})
        self.parameters: Any = with_full_paths(given) if is_interactive() else given
        self._notebook, shell = notebook, get_ipython()
        # Where cells are run again, even a finished run that `out` names is replaced only by another finished one.
        self._is_live = hasattr(shell, "kernel") and (is_interactive() or Run._latest is not None)
        if earlier := Run._latest:
            earlier._close()
        if resumed := is_interactive() and not given.out and unfinished_run(notebook, self.parameters):
            print(f"Resuming the unfinished run in {resumed}. To start afresh, set `out` to a new folder.")
        self._folder = self._opened(resumed or self.parameters.out)
        self.has_moved = self._folder.has_moved  # whether it began on another machine
        self._replaced: RunFolder | None = None
        self._is_finished, self._progress = False, Progress()
        self._figures: list[str] = []
        self._facts: dict[str, float] = {}
        self._findings: list[str] | None = None
        self._transcript = (
            Transcript(shell, _source(notebook, namespace), self._after_cell) if hasattr(shell, "kernel") else None
        )
        if self._transcript and earlier and earlier._transcript and earlier._notebook == notebook and is_interactive():
            self._transcript.follow(earlier._transcript)
        Run._open = Run._latest = self

    @property
    def folder(self) -> Path:
        return self._folder.path

    @property
    def workspace(self) -> Path:
        """The folder, for whatever is about to write new results into it."""
        if self._transcript:
            self._transcript.has_results = self._transcript.has_new_results = True
        return self._writable()

    def note(self, **fields: Any) -> None:
        """Add to run.json."""
        if self._is_finished:
            self._folder.record = self._folder.record.model_copy(update=fields)  # for a run that may follow
        else:
            self._folder.update(fields)

    def progress(self, text: str) -> None:
        """Name the step that begins. If it takes long, its seconds are counted."""
        if self._transcript:
            self._transcript.ticker.begin(text)
        print(text, flush=True)

    def step(self, text: str, done: int, total: int, plot: "Callable[[], Plot | None] | None" = None) -> None:
        """Progress with the time remaining. In JupyterLab it is a bar, over `plot` as it changes."""
        if self._transcript:
            self._transcript.ticker.begin(text)
        self._progress.update(text, done, total, plot)

    def save(self, name: str, table: "pd.DataFrame") -> None:
        """As CSV, and for a paper as LaTeX and Markdown."""
        if self._write({f"{name}.csv": csv_text(table)}, is_result=True) and "/" not in name:
            forms = {f"{name}.tex": table_latex, f"{name}.md": table_markdown}
            if len(table):
                self._folder.files.write({file: text(table) for file, text in forms.items()})
            else:
                self._folder.files.remove(forms)

    def remove(self, subfolder: str) -> None:
        """Remove what the run wrote under this folder of its own. Any other file there stays."""
        _ = self.workspace  # a finished run goes on in a copy
        files = self._folder.files
        files.remove(name for name in files.listed if name.startswith(f"{subfolder}/"))

    def saved(self, name: str) -> "pd.DataFrame":
        """A table from an earlier attempt at this run; empty if there is none."""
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
        """Rows past `rows` are folded away. `links` gives the run folder that a cell's text stands for."""
        if save_as:
            self.save(save_as, table)
        if not table.empty:
            reports = {
                text: quote(os.path.relpath(path / REPORT, self.folder))
                for text, path in (links or {}).items()
                if (path / REPORT).exists()
            }
            display(HTML(table_html(table, rows, reports)))
        elif if_empty:
            display(HTML(pages.remark_html(if_empty)))

    def show_code(self, title: str, code: str, folded: bool = True) -> None:
        display(HTML(pages.code_html(title, code, folded)))

    def plot(self, name: str, plot: "Plot | None") -> None:
        """Show a figure, and save it with its data and a PDF for print. None, for nothing to show, is passed over."""
        if plot is not None:
            from workbench.reports.plots.print import for_print  # a bad parameter should not wait for matplotlib

            # A figure goes into papers and onto sites as it is drawn.
            record = self._folder.record
            redactor = Redactor([record.parameters, *parameters_of(record.inputs)])
            redactor.figure(plot.figure)
            plot = dataclasses.replace(plot, title=redactor.text(plot.title))
            image, (pdf, narrow), data = plot.png(), for_print(plot), redactor.table(csv_text(plot.data))
            self._figures = [*dict.fromkeys([*self._figures, name])]
            if self._write({f"figures/{name}.png": image, f"figures/{name}.csv": data}, is_result=False):
                self._folder.files.write({f"figures/{name}.pdf": pdf, f"{pages.NARROW}/{name}.png": narrow})
            display(HTML(pages.image_html(image, plot.title, narrow)))

    def fact(self, name: str, value: Figure) -> Figure:
        """Returns a figure for a finding, and keeps it for the table `summary`, where no other table holds it."""
        self.require_latest()
        self._facts[name] = value
        return value

    def finish(self, findings: Sequence[str]) -> None:
        """Show the findings. The report is written, and the run marked complete, when this cell ends.

        It raises RunError if some cells' results are older than a change above them.
        """
        import pandas as pd

        self.require_latest()
        if self._transcript:
            self._transcript.has_findings = True
            if stale := self._transcript.stale_cells():
                raise RunError(f"these cells are older than one above them; run them again first: {'; '.join(stale)}")
        found = [*findings, *caveats(self.saved("results"), self.fact)]
        for other in self._folder.record.earlier_machines[-1:]:
            began = f"This run began on another machine ({other.get('cpu')}), where any earlier trials were timed."
            found.append(Caveat(f"{began} Its results were all measured on this one."))
        display(HTML(pages.findings_html(found)))
        if self._facts:
            display(HTML(pages.remark_html("Other figures in the findings:")))
            self.show(pd.DataFrame(self._facts.items(), columns=["what", "value"], dtype=object), save_as="summary")
        self._findings, self._facts = found, {}
        if not self._transcript:
            self._after_cell(None)

    def _opened(self, folder: str | Path | None) -> RunFolder:
        return RunFolder(self._notebook, self.parameters.model_copy(update={"out": folder and str(folder)}))

    def require_latest(self) -> None:
        """In a kernel, a study of an earlier run must not give its findings to a later one."""
        if self._transcript and Run._latest is not self:
            raise RunError("this belongs to an earlier run of the notebook; run the cells below `workbench.Run` again")

    def _write(self, files: Mapping[str, str | bytes], is_result: bool) -> bool:
        """Whether anything was written. The same contents again are no change, and a new name harms no finished run."""
        self.require_latest()
        if self._transcript:
            self._transcript.has_results = True
        contents = {name: each.encode() if isinstance(each, str) else each for name, each in files.items()}
        present = {name: (self.folder / name).read_bytes() for name in files if (self.folder / name).exists()}
        if present == contents and (self._is_finished or self._folder.finished):
            return False
        if present or not self._is_finished:
            _ = self.workspace if is_result and present != contents else self._writable()
        self._folder.files.write(contents)
        return True

    def _writable(self) -> Path:
        self.require_latest()
        if self._is_finished:
            self._continue_in(self.folder.with_name(new_folder(self._notebook, self.parameters).name))
        elif self._folder.finished and self._is_live:
            self._replaced = self._continue_in(self.folder.with_name(f"{self.folder.name}-unfinished"))
        elif self._folder.finished or self._folder.record.status != "running":
            self._folder.update({"status": "running", "error": None})
        return self.folder

    def _continue_in(self, path: Path) -> RunFolder:
        """Returns the finished run's folder."""
        old, is_new = self._folder, not (path / RECORD).exists()
        self._folder, self._is_finished, Run._open = self._opened(path), False, self
        if is_new:
            copy_results(old.path, path)
            self._folder.files.open()  # the listing came too
        self._folder.update(old.record.model_dump(include={"target", "threads", "inputs", "earlier_machines"}))
        print(f"The finished run in {old.path} stays as it is. New results go to {path}.")
        return old

    def _after_cell(self, error: BaseException | None) -> None:
        self._progress, findings, self._findings = Progress(), self._findings, None
        standing = self._folder.record if self._is_finished else self._folder.finished
        if error is not None and not standing:  # the folder stays locked: the user may mend the cell and go on
            was_interrupted = self._transcript and self._transcript.was_interrupted
            self._publish({"status": "interrupted" if was_interrupted else "failed", "error": first_line(error)})
        elif error is None and findings is not None:
            if not standing or standing.findings != findings:
                self._complete(findings)
            self._folder.close()
            self._is_finished, Run._open = True, None
            if standing and standing.findings == findings:
                self._folder.record = standing
            if self._transcript:
                self._transcript.in_any_order = True
            print(f"Report: {self.folder / REPORT}")

    def _complete(self, findings: list[str]) -> None:
        share_weights(self._writable())
        files = self._folder.files
        drawn = {name.removeprefix(f"{pages.NARROW}/")[:-4] for name in files.listed if name.startswith(pages.NARROW)}
        for name in drawn - set(self._figures):  # it showed an earlier attempt's results
            files.remove([*(f"figures/{name}.{each}" for each in ("png", "csv", "pdf")), f"{pages.NARROW}/{name}.png"])
        fields = {
            "findings": list(map(str, findings)),
            "caveats": [str(each) for each in findings if isinstance(each, Caveat)],
        }
        self._publish(fields | {"status": "complete", "error": None, "figures": self._figures})
        if old := self._replaced:
            aside = old.path.rename(old.path.with_name(f"{old.path.name}-{uuid.uuid4().hex[:4]}"))
            old.close()
            self._folder.move(old.path)
            self._replaced = None
            pages.refresh_index(self.folder)
            print(f"The run that was there before is now in {aside}.")

    def _close(self) -> None:
        try:
            if not (self._is_finished or self._folder.finished) and self._folder.record.status == "running":
                self._publish({"status": "interrupted"})
        finally:
            if self._transcript:
                self._transcript.stop()
            for folder in filter(None, (self._folder, self._replaced)):
                folder.close()
            Run._open = Run._latest = None

    def _publish(self, fields: dict[str, Any]) -> None:
        notebook = (
            self._transcript.notebook(fields["status"] != "complete")
            if self._transcript
            else nbformat.v4.new_notebook()
        )
        self._folder.files.write({NOTEBOOK: nbformat.writes(notebook)})
        pages.write_report(self._folder.files, self._folder.record.model_copy(update=fields), notebook)
        self._folder.update(fields)  # last, so that `complete` vouches for everything else
        pages.refresh_index(self.folder)


def _source(notebook: str, namespace: Mapping[str, Any]) -> Path:
    """The file that is being run, as `workbench run` or JupyterLab names it, or else the shipped notebook."""
    named = Path(os.environ.get(SOURCE_VARIABLE) or namespace.get("__session__") or "")
    found = [path for path in (named, Path(named.name)) if path.suffix == ".ipynb" and path.is_file()]
    return found[0] if found else notebook_path(notebook)


def _injected_names(namespace: Mapping[str, Any]) -> list[str]:
    """What papermill was given. It only warns of a misspelled name, and sets it anyway."""
    cells = [cell for cell in namespace.get("In", []) if cell.startswith("# Parameters\n")]
    statements = ast.parse(cells[-1]).body if cells else []
    return [
        target.id
        for each in statements
        if isinstance(each, ast.Assign)
        for target in each.targets
        if isinstance(target, ast.Name)
    ]
