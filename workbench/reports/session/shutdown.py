"""An IPython extension that lets a kernel end without logging a fault. Two of ipykernel's last steps are races."""

import atexit
import signal
import threading
from typing import Any

WAIT_SECONDS = 2


def load_ipython_extension(shell: Any) -> None:
    kernel = shell.kernel

    def on_kernel_info(*message: Any) -> Any:
        """Papermill's last request. It interrupts the kernel on the reply, which may be before the handler ends."""
        if threading.current_thread() is threading.main_thread():  # a subshell may not set handlers
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        return kernel.kernel_info_request(*message)

    def stop_control_thread() -> None:
        """It may still be answering the request to exit, over sockets that ipykernel is about to close."""
        kernel.control_thread.stop()
        kernel.control_thread.join(WAIT_SECONDS)

    kernel.shell_handlers["kernel_info_request"] = on_kernel_info
    atexit.register(stop_control_thread)  # registered after ipykernel's own, so it runs before them
