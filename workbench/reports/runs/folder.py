"""A run folder from start to end: which run may use it, its lock, its outcome, and copies of a finished run."""

import contextlib
import datetime
import filecmp
import json
import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from workbench.common import host
from workbench.common.errors import InputError, first_line
from workbench.common.files import slug
from workbench.common.folders import Folder
from workbench.reports.pages import pages
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import RESUMABLE, Common
from workbench.reports.runs import record as records
from workbench.reports.runs.record import LOCK, NARROW, NOTEBOOK, OUTPUTS, RECORD, REPORT, RunRecord, run_files
from workbench.reports.session.jupyter_internals import is_papermill_output

LOCK_WAIT_SECONDS = 4  # the kernel of a killed run takes a moment to notice and exit


def folder_for(notebook: str, parameters: Common) -> Path:
    """Return the folder that `out` names, or else a new name under outputs/."""
    if parameters.out:
        return Path(parameters.out).expanduser()
    name = slug(notebook, records.subject(parameters.model_dump()).partition(", ")[0], parameters.tag)
    return OUTPUTS / f"{datetime.datetime.now():%Y%m%d-%H%M%S}-{name}-{uuid.uuid4().hex[:4]}"


def check_folder(folder: Path, notebook: str, parameters: Common) -> RunRecord | None:
    """Refuse a folder that holds anything but an earlier attempt at the same run. Returns that attempt's record."""
    if folder.is_file():
        raise InputError(f"out: {folder} is a file")
    if earlier := records.stored_record(folder):
        _require_same_run(folder, earlier, notebook, parameters)
    elif any(entry.suffix != ".ipynb" for entry in folder.glob("[!.]*")):  # papermill writes its notebook first
        raise InputError(f"out: {folder} is not empty and is not a run folder")
    # These two are written last, and a refusal should come before the work.
    run_files(folder).require_free([REPORT] if is_papermill_output(folder / NOTEBOOK) else [REPORT, NOTEBOOK])
    return earlier


def _require_same_run(folder: Path, earlier: RunRecord, notebook: str, parameters: Common) -> None:
    if earlier.notebook != notebook:
        raise InputError(f"out: {folder} holds a run of {earlier.notebook}, not of {notebook}")
    before, now = type(parameters)().model_dump() | earlier.parameters, parameters.model_dump(exclude=RESUMABLE)
    changed = [f"{name} was {before[name]!r}, now {value!r}" for name, value in now.items() if before[name] != value]
    if changed:
        raise InputError(f"out: {folder} holds a run with other parameters ({'; '.join(changed)}); use a new folder")
    if earlier.model_files and records.model_digests(now) not in ([], earlier.model_files):
        advice = "use a new folder, and pass this one as `records`"
        raise InputError(f"out: {records.subject(now)} has changed since the run in {folder}; {advice}")


def unfinished_run(notebook: str, parameters: Common) -> Path | None:
    """Return the newest run of these parameters under outputs/, if it stopped before its end."""
    runs = records.readable_records(OUTPUTS.glob(f"*-{slug(notebook)}-*"))
    for folder in sorted(runs, key=lambda folder: (runs[folder].started, folder), reverse=True):
        with contextlib.suppress(InputError):
            check_folder(folder, notebook, parameters)
            return folder if runs[folder].status in ("interrupted", "failed") else None
    return None


