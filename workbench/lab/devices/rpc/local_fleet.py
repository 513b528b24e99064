"""A tracker and some servers on this machine, for trying RPC out."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from workbench.common.errors import RunError
from workbench.common.host import core_count
from workbench.common.workers.worker import START_SECONDS, Worker, WorkerError
from workbench.lab.devices.rpc.tracker import Tracker

LOOPBACK, PORTS_TO_TRY = "127.0.0.1", 200


@dataclass(frozen=True)
class Fleet:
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
