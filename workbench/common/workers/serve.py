"""The children's side of a `ForkServer` and of a `Worker`. The fork server runs this module as its script."""

import contextlib
import ctypes
import gc
import importlib
import mmap
import os
import pickle
import random
import resource
import signal
import sys
import threading
import time
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from workbench.common.errors import Cause, first_line

PR_SET_PDEATHSIG = 1


def die_with(parent: int) -> None:
    """Leave no stray process, even if the parent is killed while this one is hung or paused."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def serve(connection: Connection) -> None:
    service = None
    while True:
        message = connection.recv_bytes()
        reply: tuple[Cause | None, Any]
        try:
            action, arguments = pickle.loads(message)
            if service is None:
                service, reply = action(*arguments), (None, None)
            else:
                reply = (None, action(service, *arguments))
        except Exception as error:
            reply = (Cause.of(error), _summary(error))
        del message
        connection.send_bytes(pickle.dumps(reply))


def _summary(error: Exception) -> str:
    """Return an error as one line. An RPC server's error has its cause below a heading, so its lines are joined."""
    _, is_remote, remote = str(error).partition("Error caught from RPC call:")
    if not is_remote:
        return first_line(error)
    return first_line(" ".join(["the server says:", *remote.split()]))


def fork_worker(server: Connection, module: str, environment: dict[str, str], folder: Path, cpus: list[int]) -> int:
    """Fork a worker, and return its process id. `module` is imported first, so later workers have it already."""
    if module.startswith("workbench."):  # others may start threads, which would not survive the fork
        with contextlib.suppress(Exception):  # the worker will meet the same error, and report it
            importlib.import_module(module)
    socket, log, parent = reduction.recv_handle(server), reduction.recv_handle(server), os.getpid()
    gc.freeze()  # or each worker's garbage collector would touch, and so copy, all the imported modules
    if pid := os.fork():
        os.setpgid(pid, pid)
        os.close(socket)
        os.close(log)
        return pid
    try:
        server.close()
        os.setpgid(0, 0)
        die_with(parent)
        for stream in (1, 2):
            os.dup2(log, stream)
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, cpus)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
        # Forks share one memory layout. Random padding gives each its own addresses, as a new process would have.
        _padding = mmap.mmap(-1, mmap.PAGESIZE * random.randint(1, 1024)), bytearray(random.randrange(100_000))
        serve(Connection(socket))
    finally:
        os._exit(1)


def reap_worker(_: Connection, pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    descriptor, with_torch = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if not with_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]  # TVM imports it if it can, which takes seconds
    importlib.import_module("tvm")
    with Connection(descriptor) as client, contextlib.suppress(EOFError, OSError):
        while True:
            function, arguments = client.recv()
            client.send(function(client, *arguments))
