"""The end of a batch run, where papermill asks for the kernel's details, interrupts it and then has it exit."""

import os
import subprocess
import sys

import nbformat
from helpers import WORKBENCH
from nbformat import v4

TRANSCRIPT = """
import pathlib
from workbench.reports.session.transcript import Transcript

Transcript().start(get_ipython(), pathlib.Path("in.ipynb"), [], lambda error: None)
"""

# Both pauses are where a busy machine may take the core away.
LINGERING = """
import collections, threading, time

kernel = get_ipython().kernel
send = kernel.session.send

def lingering(stream, kind, *more, **named):
    sent = send(stream, kind, *more, **named)
    if kind == "kernel_info_reply":
        time.sleep(0.5)
    return sent

class Events(collections.deque):
    def append(self, event):
        super().append(event)
        if threading.current_thread() is kernel.control_thread:
            time.sleep(0.1)

kernel.session.send, kernel.iopub_thread._events = lingering, Events(kernel.iopub_thread._events)
"""


def run(command, cells, folder, **variables):
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = v4.new_notebook(cells=list(map(v4.new_code_cell, cells)), metadata={"kernelspec": kernel})
    nbformat.write(notebook, folder / "in.ipynb")
    environment = os.environ | {"JUPYTER_PREFER_ENV_PATH": "1"} | variables
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_a_slow_shutdown_under_plain_papermill_is_not_logged_as_a_fault(tmp_path):
    done = run([sys.executable, "-m", "papermill", "in.ipynb", "out.ipynb"], [TRANSCRIPT, LINGERING], tmp_path)
    assert done.returncode == 0, done.stderr
    assert [sign for sign in ("KeyboardInterrupt", "Traceback", "timed out") if sign in done.stderr] == [], done.stderr


def test_a_batch_kernel_ends_quietly_and_needs_no_free_port_or_short_temporary_folder(tmp_path):
    (deep := tmp_path / ("{folder}" * 15)).mkdir()
    cell = "import ipykernel; print('Over', ipykernel.get_connection_info(unpack=True)['transport'])"
    done = run([WORKBENCH, "run", "in.ipynb"], [cell, LINGERING], tmp_path, TMPDIR=str(deep))
    assert (done.returncode, done.stderr) == (0, "")
    assert "Over ipc" in done.stdout
