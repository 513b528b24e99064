"""An object that lives in its own process, so that a crash or hang there costs one call.

Workers are forked from a server that has already imported TVM, which takes milliseconds in place of seconds.
multiprocessing's own fork server would import the user's main script again in each worker.
"""

import atexit
import contextlib
import functools
import operator
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, Generic, Self, TypeVar, TypeVarTuple

import cloudpickle

from workbench.common.errors import Cause, first_line
from workbench.common.host import physical_cpus, usable_cpus
from workbench.common.workers.serve import fork_worker, reap_worker

START_SECONDS = 900  # torch.compile can take minutes
LONGEST_WAIT_SECONDS = 7 * 86400  # the system call overflows past 24 days
# Only an error's first line is reported, so TVM need not collect a backtrace.
SETTINGS = {"OPENBLAS_NUM_THREADS": "1", "TVM_BIND_THREADS": "0", "TVM_TRACEBACK_LIMIT": "0"}
# Without this, a CUDA build of PyTorch starts the driver when TVM is imported, and forked workers cannot use it.
SETTINGS["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
_SERVERS: dict[tuple[int, bool], "ForkServer"] = {}
_STARTING = threading.Lock()

Service = TypeVar("Service")
Returned = TypeVar("Returned")
Args = TypeVarTuple("Args")


class WorkerError(RuntimeError):
    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


class ForkServer:
    """The server and its workers end when this process does. If the server has died, the methods raise EOFError."""

    def __init__(self, with_torch: bool) -> None:
        ours, theirs = socket.socketpair()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115  # open as long as the process
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", fork_worker.__module__, str(theirs.fileno()), str(int(with_torch))],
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
        return self.ask(fork_worker, (module, os.environ | SETTINGS | counts, Path.cwd(), cpus), descriptors)

    def close(self) -> int:
        self._process.kill()
        return self._process.wait()

    def ask(self, function: Callable[..., int], arguments: tuple[Any, ...], descriptors: Sequence[int] = ()) -> int:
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


class Worker(Generic[Service]):
    """Holds `factory(*arguments)` in a child process. After a failure, the next call starts a new one.

    The fork server imports the factory's module, or else `preload`, once for all workers.
    """

    def __init__(
        self,
        factory: Callable[..., Service],
        *arguments: Any,
        threads: int = 1,
        with_torch: bool = False,
        preload: str = "",
    ) -> None:
        self._recipe, self._threads, self._with_torch = (factory, arguments), threads, with_torch
        self._module = preload or factory.__module__
        self.pid: int | None = None
        self._starting = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        """Begin making the object, without waiting for it."""
        if self.pid:
            return
        ours, theirs = socket.socketpair()
        with _STARTING:
            if (key := (os.getpid(), self._with_torch)) not in _SERVERS or not _SERVERS[key].is_alive():
                _SERVERS[key] = ForkServer(self._with_torch)
            self._server = _SERVERS[key]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  # closed with the process
        with theirs:
            try:
                self.pid = self._server.start(self._module, self._threads, theirs.fileno(), self._log.fileno())
            except EOFError:
                raise WorkerError(Cause.CRASH, _exit_message(self._server.close(), self._server.log)) from None
        self._connection, self._starting = Connection(ours.detach()), True
        self._send(self._recipe)

    def submit(self, method: Callable[[Service, *Args], Any], *arguments: *Args) -> None:
        """Begin a call without waiting for it. `result` returns its answer."""
        self.start()
        if self._starting:
            try:
                self.result(START_SECONDS)
            except WorkerError:
                self.close()
                raise
            self._starting = False
        self._send((method, arguments))

    def fileno(self) -> int:
        """Lets `multiprocessing.connection.wait` wait for the first of several workers to answer."""
        return self._connection.fileno()

    def result(self, timeout: float) -> Any:
        try:
            if not self._connection.poll(min(timeout, LONGEST_WAIT_SECONDS)):
                self.close()
                raise WorkerError(Cause.TIMEOUT, f"no answer within {timeout:g} s")
            cause, value = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            message = _exit_message(self._end(), self._log)
            self._log.close()
            raise WorkerError(Cause.CRASH, message) from None
        if cause:
            raise WorkerError(cause, value)
        return value

    def call(self, method: Callable[[Service, *Args], Returned], *arguments: *Args, timeout: float) -> Returned:
        """Run a method of the child's object, given as `Class.method`. Any failure raises WorkerError."""
        self.submit(method, *arguments)
        return self.result(timeout)

    def pause(self) -> None:
        """Stop the process: idle thread pools spin, and would take cores from whatever is being timed."""
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    @contextlib.contextmanager
    def awake(self) -> Iterator[Self]:
        self.resume()
        try:
            yield self
        finally:
            self.pause()

    def close(self) -> None:
        if self.pid:
            self._end()
            self._log.close()

    def _end(self) -> int:
        """Kill the process, and return its exit code."""
        assert self.pid
        self._signal(signal.SIGKILL)
        self._connection.close()
        pid, self.pid = self.pid, None
        try:
            return self._server.ask(reap_worker, (pid,))
        except EOFError:
            return -signal.SIGKILL

    def _signal(self, number: int) -> None:
        if self.pid and self._server.is_alive():  # without its server, the id could be another process's by now
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def _send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # `result` reports a dead process
            self._connection.send_bytes(cloudpickle.dumps(message))


def call_in_worker(
    function: Callable[[*Args], Returned],
    *arguments: *Args,
    timeout: float = START_SECONDS,
    preload: str = "",
    **options: Any,
) -> Returned:
    """Call a function once, in a new `Worker` with these options. An exception, crash or hang raises WorkerError."""
    with Worker(functools.partial, function, *arguments, preload=preload or function.__module__, **options) as worker:
        return worker.call(operator.call, timeout=timeout)


def describe_exit(code: int) -> str:
    """Return, for example, "SIGSEGV" or "exit status 1"."""
    return signal.Signals(-code).name if code < 0 else f"exit status {code}"


def _exit_message(code: int, log: IO[bytes]) -> str:
    log.seek(0)
    last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
    return f"the worker died with {describe_exit(code)}" + (f": {first_line(last_line)}" if last_line else "")
