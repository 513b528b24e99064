"""Starts workers by forking one process that has already imported TVM, which takes milliseconds in place of seconds.

multiprocessing's own would import the user's main script again in each worker.
"""

import atexit
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from workbench.common.host import physical_cpus, usable_cpus
from workbench.common.workers.serve import fork_worker, reap_worker

# Only an error's first line is reported, so TVM need not collect a backtrace.
SETTINGS = {"OPENBLAS_NUM_THREADS": "1", "TVM_BIND_THREADS": "0", "TVM_TRACEBACK_LIMIT": "0"}
_SERVERS: dict[tuple[int, bool], "ForkServer"] = {}
_STARTING = threading.Lock()


def fork_server(with_torch: bool) -> "ForkServer":
    with _STARTING:
        if (key := (os.getpid(), with_torch)) not in _SERVERS or not _SERVERS[key].is_alive():
            _SERVERS[key] = ForkServer(with_torch)
        return _SERVERS[key]


class ForkServer:
    """The server and its workers end when this process does. If the server has died, the methods raise EOFError."""

    def __init__(self, with_torch: bool) -> None:
        ours, theirs = socket.socketpair()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115  # open as long as the process
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "workbench.common.workers", str(theirs.fileno()), str(int(with_torch))],
                env=os.environ | SETTINGS | {"OMP_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                start_new_session=True,  # Ctrl-C goes to the parent alone, which decides what to keep
            )
        self._connection, self._lock = Connection(ours.detach()), threading.Lock()
        atexit.register(self.log.close)
        atexit.register(self.close)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def start(self, module: str, threads: int, *descriptors: int) -> int:
        """Fork a worker that has imported `module`, and return its process id.

        All workers get the same CPUs: one hyperthread of each core, if those are enough.
        """
        counts = dict.fromkeys(("TVM_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        cpus = physical_cpus() if threads <= len(physical_cpus()) else usable_cpus()
        return self._ask(fork_worker, (module, os.environ | SETTINGS | counts, Path.cwd(), cpus), descriptors)

    def wait(self, pid: int) -> int:
        """Return the exit code of a worker that has ended or been killed."""
        return self._ask(reap_worker, (pid,), ())

    def close(self) -> int:
        self._process.kill()
        return self._process.wait()

    def _ask(self, function: Callable[..., int], arguments: tuple[Any, ...], descriptors: Sequence[int]) -> int:
        with self._lock:
            try:
                self._connection.send((function, arguments))
                for descriptor in descriptors:
                    reduction.send_handle(self._connection, descriptor, None)
                return self._connection.recv()
            except OSError as error:
                raise EOFError from error
            except KeyboardInterrupt:  # the late answer would be mistaken for the next request's
                self.close()
                raise
