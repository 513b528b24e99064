"""Runs a notebook through papermill, and turns how it ended into an exit status."""

import concurrent.futures
import contextlib
import json
import logging
import os
import re
import signal
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from workbench.common import errors
from workbench.common.errors import InputError, NoDeviceError, RunError, first_line
from workbench.common.shipped import SOURCE_VARIABLE, notebook_path
from workbench.common.validation import validated
from workbench.lab.devices.options import Devices
from workbench.lab.devices.rpc.tracker import Tracker
from workbench.reports.parameters.declarations import Common
from workbench.reports.parameters.notebooks import declarations_of
from workbench.reports.parameters.own_notebooks import OWN, own_declarations, own_defaults, read_notebook
from workbench.reports.runs.folder import RunFolder, check_folder, new_folder
from workbench.reports.runs.record import NOTEBOOK, RECORD, REPORT, in_use, read_record, run_files, write_record
from workbench.reports.session import shutdown

GRACE_SECONDS = 15


def find_notebook(name: str) -> tuple[Path, str]:
    """A notebook's file, and the study whose parameters it takes. A user's own names that in its `Run(...)`."""
    if not name.endswith(".ipynb"):
        declarations_of(name)
        return notebook_path(name), name
    code = "\n".join(cell["source"] for cell in read_notebook(Path(name))["cells"] if cell["cell_type"] == "code")
    found = re.search(r"""\bRun\(\s*["'](\w+)["']""", code)
    return Path(name), found[1] if found else OWN


def run_notebook(name: str, values: Mapping[str, Any]) -> Path:
    """Returns the complete run's folder, or raises InputError, RunError or KeyboardInterrupt."""
    source, notebook = find_notebook(name)
    parameters = checked_parameters(source, notebook, values)
    folder = Path(parameters.out).expanduser() if parameters.out else new_folder(notebook, parameters)
    check_folder(folder, notebook, parameters)
    _kernel_of(source)  # a refusal should leave no folder
    if isinstance(parameters, Devices) and parameters.rpc_key:  # before the seconds that a kernel takes to start
        Tracker(parameters.rpc_host, parameters.rpc_port).require(parameters.rpc_key)
    try:
        if notebook == OWN:
            _run_own(source, parameters.model_copy(update={"out": str(folder)}))
        else:
            _execute(source, parameters.model_dump(exclude_unset=True) | {"out": str(folder.absolute())})
        if read_record(folder).status != "complete":
            raise RunError("the notebook ended before it finished its run")
    except (RunError, KeyboardInterrupt) as error:
        _mark_unfinished(folder, error)
        raise
    return folder


def checked_parameters(source: Path, notebook: str, values: Mapping[str, Any]) -> Common:
    return validated(own_declarations(source) if notebook == OWN else declarations_of(notebook), values)


def _run_own(source: Path, parameters: Common) -> None:
    """A notebook that knows nothing of runs still gets a run folder and a report."""
    import nbformat

    from workbench.reports.pages import pages

    with contextlib.closing(RunFolder(OWN, parameters)) as folder, tempfile.TemporaryDirectory() as scratch:
        executed, given = Path(scratch, NOTEBOOK), parameters.model_dump(exclude_unset=True)
        try:
            _execute(source, {name: given[name] for name in given if name in own_defaults(source)}, executed)
        finally:
            if executed.exists():
                folder.files.write({NOTEBOOK: executed.read_bytes()})
        pages.write_report(
            folder.files, folder.record.model_copy(update={"status": "complete"}), nbformat.read(executed, 4)
        )
        folder.update({"status": "complete"})
    pages.refresh_index(folder.path)
    print(f"Report: {folder.path / REPORT}")


def _execute(source: Path, parameters: dict[str, Any], executed: Path | None = None) -> None:
    import papermill
    from traitlets.config import Config

    # The kernel is this environment's own, even if the user has registered another as `python3`.
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    with (
        mock.patch.dict(os.environ, {SOURCE_VARIABLE: str(source.absolute())}),  # for this kernel, and no later one
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryDirectory(dir="/tmp") as sockets,  # TMPDIR may be longer than a socket's path can be
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        # papermill takes only a well-formed notebook in plain UTF-8.
        (copy := Path(scratch, "source.ipynb")).write_text(json.dumps(read_notebook(source)))
        # On the main thread, papermill would answer Ctrl-C by killing the kernel before it can save anything.
        future = pool.submit(
            papermill.execute_notebook,
            _escaped(copy),
            _escaped(executed or Path(scratch, "executed.ipynb")),
            parameters,
            **_kernel_of(source),
            progress_bar=False,
            request_save_on_cell_execute=False,
            stdout_file=sys.stdout,
            stderr_file=sys.stderr,
            extra_arguments=["--log-level=ERROR", f"--ext={shutdown.__name__}"],
            # A TCP port is chosen seconds before the kernel binds it, and is sometimes taken by then.
            config=Config(KernelManager={"transport": "ipc", "ip": f"{sockets}/kernel"}),
        )
        try:
            future.result()
        except KeyboardInterrupt:
            _interrupt(future)
            raise
        except papermill.PapermillExecutionError as error:
            kind = getattr(errors, error.ename, None)
            if kind in (InputError, NoDeviceError):
                raise InputError(error.evalue) from None
            raise RunError(error.evalue if kind else f"{error.ename}: {error.evalue}") from None
        except RuntimeError as error:
            raise RunError(f"the notebook's kernel stopped: {first_line(error)}") from error


def _kernel_of(source: Path) -> dict[str, str]:
    """A Python notebook that names no kernel, or one that this machine lacks, runs in this environment's."""
    from jupyter_client.kernelspec import NATIVE_KERNEL_NAME, KernelSpecManager

    metadata = read_notebook(source)["metadata"]
    named, manager = metadata.get("kernelspec", {}), KernelSpecManager()
    if (name := str(named.get("name")).lower()) in manager.find_kernel_specs():
        return {"kernel_name": name, "language": manager.get_kernel_spec(name).language}
    language = named.get("language") or metadata.get("language_info", {}).get("name") or "python"
    if not language.lower().startswith("python"):
        raise InputError(f"{source} is written in {language}, for the kernel {name!r}; install that kernel first")
    return {"kernel_name": NATIVE_KERNEL_NAME, "language": "python"}


def _escaped(path: Path) -> str:
    return str(path).replace("{", "{{").replace("}", "}}")  # papermill treats paths as templates


def _interrupt(future: concurrent.futures.Future[Any]) -> None:
    for number in (signal.SIGINT, signal.SIGKILL, signal.SIGKILL):
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "ipykernel_launcher" in child.cmdline():
                    child.send_signal(number)
        with contextlib.suppress(KeyboardInterrupt):  # a second Ctrl-C skips the wait
            if concurrent.futures.wait([future], GRACE_SECONDS).done:
                return


def _mark_unfinished(folder: Path, error: BaseException) -> None:
    """For a kernel that died before it could say so itself."""
    from workbench.reports.pages import pages

    if (folder / RECORD).exists() and not in_use(folder) and (record := read_record(folder)).status == "running":
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        record = record.model_copy(update={"status": status, "error": first_line(error)})
        pages.write_report(run_files(folder), record, None)
        write_record(folder, record)
        pages.refresh_index(folder)
