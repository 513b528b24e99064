"""Servers other than the local fleet's: a mock of TVM's C++ `tvm_rpc`, and the manual's restart loop."""

import contextlib
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ROOT, calling, dense_tasks, free_port
from tvm.rpc import base
from tvm.rpc.tracker import PopenTrackerServerState

from workbench.common.errors import InputError, TrackerError
from workbench.common.workers.worker import START_SECONDS, Worker, WorkerError
from workbench.compiler.targets.resolving import resolve_target
from workbench.lab.devices.device_worker import DeviceService, DeviceWorker, on_device
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.devices.tracker import LOOPBACK, Tracker, answers, local_fleet
from workbench.lab.trials.timer import kernel_timer


@pytest.fixture(scope="module")
def tracker():
    with Worker(PopenTrackerServerState, LOOPBACK, 9600, 9800) as worker:
        yield Tracker(LOOPBACK, worker.call(lambda state: state.port, timeout=START_SECONDS))


def spec_on(tracker, key, timeout=10.0):
    return DeviceSpec(str(resolve_target(threads=1)), tracker, key, timeout, notify=lambda _: None)


class CppServer:
    """It gives its port as a string and drops short greetings. It keeps its first client's options, then leaves."""

    def __init__(self, tracker, key, awake=True):
        self.options, self._expected, self._key = None, f"client:{key}:0.500000".encode(), key
        self._listener = socket.create_server((LOOPBACK, 0))
        self.address = self._listener.getsockname()
        self._link = socket.create_connection((tracker.host, tracker.port))
        self._link.sendall(struct.pack("<i", base.RPC_TRACKER_MAGIC))
        base.recvall(self._link, 4)
        self._tell(base.TrackerCode.UPDATE_INFO, {"key": f"server:{key}", "addr": [None, str(self.address[1])]})
        self.offer()
        if awake:
            threading.Thread(target=self.serve, daemon=True).start()

    def offer(self):
        self._tell(base.TrackerCode.PUT, self._key, [self.address[1], f"{self._key}:0.500000"], None)

    def close(self):
        self._link.close()
        self._listener.close()

    def _tell(self, *message):
        base.sendjson(self._link, message)
        assert base.recvjson(self._link) == base.TrackerCode.SUCCESS

    def serve(self):
        with contextlib.suppress(OSError):
            while self.options is None:
                with self._listener.accept()[0] as client:
                    _, size = struct.unpack("<ii", base.recvall(client, 8))
                    if size < len(self._expected):
                        continue
                    name, _, options = base.recvall(client, size).partition(b" ")
                    if name == self._expected:
                        self.options = options.decode()
                        self._link.close()
                    client.sendall(struct.pack("<i", base.RPC_CODE_MISMATCH))


@pytest.mark.parametrize("key", ["pi", "snapdragon835", "télé" * 20])
def test_a_cpp_server_is_found_whatever_the_length_of_its_key(tracker, key):
    with contextlib.closing(CppServer(tracker, key)) as server:
        assert tracker.require(key).servers == [server.address]


def test_a_key_with_a_space_is_refused(tracker):
    with contextlib.closing(CppServer(tracker, "my phone")), pytest.raises(InputError, match="has a space"):
        tracker.require("my phone")


@pytest.mark.parametrize(("seconds", "sent"), [(260.0, 260), (0.2, 1), (60.5, 61), (1e30, 2**31 - 1)])
def test_a_sessions_timeout_is_a_32_bit_integer(tracker, seconds, sent):
    with (
        contextlib.closing(CppServer(tracker, key := f"phone{sent}")) as server,
        DeviceWorker(spec_on(tracker, key), DeviceService) as worker,
    ):
        assert not worker.attach(seconds, give_up=lambda: server.options is not None)
    assert server.options == f"-timeout={sent}"


def test_a_silent_cpp_server_is_not_awaited(tracker):
    with contextlib.closing(CppServer(tracker, "hung")), pytest.raises(TrackerError, match="has stopped answering"):
        ticket, deadline = tracker.request("hung"), time.monotonic() + 5
        tracker.request("hung", {ticket[:2]}, give_up=lambda: time.monotonic() > deadline, grace_seconds=0.3)


def test_the_last_server_has_a_while_to_come_back(tracker):
    with ThreadPoolExecutor(1) as thread:
        ticket = thread.submit(tracker.request, "late", grace_seconds=30)
        with pytest.raises(TrackerError, match="is gone"):
            tracker.request("late", grace_seconds=0.3)
        with contextlib.closing(CppServer(tracker, "late")) as server:
            assert ticket.result()[:2] == server.address


def test_a_server_that_was_only_slow_is_used_again(tracker):
    with contextlib.closing(CppServer(tracker, "slow")) as server:
        silent = {tracker.request("slow")[:2]}
        threading.Timer(0.5, server.offer).start()
        assert tracker.request("slow", silent, grace_seconds=30)[:2] == server.address


def test_a_sleeping_server_is_left_no_ticket_to_die_of(tracker, monkeypatch):
    monkeypatch.setattr("workbench.lab.devices.tracker.ANSWER_SECONDS", 0.5)
    with (
        contextlib.closing(CppServer(tracker, "asleep", awake=False)) as server,
        DeviceWorker(spec_on(tracker, "asleep", timeout=0.1), DeviceService) as worker,
    ):
        with pytest.raises(TrackerError, match="has stopped answering"):
            worker.attach()
        threading.Thread(target=server.serve, daemon=True).start()
        assert answers(server.address, "asleep")
        assert server.options is None


def test_an_error_on_the_server_keeps_its_cause():
    def fail(service):
        service.device._session.get_function("rpc.test.except")("the driver's log")

    with local_fleet(1, "board") as fleet, pytest.raises(WorkerError, match=r"the server says: .*the driver's log"):
        on_device(spec_on(fleet.tracker, "board"), DeviceService, lambda worker: worker.call(fail, timeout=10))


def test_a_driver_gets_time_to_compile(tracker):
    cpu, gpu = (DeviceSpec(str(resolve_target(name)), tracker, "phone") for name in ("pixel2", "adreno"))
    assert cpu.timeout_for() == cpu.timeout < gpu.timeout_for() < gpu.timeout_for(flops=1)


def test_the_manuals_loop_restarts_a_server_that_a_kernel_crashed(tracker, tmp_path):
    (loop,) = re.findall(r"while [^`]*?tvm/bin/python[^`]*?done", (ROOT / "docs/devices.md").read_text())
    values = {"tvm/bin/python": sys.executable, "PI": LOOPBACK, "WORKSTATION": LOOPBACK, "\n   ": "\n"}
    values |= {"9090": str(free_port()), "9190": str(tracker.port), "sleep 1": "true"}
    loop = re.sub("|".join(values), lambda found: values[found[0]], loop)
    (tmp_path / "torch.py").write_text("raise ImportError")  # a board has none, and TVM would take seconds over it
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "TVM_TRACEBACK_LIMIT": "0"}
    with subprocess.Popen(["sh", "-c", loop], cwd=tmp_path, env=environment, start_new_session=True) as shell:
        try:
            (task,) = dense_tasks().values()
            good = task.default().mod
            with contextlib.closing(kernel_timer(spec_on(tracker, "pi", timeout=60))) as timer:
                outcomes = list(timer.measure(task.workload, [calling(good, "abort"), good]))
        finally:
            os.killpg(shell.pid, signal.SIGKILL)
    assert [outcome.cause for outcome in outcomes] == ["crash", None]
