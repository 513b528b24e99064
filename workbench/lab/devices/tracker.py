"""Asks TVM's RPC tracker for devices, and can start one on this machine, with servers, for trying RPC out.

TVM's own client is not used, because it hangs on an unknown key and keeps retrying a dead tracker.
"""

import contextlib
import json
import select
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench.common.errors import InputError, RunError, TrackerError
from workbench.common.host import core_count
from workbench.common.workers.worker import START_SECONDS, Worker, WorkerError

MAGIC, SUCCESS, REQUEST, SUMMARY = 0x2F271, 0, 4, 6
SERVER_MAGIC = 0xFF271
ANSWER_SECONDS, POLL_SECONDS, NOTICE_SECONDS = 4, 0.25, 10
LOOPBACK, PORTS_TO_TRY = "127.0.0.1", 200

Address = tuple[str, int]


class Queue(NamedTuple):
    key: str
    total: int
    free: int
    pending: int
    servers: list[Address]


class Ticket(NamedTuple):
    host: str
    port: int
    match_key: str


@dataclass(frozen=True)
class Tracker:
    host: str
    port: int

    def __str__(self) -> str:
        return f"the tracker at {self.host}:{self.port}"

    def queues(self) -> dict[str, Queue]:
        with self._connection() as connection:
            _send(connection, [SUMMARY])
            summary = _receive(connection)
        servers = defaultdict(list)
        for each in summary["server_info"]:
            servers[each["key"].partition(":")[2]].append(_address(*each["addr"]))
        return {
            key: Queue(key, len(servers[key]), queue["free"], queue["pending"], servers[key])
            for key, queue in sorted(summary["queue_info"].items())
            if servers[key] or queue["pending"]
        }

    def require(self, key: str) -> Queue:
        """Return the queue of this key. Raise an error if it has no server, or none that answers."""
        keys = {name: queue for name, queue in self.queues().items() if queue.total}
        if key not in keys:
            raise InputError(f"rpc_key: {self} has no device {key!r}; it has {', '.join(keys) or 'none'}")
        if key.split() != [key]:
            raise InputError(f"rpc_key: TVM's servers turn every client away if their key has a space, as {key!r} does")
        if (queue := keys[key]).free == queue.total:  # a busy server would not answer either
            with ThreadPoolExecutor(queue.total) as threads:
                replies = list(threads.map(lambda server: answers(server, key), queue.servers))
            if not any(replies) and self.queues().get(key) == queue:
                servers = ", ".join(f"{host}:{port}" for host, port in queue.servers)
                raise TrackerError(f"no {key} server answers within {ANSWER_SECONDS} s; {self} lists {servers}")
        return queue

    def request(
        self,
        key: str,
        silent: Collection[Address] = (),
        notify: Callable[[str], None] = print,
        give_up: Callable[[], bool] = lambda: False,
        grace_seconds: float = 0,
    ) -> Ticket | None:
        """Wait in the queue for a server, and return its ticket, or None once `give_up` returns True.

        If every server is gone or `silent`, wait only `grace_seconds` for one to restart or to finish a slow call.
        """
        started = last_sound = time.monotonic()
        notices, silent = 0, set(silent)
        with self._connection() as connection:
            _send(connection, [REQUEST, key, "", 1])
            while not select.select([connection], [], [], POLL_SECONDS)[0]:
                if give_up():
                    return None
                queue = self.queues().get(key, Queue(key, 0, 0, 0, []))
                if select.select([connection], [], [], 0)[0]:  # the device that now looks busy is ours
                    break
                silent &= set(queue.servers)  # one that leaves and comes back has been restarted
                if sound := bool(queue.free or set(queue.servers) - silent):
                    last_sound = time.monotonic()
                elif time.monotonic() - last_sound > grace_seconds:
                    state = "has stopped answering" if queue.total else "is gone"
                    raise TrackerError(
                        f"every device with the key {key!r} {state}. The same run folder resumes the run"
                    )
                if time.monotonic() - started > 1 + notices * NOTICE_SECONDS:
                    state = f"{queue.total} busy, {queue.pending} in the queue" if sound else "one may come back"
                    notify(f"Waiting for a {key} device: {state}")
                    notices += 1
            host, port, match_key = _receive(connection)
            return Ticket(*_address(host, port), match_key)

    @contextlib.contextmanager
    def _connection(self) -> Iterator[socket.socket]:
        try:
            with socket.create_connection((self.host, self.port), ANSWER_SECONDS) as connection:
                connection.sendall(greeting := struct.pack("<i", MAGIC))
                if _exactly(connection, 4) != greeting:
                    raise ConnectionError("what listens there is not a TVM tracker")
                yield connection
        except OSError as error:
            raise TrackerError(f"{self} does not answer: {error.strerror or error}") from error


