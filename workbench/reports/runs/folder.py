"""Opens and locks a run folder, unless it holds another run."""

import contextlib
import datetime
import hashlib
import json
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock

from workbench.common import host
from workbench.common.errors import InputError
from workbench.common.files import slug
from workbench.reports.parameters.declarations import RESUMABLE, Common
from workbench.reports.runs.record import (
    LOCK,
    NOTEBOOK,
    OUTPUTS,
    RECORD,
    REPORT,
    RunRecord,
    current_record,
    read_record,
    run_files,
    subject,
    write_record,
)

LOCK_WAIT_SECONDS = 4  # the kernel of a killed run takes a moment to notice and exit


def new_folder(notebook: str, parameters: Common) -> Path:
    name = slug(notebook, subject(parameters.model_dump()).partition(", ")[0], parameters.tag)
    return OUTPUTS / f"{datetime.datetime.now():%Y%m%d-%H%M%S}-{name}-{uuid.uuid4().hex[:4]}"


def check_folder(folder: Path, notebook: str, parameters: Common) -> None:
    """Refuse a folder that holds anything but an earlier attempt at the same run."""
    if folder.is_file():
        raise InputError(f"out: {folder} is a file")
    if not (folder / RECORD).exists():
        # papermill creates its own output notebook before the first cell runs.
        if folder.exists() and any(
            not entry.name.startswith(".") and entry.suffix != ".ipynb" for entry in folder.iterdir()
        ):
            raise InputError(f"out: {folder} is not empty and is not a run folder")
    else:
        _require_same_run(folder, notebook, parameters)
    # These two are written last, and a refusal should come before the work.
    run_files(folder).require_free([REPORT] if _is_papermills(folder / NOTEBOOK) else [REPORT, NOTEBOOK])


def _is_papermills(path: Path) -> bool:
    """Whether papermill is writing its output there, as it does when told to."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        about = json.loads(path.read_bytes())["metadata"]["papermill"]
        return about["end_time"] is None and path.samefile(about["output_path"])
    return False


def _require_same_run(folder: Path, notebook: str, parameters: Common) -> None:
    earlier = read_record(folder)
    if earlier.notebook != notebook:
        raise InputError(f"out: {folder} holds a run of {earlier.notebook}, not of {notebook}")
    before = type(parameters)().model_dump() | earlier.parameters
    now = parameters.model_dump(exclude=RESUMABLE)
    if changed := [
        f"{name} was {before[name]!r}, now {value!r}" for name, value in now.items() if before[name] != value
    ]:
        raise InputError(f"out: {folder} holds a run with other parameters ({'; '.join(changed)}); use a new folder")
    if earlier.model_files and (files := model_files(parameters)) and files != earlier.model_files:
        raise InputError(
            f"out: {subject(now)} has changed since the run in {folder}; "
            "use a new folder, and pass this one as `records`"
        )


def unfinished_run(notebook: str, parameters: Common) -> Path | None:
    """The newest run of these parameters under outputs/, if it stopped before its end."""
    same = {}
    for folder in OUTPUTS.glob(f"*-{slug(notebook)}-*"):
        with contextlib.suppress(InputError):
            record = current_record(folder)
            check_folder(folder, notebook, parameters)
            same[record.started, folder] = record.status
    return max(same)[1] if same and same[max(same)] in ("interrupted", "failed") else None


def model_files(parameters: Common) -> list[str]:
    named = getattr(parameters, "model", None)
    paths = [Path(str(name)).expanduser() for name in (named if isinstance(named, list) else [named])]
    digests = []
    for path in (each for model in paths if model.is_file() for each in (model, *_external_weights(model))):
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
    except DecodeError:  # loading the model says so
        return []
    beside = {path.parent / entry.value for each in tensors for entry in each.external_data if entry.key == "location"}
    return sorted(filter(Path.is_file, beside))


class RunFolder:
    """An open run. It holds the folder's lock until `close`. A finished run there stands until a status is set."""

    def __init__(self, notebook: str, parameters: Common) -> None:
        self.path = Path(parameters.out or new_folder(notebook, parameters)).expanduser().resolve()
        check_folder(self.path, notebook, parameters)
        self._lock = filelock.FileLock(self.path / LOCK, timeout=LOCK_WAIT_SECONDS)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise InputError(f"out: {self.path} is in use by another run") from None
        except OSError as error:
            raise InputError(f"out: cannot write to {self.path}: {error.strerror}") from error
        check_folder(self.path, notebook, parameters)  # another run may have used it while this one waited
        earlier = read_record(self.path) if (self.path / RECORD).exists() else None
        self.finished = earlier if earlier and earlier.status == "complete" else None
        machine, others = host.machine(), list(earlier.earlier_machines if earlier else [])
        self.has_moved = False  # to another machine, since its last attempt
        if earlier and not getattr(parameters, "rpc_key", None):
            self.has_moved = any(machine.get(fact, value) != value for fact, value in earlier.machine.items())
            others += [earlier.machine] * self.has_moved
        self.record = RunRecord(
            notebook=notebook,
            started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            parameters=parameters.model_dump(exclude={"out"}),
            versions=host.versions(),
            machine=machine,
            earlier_machines=others,
            # A file that is missing for now must not erase what the run was made from.
            model_files=(earlier and earlier.model_files) or model_files(parameters),
        )
        self.files = run_files(self.path)
        self.files.open()
        for name in [RECORD, *[NOTEBOOK] * _is_papermills(self.path / NOTEBOOK)]:
            self.files.adopt(name)
        self.update({})

    def update(self, fields: Mapping[str, Any]) -> None:
        self.record = self.record.model_copy(update=fields)
        self.finished = None if "status" in fields else self.finished
        if not self.finished:
            write_record(self.path, self.record)

    def move(self, path: Path) -> None:
        self.files.close()
        self.path = self.path.rename(path)
        self.files = run_files(self.path)
        self.files.open()

    def close(self) -> None:
        self.files.close()
        self._lock.release()