class RunFolder:
    """An open run, which holds its folder's lock until `close`.

    While the folder holds a complete run, `finished` is that run's record, and run.json stays as it is. With
    `keep_finished`, that run is replaced only by another complete one.
    """

    def __init__(
        self, notebook: str, parameters: Common, path: Path | None = None, keep_finished: bool = False
    ) -> None:
        self.path = (path or folder_for(notebook, parameters)).resolve()
        self._parameters, self._keep_finished = parameters, keep_finished
        self._replaced: RunFolder | None = None  # the finished run whose name this one takes when it completes
        check_folder(self.path, notebook, parameters)
        self._lock = filelock.FileLock(self.path / LOCK, timeout=LOCK_WAIT_SECONDS)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise InputError(f"out: {self.path} is in use by another run") from None
        except OSError as error:
            raise InputError(f"out: cannot write to {self.path}: {error.strerror}") from error
        earlier = check_folder(self.path, notebook, parameters)  # another run may have used it while this one waited
        self.finished = earlier if earlier and earlier.status == "complete" else None
        values, machine = parameters.model_dump(exclude={"out"}), host.machine()
        before = earlier.machine if earlier and not values.get("rpc_key") else {}
        self.has_moved = any(machine.get(fact, value) != value for fact, value in before.items())
        self.record = RunRecord(
            notebook=notebook,
            started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            parameters=values,
            versions=host.versions(),
            machine=machine,
            earlier_machines=(earlier.earlier_machines if earlier else []) + ([before] if self.has_moved else []),
            # A file that is missing for now must not erase what the run was made from.
            model_files=earlier.model_files if earlier and earlier.model_files else records.model_digests(values),
        )
        self.is_closed, self.files = False, run_files(self.path)
        self.files.open()
        self.files.adopt(RECORD)
        if is_papermill_output(self.path / NOTEBOOK):
            self.files.adopt(NOTEBOOK)
        self.update({})

    def update(self, fields: Mapping[str, Any]) -> None:
        """Change the record. It is saved unless the run is finished."""
        self.record = self.record.model_copy(update=fields)
        if not self.finished:
            records.write_record(self.path, self.record)

    def writable(self) -> "RunFolder":
        """Return the folder that new results go to: this one, or a copy if its finished run must stay."""
        if self.finished and self.is_closed:
            name = folder_for(self.record.notebook, self._parameters.model_copy(update={"out": None})).name
            return self._copy(name)
        if self.finished and self._keep_finished:
            copy = self._copy(f"{self.path.name}-unfinished")
            copy._replaced = self
            return copy
        if self.finished or self.record.status != "running":
            self.finished = None
            self.update({"status": "running", "error": None})
        return self

    def write_outcome(self, notebook: Mapping[str, Any], status: str, **fields: Any) -> None:
        """Write the notebook, the report and the record of a run that has ended with this status."""
        self.files.write({NOTEBOOK: json.dumps(notebook, indent=1)})
        record = self.record.model_copy(update={"status": status, **fields})
        _write_report_and_record(self.files, record, notebook)
        self.record, self.finished = record, record if status == "complete" else None

    def complete(self, notebook: Mapping[str, Any], findings: Sequence[str], figures: Sequence[str]) -> None:
        _share_weights(self.path)
        drawn = {name.removeprefix(NARROW).removesuffix(".png") for name in self.files.listed if NARROW in name}
        for name in drawn - set(figures):  # these show an earlier attempt's results
            self.files.remove(records.figure_files(name))
        caveats = [str(each) for each in findings if isinstance(each, Caveat)]
        texts = list(map(str, findings))
        self.write_outcome(notebook, "complete", error=None, findings=texts, caveats=caveats, figures=list(figures))
        if old := self._replaced:
            aside = old.path.rename(old.path.with_name(f"{old.path.name}-{uuid.uuid4().hex[:4]}"))
            self.files.close()
            self.path, self.files = self.path.rename(old.path), run_files(old.path)
            pages.refresh_index(self.path)
            print(f"The run that was there before is now in {aside}.")

    def close(self) -> None:
        if self._replaced:
            self._replaced.close()
        if self.finished and not self.is_closed:
            self.record = self.finished
        self.files.close()
        self._lock.release()
        self.is_closed = True

    def _copy(self, name: str) -> "RunFolder":
        """Open a run beside this one, with all of its results. One that is there already is resumed."""

        def not_results(folder: str, _: list[str]) -> list[str]:
            return [LOCK, RECORD, REPORT, NOTEBOOK] if Path(folder) == self.path else []

        path = self.path.with_name(name)
        is_new = not (path / RECORD).exists()
        copy = RunFolder(self.record.notebook, self._parameters, path, self._keep_finished)
        if is_new:
            shutil.copytree(self.path, path, ignore=not_results, dirs_exist_ok=True)
            _share_weights(path)
            copy.files.open()  # reads the listing, which was copied too
        copy.update(self.record.model_dump(include={"command", "target", "threads", "inputs", "earlier_machines"}))
        print(f"The finished run in {self.path} stays as it is. New results go to {path}.")
        return copy


def mark_unfinished(folder: Path, error: BaseException) -> None:
    """Record the end of a run whose kernel died before it could do so itself."""
    if (record := records.stored_record(folder)) and record.status == "running" and not records.in_use(folder):
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        record = record.model_copy(update={"status": status, "error": first_line(error)})
        _write_report_and_record(run_files(folder), record, None)


def _write_report_and_record(files: Folder, record: RunRecord, notebook: Mapping[str, Any] | None) -> None:
    outputs = records.outputs_of(files.path)
    index = os.path.relpath(outputs / pages.INDEX, files.path) if outputs else ""
    files.write(
        {REPORT: pages.report_html(filter(files.owns, pages.data_files(files.listed)), record, notebook, index)}
    )
    records.write_record(files.path, record)  # last, so that `complete` means that all else is on disk
    pages.refresh_index(files.path)


def _share_weights(folder: Path) -> None:
    """Hard-link each file of a run's packed weights to an identical one of a run beside it, or in its outputs/."""

    def parts(run: Path) -> list[Path]:
        """Only our own files are shared, because another tool may write into its own in place."""
        exports = (Folder(path, "export") for path in (run / "library", *run.glob("libraries/*")))
        paths = (each.path / name for each in exports for name in each.listed if name.startswith("weights/"))
        return [path for path in paths if not path.is_symlink()]

    outputs, alike = records.outputs_of(folder), defaultdict(list)
    for run in records.find_runs(outputs) if outputs else folder.parent.glob("*"):
        for path in parts(run):
            alike[path.name].append(path)  # a part is named for its content
    for ours in parts(folder):
        for other in alike[ours.name]:
            with contextlib.suppress(OSError):  # the file system may have no links, or the other run may go
                if not ours.samefile(other) and filecmp.cmp(ours, other, shallow=False):
                    link = ours.with_name(".link.tmp")
                    link.unlink(missing_ok=True)
                    link.hardlink_to(other)
                    link.replace(ours)
                    break