def answers(server: Address, key: str) -> bool:
    """Return whether a server answers. It is greeted with a key that it will refuse, so no session is used up."""
    # The C++ server hangs up without a word on a greeting shorter than its own: the key and eight random characters.
    greeting = f"client:{key}:workbench-greeting".encode()
    try:
        with socket.create_connection(server, ANSWER_SECONDS) as connection:
            connection.sendall(struct.pack("<ii", SERVER_MAGIC, len(greeting)) + greeting)
            return bool(_exactly(connection, 4))
    except OSError:
        return False


def _address(host: str, port: int | str) -> Address:
    """The C++ server gives its port as a string when it joins, and as a number in its tickets."""
    return host, int(port)


def _send(connection: socket.socket, message: list[Any]) -> None:
    content = json.dumps(message).encode()
    connection.sendall(struct.pack("<i", len(content)) + content)


def _receive(connection: socket.socket) -> Any:
    answer = json.loads(_exactly(connection, *struct.unpack("<i", _exactly(connection, 4))))
    if not isinstance(answer, list) or answer[0] != SUCCESS:
        raise ConnectionError(f"it refused the request with {answer}")
    return answer[1]


def _exactly(connection: socket.socket, size: int) -> bytes:
    content = b""
    while len(content) < size:
        if not (part := connection.recv(size - len(content))):
            raise ConnectionError("it closed the connection")
        content += part
    return content


class Fleet(NamedTuple):
    tracker: Tracker
    servers: list[Worker["_Listener"]]


class _Listener:
    def tracker(self, host: str, port: int, last_port: int) -> int:
        from tvm.rpc.tracker import PopenTrackerServerState

        return PopenTrackerServerState(host, port, last_port + 1, silent=True).port

    def server(self, tracker: Tracker, key: str) -> None:
        from tvm.rpc import server

        def outlasting_crashes(connection: Any, *arguments: Any, serve: Any = server._serving) -> None:
            """A stock server stops for good when a session crashes."""
            with connection, contextlib.chdir("."), contextlib.suppress(RuntimeError):
                serve(connection, *arguments)

        server._serving = outlasting_crashes
        host, port = tracker.host, tracker.port
        server.PopenRPCServerState(host, port + 1, port + PORTS_TO_TRY, tracker_addr=(host, port), key=key, silent=True)


@contextlib.contextmanager
def local_fleet(count: int, key: str, port: int | None = None, host: str = LOOPBACK) -> Iterator[Fleet]:
    """Start a tracker and `count` servers. Without a port, the tracker takes a free one."""
    with contextlib.ExitStack() as stack:
        first, *servers = [stack.enter_context(Worker(_Listener, threads=core_count())) for _ in range(count + 1)]
        try:
            ports = (port, port) if port else (9300, 9300 + PORTS_TO_TRY)
            tracker = Tracker(host, first.call(_Listener.tracker, host, *ports, timeout=START_SECONDS))
            for server in servers:
                server.call(_Listener.server, tracker, key, timeout=START_SECONDS)
        except WorkerError as error:
            raise RunError(f"cannot listen on {host}:{port}: {error}") from error
        deadline = time.monotonic() + 30
        while key not in (queues := tracker.queues()) or queues[key].free < count:
            if time.monotonic() > deadline:
                raise RunError(f"the servers did not reach {tracker}")
            time.sleep(0.05)
        yield Fleet(tracker, servers)
