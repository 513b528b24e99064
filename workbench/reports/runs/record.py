"""A run's record in run.json, the names of its files, and finding runs."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import filelock
import pydantic

from workbench.common.errors import InputError, as_input_error
from workbench.common.files import slug, write_atomically
from workbench.common.folders import Folder, listing_name
from workbench.reports.parameters.declarations import listed

FORMAT_VERSION = 1
RECORD, LOCK, REPORT, NOTEBOOK = "run.json", ".lock", "report.html", "notebook.ipynb"
BUNDLE = "bundle"  # in place of a notebook's name, for a run of the script in a bundle
NARROW = "figures/narrow/"
# JupyterLab starts a kernel in its notebook's folder.
OUTPUTS = Path("../outputs" if Path.cwd().name == "notebooks" else "outputs")


class RunRecord(pydantic.BaseModel):
    format_version: int = FORMAT_VERSION
    notebook: str
    status: Literal["running", "complete", "failed", "interrupted"] = "running"
    started: str
    parameters: dict[str, Any]
    versions: dict[str, str]
    machine: dict[str, Any]
    model_files: list[str] = []  # the SHA-256 of each file that the models came from
    target: str | None = None
    threads: int | None = None
    command: str = ""  # that makes such a run
    findings: list[str] = []  # the first is the answer to the notebook's question
    figures: list[str] = []  # the main one, and then the others in the order shown
    error: str | None = None
    caveats: list[str] = []  # those of the findings that say how sure the others are
    earlier_machines: list[dict[str, Any]] = []  # where it ran before it was resumed
    inputs: list[str] = []  # the run folders that it read

    def parameters_shown(self) -> list[dict[str, Any]]:
        """Return its own parameters and those of the runs that it read, since its results may show either."""
        return [each.parameters for each in (self, *readable_records(map(Path, self.inputs)).values())]


def read_record(folder: Path) -> RunRecord:
    with as_input_error(f"{folder / RECORD} cannot be read", OSError, ValueError, KeyError, TypeError):
        content = json.loads((folder / RECORD).read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise ValueError(f"it has format {content['format_version']}, from a newer workbench; upgrade to open it")
        return RunRecord.model_validate(content)


def stored_record(folder: Path) -> RunRecord | None:
    """Return the record of an earlier attempt in this folder, if there was one."""
    return read_record(folder) if (folder / RECORD).exists() else None


def is_complete(folder: Path) -> bool:
    return (record := stored_record(folder)) is not None and record.status == "complete"


def write_record(folder: Path, record: RunRecord) -> None:
    write_atomically(folder / RECORD, record.model_dump_json(indent=2) + "\n")


def current_record(folder: Path) -> RunRecord:
    """Read a record, and report a killed run, which still says `running`, as `interrupted`."""
    record = read_record(folder)
    if record.status == "running" and not in_use(folder):
        record.status = "interrupted"
    return record


def in_use(folder: Path) -> bool:
    try:
        with filelock.FileLock(folder / LOCK, timeout=0):
            return False
    except OSError as error:  # a folder that cannot be written cannot be in use by us
        return isinstance(error, filelock.Timeout)


def readable_records(folders: Iterable[Path]) -> dict[Path, RunRecord]:
    """Return the current record of each of these runs. One that cannot be read is left out."""
    records = {}
    for folder in folders:
        with contextlib.suppress(InputError):
            records[folder] = current_record(folder)
    return records


def subject(parameters: Mapping[str, Any]) -> str:
    """Return what a run was about, in a few words."""
    return ", ".join(map(str, listed(parameters.get("model") or parameters.get("operators"))))


def model_digests(parameters: Mapping[str, Any]) -> list[str]:
    """Return the SHA-256 of each model file that these parameters name, and of its external weights."""
    models = [Path(str(name)).expanduser() for name in listed(parameters.get("model"))]
    digests = []
    for path in (each for model in models if model.is_file() for each in (model, *_external_weights(model))):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests


def _external_weights(path: Path) -> list[Path]:
    if path.suffix.lower() != ".onnx":
        return []
    import onnx
    from google.protobuf.message import DecodeError

    try:
        tensors = onnx.load(path, load_external_data=False).graph.initializer
    except DecodeError:  # loading the model reports this
        return []
    beside = {path.parent / entry.value for each in tensors for entry in each.external_data if entry.key == "location"}
    return sorted(filter(Path.is_file, beside))


def figure_files(name: str) -> tuple[str, str, str, str]:
    """Return the names of a figure's picture, its data, its PDF for print and its picture for phones."""
    return f"figures/{name}.png", f"figures/{name}.csv", f"figures/{name}.pdf", f"{NARROW}{name}.png"


def library_of(workload: str, target: str, dtype: str) -> str:
    """Return the folder in which a run of several programs keeps one of them."""
    return f"libraries/{slug(workload, target.partition(' on ')[0], dtype)}"


def run_files(folder: Path) -> Folder:
    files = Folder(folder, "run")
    files.finish_replacing()
    return files


def outputs_of(run: Path) -> Path | None:
    """Return the outputs/ folder that holds this run or its sweep, if there is one."""
    return next((folder for folder in run.absolute().parents[:2] if folder.name == OUTPUTS.name), None)


def find_runs(folder: Path) -> list[Path]:
    """Return the folder if it is a run, or else the runs in it and in its sweeps. A published site is skipped."""
    if (folder / RECORD).exists():
        return [folder]
    found = (path.parent for pattern in ("[!.]*", "[!.]*/[!.]*") for path in folder.glob(f"{pattern}/{RECORD}"))
    return sorted(path for path in found if path.parent == folder or not (path.parent / listing_name("site")).exists())
