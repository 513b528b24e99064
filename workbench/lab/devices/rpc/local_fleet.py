"""A tracker and some servers on this machine, for trying RPC out."""

import contextlib
import time
from collections.abc import Callable, Iterator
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

    def server(self, tracker: Tracker, key: str, prepare: Callable[[], None] | None) -> None:
        from tvm.rpc import server

        def outlasting_crashes(connection: Any, *arguments: Any, serve: Any = server._serving) -> None:
            """A stock server stops for good when a session crashes."""
            with connection, contextlib.chdir("."), contextlib.suppress(RuntimeError):
                serve(connection, *arguments)

        server._serving = outlasting_crashes
        if prepare:
            prepare()
        ports = tracker.port + 1, tracker.port + PORTS_TO_TRY
        server.PopenRPCServerState(
            tracker.host, *ports, tracker_addr=(tracker.host, tracker.port), key=key, silent=True
        )


@contextlib.contextmanager
def local_fleet(
    count: int, key: str, port: int | None = None, host: str = LOOPBACK, prepare: Callable[[], None] | None = None
) -> Iterator[Fleet]:
    """Without a port, it takes a free one. Each server calls `prepare` before it listens."""
    with contextlib.ExitStack() as stack:
        first, *servers = workers = [Worker(_Listener, threads=core_count()) for _ in range(count + 1)]
        for worker in workers:
            stack.callback(worker.close)
            worker.start()
        try:
            ports = (port, port) if port else (9300, 9300 + PORTS_TO_TRY)
            tracker = Tracker(host, first.call(_Listener.tracker, host, *ports, timeout=START_SECONDS))
            for server in servers:
                server.call(_Listener.server, tracker, key, prepare, timeout=START_SECONDS)
        except WorkerError as error:
            raise RunError(f"cannot listen on {host}:{port}: {error}") from error
        deadline = time.monotonic() + 30
        while key not in (queues := tracker.queues()) or queues[key].free < count:
            if time.monotonic() > deadline:
                raise RunError(f"the servers did not reach {tracker}")
            time.sleep(0.05)
        yield Fleet(tracker, servers)
