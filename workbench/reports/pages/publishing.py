"""`workbench publish`: runs as a static site."""

import csv
import html
import io
import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import nbformat

from workbench.common.errors import InputError, as_input_error
from workbench.common.files import MODEL_SUFFIXES, slug, write_atomically
from workbench.common.folders import Folder
from workbench.reports.pages import pages
from workbench.reports.pages.redacting import ASSIGNED, KEY, PRIVATE, Redactor
from workbench.reports.parameters.declarations import PATHS, listed
from workbench.reports.parameters.notebooks import NOTEBOOKS
from workbench.reports.parameters.parameter_files import parameters_text
from workbench.reports.runs import record as records
from workbench.reports.runs.record import BUNDLE, NOTEBOOK, RECORD, REPORT, RunRecord

INDEX = f"../{pages.INDEX}"  # as a run's page reaches it


def publish(sources: Sequence[Path], site: Path) -> Path:
    """Write the runs in these folders to `site`, without private names. Returns the site's index."""
    target = Folder(site, "site")
    target.require_ours_or_empty("a published site")
    if missing := [source for source in sources if not source.is_dir()]:
        raise InputError(f"there is no folder {missing[0]}")
    folders = list(dict.fromkeys(folder.resolve() for source in sources for folder in records.find_runs(source)))
    if any(each.resolve().is_relative_to(target.path) for each in (*sources, *folders)):
        raise InputError(f"{site} holds the runs that would be published into it; choose another folder for the site")
    runs = _readable(folders, target)
    if not runs:
        raise InputError(f"there are no runs that can be read in {', '.join(map(str, sources))}")
    redactor = Redactor(each for run in runs for each in run.private_parameters())
    names: dict[Path, str] = {}
    for run in runs:
        name = redactor.text(_page_name(run.folder))
        while name in names.values():
            name += "_"
        names[run.folder] = name
    with target.replacing() as draft:
        published = {draft / names[run.folder]: run.publish(draft, names, redactor) for run in runs}
        write_atomically(draft / pages.INDEX, pages.index_html(draft, published))
        if target.owns(".nojekyll") or not (site / ".nojekyll").exists():
            (draft / ".nojekyll").touch()  # or GitHub Pages hides names that start with an underscore
    return site / pages.INDEX


def _page_name(folder: Path) -> str:
    return slug(*folder.name.split("-")).strip("-") or "run"


def _linking_only_to(files: Container[str], markup: str) -> str:
    return re.sub(r'<a href="([^":#]+)">\w+</a>', lambda link: link[0] if unquote(link[1]) in files else "", markup)


def _readable(folders: Sequence[Path], site: Folder) -> list["_Run"]:
    runs = []
    for folder in folders:
        try:
            runs.append(_Run(folder))
        except InputError as error:
            if site.owns(f"{_page_name(folder)}/{REPORT}"):
                raise InputError(f"{error}. Repair the run or move it away; the site is unchanged") from error
            print(f"Left out: {error}")
    return runs


