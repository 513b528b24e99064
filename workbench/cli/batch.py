"""Runs a notebook through papermill, and reports how it ended."""

import concurrent.futures
import contextlib
import logging
import os
import re
import signal
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock

from workbench.common import errors
from workbench.common.errors import InputError, NoDeviceError, RunError, UndecidedError, first_line
from workbench.common.files import cache_folder, slug
from workbench.common.shipped import notebook_path
from workbench.common.validation import validated
from workbench.lab.devices.options import Devices
from workbench.lab.devices.tracker import Tracker
from workbench.reports.parameters.declarations import Common
from workbench.reports.parameters.notebooks import (
    OWN,
    command_for,
    declarations_of,
    own_declarations,
    own_defaults,
    read_notebook,
)
from workbench.reports.runs.folder import RunFolder, check_folder, folder_for, mark_unfinished
from workbench.reports.runs.record import NOTEBOOK, REPORT, read_record
from workbench.reports.session.jupyter_internals import kernel_arguments, signal_kernels

GRACE_SECONDS = 15


def find_notebook(name: str) -> tuple[Path, str, type[Common]]:
    """Return a notebook's file, its study and its parameters. A user's notebook names a study in its `Run(...)`."""
    if not name.endswith(".ipynb"):
        return notebook_path(name), name, declarations_of(name)
    source = Path(name)
    code = "\n".join(cell["source"] for cell in read_notebook(source)["cells"] if cell["cell_type"] == "code")
    if found := re.search(r"""\bRun\(\s*["'](\w+)["']""", code):
        return source, found[1], declarations_of(found[1])
    return source, OWN, own_declarations(source)


def run_notebook(name: str, values: Mapping[str, Any]) -> Path:
    """Return the complete run's folder, or raise InputError, RunError or KeyboardInterrupt."""
    source, study, declared = find_notebook(name)
    parameters = validated(declared, values)
    folder = folder_for(study, parameters)
    check_folder(folder, study, parameters)
    _kernel_of(source)  # a refusal should leave no folder
    if isinstance(parameters, Devices) and parameters.rpc_key:  # before the seconds that a kernel takes to start
        Tracker(parameters.rpc_host, parameters.rpc_port).require(parameters.rpc_key)
    try:
        if study == OWN:
            _run_own(source, parameters, folder)
        else:
            _execute(source, parameters.model_dump(exclude_unset=True) | {"out": str(folder.absolute())})
        if read_record(folder).status != "complete":
            raise RunError("the notebook ended before it finished its run")
    except (RunError, KeyboardInterrupt) as error:
        mark_unfinished(folder, error)
        raise
    return folder


def device_lock(values: Mapping[str, Any]) -> filelock.AcquireReturnProxy:
    """Make two sweeps of this machine take turns on a device."""
    name = slug("rpc", str(values["rpc_key"])) if values.get("rpc_key") else "host"
    lock = filelock.FileLock(cache_folder() / "locks" / name)
    try:
        return lock.acquire(timeout=0)
    except filelock.Timeout:
        print("Waiting for another sweep on this device", flush=True)
        return lock.acquire()


def _run_own(source: Path, parameters: Common, path: Path) -> None:
    """Give a run folder and a report to a notebook that does not call `workbench.Run`."""
    given = parameters.model_dump(exclude_unset=True) | {"out": str(path)}
    with contextlib.closing(RunFolder(OWN, parameters, path)) as folder, tempfile.TemporaryDirectory() as scratch:
        executed = Path(scratch, NOTEBOOK)
        folder.update({"command": command_for(source, parameters)})
        try:
            notebook = _execute(source, {name: given[name] for name in given if name in own_defaults(source)}, executed)
        finally:
            if executed.exists():  # it shows where a failed run stopped
                folder.files.write({NOTEBOOK: executed.read_bytes()})
        folder.write_outcome(notebook, "complete")
    print(f"Report: {folder.path / REPORT}")


def _execute(source: Path, parameters: dict[str, Any], output: Path | None = None) -> Any:
    """Return the executed notebook. It is also saved as `output`, even if a cell fails."""
    import nbformat
    import papermill
    from traitlets.config import Config

    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as sockets,  # TMPDIR may be longer than a socket's path can be
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        # On the main thread, papermill would answer Ctrl-C by killing the kernel before it can save anything.
        future = pool.submit(
            papermill.execute_notebook,
            nbformat.from_dict(read_notebook(source)),
            str(output).replace("{", "{{").replace("}", "}}") if output else None,  # papermill formats its paths
            parameters,
            **_kernel_of(source),
            progress_bar=False,
            request_save_on_cell_execute=False,
            stdout_file=sys.stdout,
            stderr_file=sys.stderr,
            # A TCP port is chosen seconds before the kernel binds it, and is sometimes taken by then.
            config=Config(KernelManager={"transport": "ipc", "ip": f"{sockets}/kernel"}),
        )
        try:
            return future.result()
        except KeyboardInterrupt:
            _interrupt(future)
            raise
        except papermill.PapermillExecutionError as error:
            kind = getattr(errors, error.ename, None)
            if kind in (InputError, NoDeviceError):
                raise InputError(error.evalue) from None
            if kind is UndecidedError:
                raise UndecidedError(error.evalue) from None
            raise RunError(error.evalue if kind else f"{error.ename}: {error.evalue}") from None
        except RuntimeError as error:
            raise RunError(f"the notebook's kernel stopped: {first_line(error)}") from error


def _kernel_of(source: Path) -> dict[str, Any]:
    """Return papermill's arguments for the kernel. A Python notebook whose kernel is missing runs in ours."""
    from jupyter_client.kernelspec import NATIVE_KERNEL_NAME, KernelSpecManager

    # `python3` is this environment's kernel, even if the user has registered another under that name.
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"
    metadata = read_notebook(source)["metadata"]
    named, manager = metadata.get("kernelspec", {}), KernelSpecManager()
    name = str(named.get("name")).lower()
    if name not in manager.find_kernel_specs():
        language = named.get("language") or metadata.get("language_info", {}).get("name") or "python"
        if not language.lower().startswith("python"):
            raise InputError(f"{source} is written in {language}, for the kernel {name!r}; install that kernel first")
        name = NATIVE_KERNEL_NAME
    language = manager.get_kernel_spec(name).language
    arguments = kernel_arguments(source) if language == "python" else []
    return {"kernel_name": name, "language": language, "extra_arguments": arguments}


def _interrupt(future: concurrent.futures.Future[Any]) -> None:
    for number in (signal.SIGINT, signal.SIGKILL, signal.SIGKILL):
        signal_kernels(number)
        with contextlib.suppress(KeyboardInterrupt):  # a second Ctrl-C skips the wait
            if concurrent.futures.wait([future], GRACE_SECONDS).done:
                return
