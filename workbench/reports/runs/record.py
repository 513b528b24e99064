"""A run's record in run.json, and finding runs by it."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import filelock
import pydantic

from workbench.common.errors import InputError, first_line
from workbench.common.files import write_atomically
from workbench.common.folders import Folder, listing_name

FORMAT_VERSION = 1
RECORD, LOCK, REPORT, NOTEBOOK = "run.json", ".lock", "report.html", "notebook.ipynb"
BUNDLE = "bundle"  # in place of a notebook, for a run of the script in a bundle
SITE_MARK = listing_name("site")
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
    findings: list[str] = []
    figures: list[str] = []  # in the order shown
    error: str | None = None
    caveats: list[str] = []  # those of the findings that say how sure the others are
    earlier_machines: list[dict[str, Any]] = []  # where it ran before it was resumed
    inputs: list[str] = []  # the run folders that it read


def read_record(folder: Path) -> RunRecord:
    try:
        content = json.loads((folder / RECORD).read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise InputError(f"it has format {content['format_version']}, from a newer workbench; upgrade to open it")
        return RunRecord.model_validate(content)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / RECORD} cannot be read: {first_line(error)}") from error


def run_files(folder: Path) -> Folder:
    (files := Folder(folder, "run")).finish_replacing()
    return files


def parameters_of(folders: Iterable[str]) -> Iterator[dict[str, Any]]:
    """Those of the runs that are still there to be read."""
    for folder in folders:
        with contextlib.suppress(InputError):
            yield read_record(Path(folder)).parameters


def subject(parameters: Mapping[str, Any]) -> str:
    """What a run was about, in a few words."""
    value = parameters.get("model") or parameters.get("operators") or ""
    return ", ".join(value) if isinstance(value, list) else str(value)


def find_runs(folder: Path) -> list[Path]:
    """The folder if it is a run, or else the runs in it and in its sweeps. A published site inside it holds copies."""
    if (folder / RECORD).exists():
        return [folder]
    found = (path.parent for pattern in ("*", "*/*") for path in folder.glob(f"{pattern}/{RECORD}"))
    visible = (path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))
    return sorted(path for path in visible if path.parent == folder or not (path.parent / SITE_MARK).exists())


def current_record(folder: Path) -> RunRecord:
    """A killed run still says `running`; here it is `interrupted`."""
    record = read_record(folder)
    if record.status == "running" and not in_use(folder):
        record.status = "interrupted"
    return record


def in_use(folder: Path) -> bool:
    try:
        with filelock.FileLock(folder / LOCK, timeout=0):
            return False
    except filelock.Timeout:
        return True
    except OSError:  # a folder that cannot be written cannot be in use by us
        return False


def write_record(folder: Path, record: RunRecord) -> None:
    write_atomically(folder / RECORD, record.model_dump_json(indent=2) + "\n")
