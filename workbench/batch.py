"""Runs a notebook through papermill, and turns how it ended into an exit status."""

import concurrent.futures
import contextlib
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from workbench.errors import InputError, RunError, first_line
from workbench.parameters import NOTEBOOKS, nearest, validated
from workbench.runs import OUTPUTS, RECORD, check_folder, in_use, new_folder, read_record, write_record
from workbench.shipped import notebook_path

GRACE_SECONDS = 15


def run_notebook(name: str, values: Mapping[str, Any]) -> Path:
    """Returns the complete run's folder, or raises InputError, RunError or KeyboardInterrupt."""
    notebook = Path(name).stem
    if notebook not in NOTEBOOKS:
        raise InputError(f"unknown notebook {name!r}; the nearest is {nearest(notebook, list(NOTEBOOKS))!r}")
    source = Path(name) if name.endswith(".ipynb") else notebook_path(notebook)
    if not source.is_file():
        raise InputError(f"there is no notebook {source}")
    parameters = validated(NOTEBOOKS[notebook], values)
    folder = Path(parameters.out).expanduser() if parameters.out else new_folder(notebook, parameters)
    check_folder(folder, notebook, parameters)
    try:
        _execute(source, parameters.model_dump(exclude_unset=True) | {"out": str(folder)})
        if read_record(folder).status != "complete":
            raise RunError("the notebook ended before it finished its run")
    except (RunError, KeyboardInterrupt) as error:
        _mark_unfinished(folder, error)
        raise
    return folder


def _execute(source: Path, parameters: dict[str, Any]) -> None:
    import papermill

    # The kernel is this environment's own, even if the user has registered another as `python3`.
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as scratch, concurrent.futures.ThreadPoolExecutor(1) as pool:
        # On the main thread, papermill would answer Ctrl-C by killing the kernel before it can save anything.
        future = pool.submit(
            papermill.execute_notebook,
            _escaped(source),
            _escaped(Path(scratch, "executed.ipynb")),
            parameters,
            progress_bar=False,
            request_save_on_cell_execute=False,
            stdout_file=sys.stdout,
            stderr_file=sys.stderr,
            extra_arguments=["--log-level=ERROR"],
        )
        try:
            future.result()
        except KeyboardInterrupt:
            _interrupt(future)
            raise
        except papermill.PapermillExecutionError as error:
            expected = {"InputError": InputError, "RunError": RunError, "CheckError": RunError}
            if error.ename in expected:
                raise expected[error.ename](error.evalue) from None
            raise RunError(f"{error.ename}: {error.evalue}") from None
        except RuntimeError as error:
            raise RunError(f"the notebook's kernel stopped: {first_line(error)}") from error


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
    from workbench.views import pages

    if (folder / RECORD).exists() and not in_use(folder) and (record := read_record(folder)).status == "running":
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        record = record.model_copy(update={"status": status, "error": first_line(error)})
        pages.write_report(folder, record, None)
        write_record(folder, record)
        if folder.parent.name == OUTPUTS.name:
            pages.write_index(folder.parent)