class _Run:
    """A run to publish. It holds those of its files that are for readers, and that nobody has changed."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.record, files = folder, records.current_record(folder), records.run_files(folder)
        images = [name for name in files.listed if name.startswith("figures/") and name.endswith(".png")]
        names = [name for name in (*pages.data_files(files.listed), *images, REPORT) if (folder / name).exists()]
        self._files = {name: (folder / name).read_bytes() for name in names if files.owns(name)}
        for name in sorted(set(names) - set(self._files)):
            print(f"Left out: {folder / name} has changed since the run wrote it")
        self._report = self._files.pop(REPORT, b"").decode(errors="replace")
        self._files.pop(RECORD, None)
        with as_input_error(f"{folder / NOTEBOOK} cannot be read", ValueError, nbformat.ValidationError):
            text = self._files.pop(NOTEBOOK, b"").decode()
            self._notebook = nbformat.reads(text, as_version=4) if text else None

    def private_parameters(self) -> list[Mapping[str, Any]]:
        """Return the run's parameters, those of the runs that it compared, and those that its cells set."""
        code = "\n".join(cell.source for cell in self._notebook.cells) if self._notebook else ""
        rows = csv.reader(io.StringIO(self._files.get("differences.csv", b"").decode(errors="replace")))
        differing = [{row[1]: value} for row in rows for value in row[2:] if row[1] in PRIVATE]
        assigned = [{name: text or number} for name, text, number in ASSIGNED.findall(code)]
        return [*self.record.parameters_shown(), *differing, *assigned]

    def publish(self, site: Path, names: Mapping[Path, str], redactor: Redactor) -> RunRecord:
        """Write the run's files, and return its redacted record. `names` maps each run to its folder on the site."""
        files, withheld = self._redacted_files(redactor)
        parameters, needs = _to_reproduce(self.record, names)
        study = self.record.notebook
        command = f"workbench run {study if study in NOTEBOOKS else NOTEBOOK} -f parameters.yaml"
        if study == BUNDLE:
            command = "python run.py"
            needs = ["It runs in the folder that `workbench bundle` wrote, which is not here."]
        record = RunRecord.model_validate(redactor.data(self.record.model_dump() | {"command": command}))
        files[RECORD] = record.model_dump_json(indent=2)
        if notebook := self._redacted_notebook(names, redactor, withheld):
            files[NOTEBOOK] = nbformat.writes(notebook)
        # A run that was started again and then killed still holds the notebook of its earlier attempt.
        has_ended = record.status == "complete" or record.error
        if has_ended and self._report and not notebook and not withheld:  # its notebook was edited; its report was not
            report = re.sub(r'(?<=<a class="index" href=")[^"]*', INDEX, self._report)
            report = re.sub(r'(?<=<pre class="command">)[^<]*', command, report)
            files[REPORT] = redactor.text(self._relinked(_linking_only_to(files, report), names), is_data=True)
        else:
            shown = notebook if has_ended else None
            files[REPORT] = pages.report_html(files, record, shown, INDEX, redactor.data(needs))
        files["parameters.yaml"] = parameters_text(redactor.data(parameters))
        for name, content in files.items():
            write_atomically(site / names[self.folder] / name, content)
        return record

    def _redacted_files(self, redactor: Redactor) -> tuple[dict[str, str | bytes], list[str]]:
        """Return the files to publish, and the data URLs of the images that are withheld."""
        texts = {
            name: content.decode(errors="replace")
            for name, content in self._files.items()
            if not name.endswith((".png", ".pdf"))
        }
        files: dict[str, str | bytes] = {name: redactor.file(name, text) for name, text in texts.items()}
        withheld = []
        for name in sorted(self._files.keys() - texts.keys()):
            # A picture cannot be redacted, so it is published only if its data needed no change.
            if files.get(data := f"figures/{Path(name).stem}.csv") == texts.get(data):
                files[name] = self._files[name]
            else:
                print(f"Left out: {self.folder / name} may show an address, a key or a home path; run it again")
                withheld.append(pages.image_source(self._files[name]))
        return files, withheld

    def _redacted_notebook(self, names: Mapping[Path, str], redactor: Redactor, withheld: Sequence[str]) -> Any:
        if not self._notebook:
            return None
        # papermill and widgets keep parameters, paths and data in a notebook's metadata.
        metadata = self._notebook.metadata
        self._notebook.metadata = {name: metadata[name] for name in ("kernelspec", "language_info") if name in metadata}
        for data in (each.get("data", {}) for cell in self._notebook.cells for each in cell.get("outputs", [])):
            if any(image in data.get("text/html", "") for image in withheld):
                data["text/html"] = pages.remark_html("A figure is left out, as it may show private names.")
            elif "text/html" in data:
                data["text/html"] = self._relinked(data["text/html"], names)
        return nbformat.from_dict(redactor.data(self._notebook))

    def _relinked(self, markup: str, names: Mapping[Path, str]) -> str:
        def relinked(link: re.Match[str]) -> str:
            name = names.get((self.folder / unquote(html.unescape(link[1]))).resolve().parent)
            return f'<a class="run" href="../{name}/{REPORT}">{link[2]}</a>' if name else link[2]

        return re.sub(r'<a class="run" href="([^"]*)">(.*?)</a>', relinked, markup)


def _to_reproduce(record: RunRecord, names: Mapping[Path, str]) -> tuple[dict[str, Any], list[str]]:
    """Return the parameters that reproduce a run, and a sentence for each other thing that is needed."""
    defaults = NOTEBOOKS[record.notebook]().model_dump() if record.notebook in NOTEBOOKS else {}
    chosen = {name: value for name, value in record.parameters.items() if defaults.get(name, ...) != value}
    chosen = {name: value for name, value in chosen.items() if name not in PRIVATE}
    if "threads" in defaults and record.threads:  # by default it is whatever the machine has
        chosen["threads"] = record.threads
    files = [each for name in PATHS for each in listed(chosen.get(name))]
    needs = []
    if record.inputs:
        chosen["runs"] = [f"../{names[path]}" if path in names else str(path) for path in map(Path, record.inputs)]
        files = [*chosen.get("logs", []), *(path for path in record.inputs if Path(path) not in names)]
        if baseline := chosen.get("baseline"):
            alike = (
                run
                for path, run in zip(record.inputs, chosen["runs"], strict=True)
                if Path(path).name == Path(baseline).name
            )
            chosen["baseline"] = next(alike, baseline)
        needs += ["It reads other runs from the folders beside this one, so copy the whole site."]
    elif record.notebook == "compare" and not files:
        needs += ["It compares the runs under outputs/, and this report does not say which those were."]
    networks = [name for name in listed(chosen.get("model")) if not name.lower().endswith(MODEL_SUFFIXES)]
    if files := [each for each in files if each not in networks]:
        needs += [f"It also needs these, which are not on this site: {', '.join(files)}."]
    if record.parameters.get(KEY):
        needs += ["It ran on a remote device. Give your own tracker's rpc_host, rpc_port and rpc_key with -p."]
    if defaults:
        needs += [f"If this notebook's code was edited, name {NOTEBOOK} in place of {record.notebook}."]
    return chosen, needs
