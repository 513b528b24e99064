"""The only module that relies on undocumented parts of ipykernel, IPython and papermill.

It is also an IPython extension, which lets a kernel end quickly and without logging a fault.
"""

import ast
import atexit
import contextlib
import gc
import json
import signal
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil

WAIT_SECONDS = 2


def kernel_arguments(notebook: Path) -> list[str]:
    """Return ipykernel's flags for a batch run. They name the notebook in the way that JupyterLab does."""
    name_notebook = f"--IPKernelApp.code_to_run=__session__ = {str(notebook.absolute())!r}"
    return ["--log-level=ERROR", f"--ext={__name__}", name_notebook]


def session_name(namespace: Mapping[str, Any]) -> str:
    """Return the path of the notebook that the kernel runs. Plain papermill gives none."""
    return namespace.get("__session__") or ""


def signal_kernels(number: int) -> None:
    """Send a signal to the kernels that this process has started."""
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "ipykernel_launcher" in child.cmdline():
                child.send_signal(number)


def injected_names(namespace: Mapping[str, Any]) -> list[str]:
    """Return the names that papermill has set. It only warns of a misspelled name, and sets it anyway."""
    cells = [cell for cell in namespace.get("In", []) if cell.startswith("# Parameters\n")]
    statements = ast.parse(cells[-1]).body if cells else []
    return [ast.unparse(each.targets[0]) for each in statements if isinstance(each, ast.Assign)]


def is_papermill_output(path: Path) -> bool:
    """Return whether papermill is writing its executed notebook to this path right now."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        about = json.loads(path.read_bytes())["metadata"]["papermill"]
        return about["end_time"] is None and path.samefile(about["output_path"])
    return False


def watch_displays(shell: Any, on_display: Callable[[dict[str, Any]], None]) -> Callable[[], None]:
    """Call `on_display` with the data of each thing that a cell displays. Returns a function that stops this."""

    def hook(message: dict[str, Any]) -> dict[str, Any]:
        if message["msg_type"] == "display_data":
            on_display(message["content"]["data"])
        return message

    shell.display_pub.register_hook(hook)
    return lambda: shell.display_pub.unregister_hook(hook)


def shorten_tracebacks(shell: Any, line_for: Callable[[BaseException], str | None]) -> Callable[[], None]:
    """Show a line in place of the traceback of each error that has one. Returns a function that stops this."""
    usual = shell._showtraceback

    def show(kind: type, error: BaseException, lines: list[str]) -> None:
        usual(kind, error, [line] if (line := line_for(error)) else lines)

    shell._showtraceback = show
    return lambda: delattr(shell, "_showtraceback")


def load_ipython_extension(shell: Any) -> None:
    """Remove two races from ipykernel's last steps, and needless garbage collections."""
    kernel = shell.kernel

    def on_kernel_info(*message: Any) -> Any:
        """This is papermill's last request. It interrupts the kernel on the reply, maybe before the handler ends."""
        if threading.current_thread() is threading.main_thread():  # a subshell may not set handlers
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        return kernel.kernel_info_request(*message)

    def stop_control_thread() -> None:
        """It may still be answering the request to exit, over sockets that ipykernel is about to close."""
        kernel.control_thread.stop()
        kernel.control_thread.join(WAIT_SECONDS)

    kernel.shell_handlers["kernel_info_request"] = on_kernel_info
    atexit.register(stop_control_thread)  # registered after ipykernel's own, so it runs before them
    # A full collection walks all of PyTorch's and TVM's modules, which costs seconds on import and again on exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
