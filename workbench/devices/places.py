"""Where a target's code runs, and workers that are attached to a device there."""

import contextlib
import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import tvm

from workbench.devices.device import Device, OwnCpu
from workbench.devices.tracker import ANSWER_SECONDS, Address, Ticket, Tracker
from workbench.devices.tvm_device import TvmDevice
from workbench.devices.worker import START_SECONDS, Worker, WorkerError
from workbench.errors import RunError, TrackerError
from workbench.targets import is_gpu, parse_target, threads_of

# A whole program gets `timeout`, and time for this slow a link and device.
SLOWEST_BYTES_PER_SECOND, SLOWEST_FLOPS = 1e6, 1e8
SESSION_SECONDS = 6 * 3600  # after which a server frees itself from a client that has vanished
MOST_LOSSES = 3
T = TypeVar("T")


@dataclass(frozen=True)
class Place:
    target: str
    tracker: Tracker | None = None
    key: str = ""
    timeout: float = 10  # for one step on an RPC device
    opencl_device: str = ""
    own_clock: bool = False  # time a local CPU inside TVM's runtime: a call from Python would drown a tiny kernel
    notify: Callable[[str], None] = field(default=print, compare=False)
    silent: set[Address] = field(default_factory=set, compare=False)

    @property
    def threads(self) -> int:
        return threads_of(parse_target(self.target))

    @property
    def is_own_cpu(self) -> bool:
        return not (self.tracker or self.own_clock or is_gpu(parse_target(self.target)))

    def patience(self, size: int = 0, flops: int = 0) -> float:
        remote = self.timeout + size / SLOWEST_BYTES_PER_SECOND + flops / SLOWEST_FLOPS
        return remote if self.tracker else START_SECONDS


class Served:
    """The worker's side of a `DeviceWorker`."""

    device: Device

    def ready(self) -> None:
        """Answers once the process has started."""

    def attach(self, target: str, flush_cache: bool, own_clock: bool, opencl_device: str) -> None:
        parsed = parse_target(target)
        if parsed.kind.name == "opencl":
            from workbench.devices.opencl import OpenClDevice

            self.device = OpenClDevice(opencl_device)
        else:
            on_tvm_clock = own_clock or is_gpu(parsed)
            self.device = OwnCpu(threads_of(parsed), flush_cache)
            self.device = TvmDevice(parsed, flush_cache) if on_tvm_clock else self.device

    def connect(self, target: str, flush_cache: bool, ticket: Ticket, seconds: float) -> int:
        parsed = parse_target(target)
        self.device = device = TvmDevice(parsed, flush_cache, tvm.rpc.connect(*ticket, session_timeout=seconds))
        return device.use_threads(threads_of(parsed))

    def release(self) -> None:
        """Drop everything that keeps the session open."""
        vars(self).clear()
        gc.collect()

    def is_alive(self) -> bool:
        return "device" in vars(self) and self.device.is_alive()


class DeviceLost(WorkerError):
    """An RPC server died or fell silent."""


class DeviceWorker(Worker):
    def __init__(self, place: Place, served: type[Served], flush_cache: bool = False, with_torch: bool = False) -> None:
        super().__init__(served, threads=place.threads, with_torch=with_torch)
        self.place, self._flush_cache = place, flush_cache
        self.attached_at: float | None = None
        self.loaded: object = None  # for its owner, to note what the device holds
        self.granted_threads = place.threads
        self._address: Address | None = None

    def attach(self, seconds: float = SESSION_SECONDS, give_up: Callable[[], bool] | None = None) -> bool:
        """With `give_up` it waits quietly, and returns False if that comes first."""
        place = self.place
        while self.attached_at is None:
            if not place.tracker:
                settings = place.target, self._flush_cache, place.own_clock, place.opencl_device
                self.call("attach", *settings, timeout=START_SECONDS)
            else:
                super().call("ready", timeout=START_SECONDS)  # a ticket expires within seconds
                quiet = {"give_up": give_up} if give_up else {}
                if not (ticket := place.tracker.request(place.key, place.silent, place.notify, **quiet)):
                    return False
                if not self._connect(ticket, seconds):
                    continue
            self.attached_at, self.loaded = time.monotonic(), None
        return True

    def release(self) -> None:
        self.attached_at = None
        try:
            super().call("release", timeout=self.place.timeout)
        except WorkerError:
            self.close()

    def call(self, method: str, *arguments: Any, timeout: float) -> Any:
        try:
            return super().call(method, *arguments, timeout=timeout)
        except KeyboardInterrupt:
            # A stock server stops for good if its client leaves in the middle of a call.
            if self._address and self.pid:
                with contextlib.suppress(WorkerError):
                    self.result(ANSWER_SECONDS)
            raise
        except WorkerError as error:
            if not self._address or (self.pid and self._device_answers()):
                raise
            server = "{}:{}".format(*self._address)
            if error.cause == "timeout":
                self.place.silent.add(self._address)
            self.close()
            how = f"gave {error}" if error.cause == "timeout" else "closed the connection"
            raise DeviceLost(
                "timeout" if error.cause == "timeout" else "crash", f"the server at {server} {how}"
            ) from None

    def close(self) -> None:
        super().close()
        self.attached_at = self._address = self.loaded = None

    def _connect(self, ticket: Ticket, seconds: float) -> bool:
        place, address = self.place, (ticket.host, ticket.port)
        try:
            arguments = place.target, self._flush_cache, ticket, seconds
            self.granted_threads = super().call("connect", *arguments, timeout=min(place.timeout, ANSWER_SECONDS))
        except WorkerError as error:
            if error.cause == "input":
                raise RunError(str(error)) from error
            if address in place.silent:
                raise TrackerError(f"the server at {ticket.host}:{ticket.port} cannot be reached: {error}") from error
            place.silent.add(address)
            return False
        place.silent.discard(address)
        self._address = address
        return True

    def _device_answers(self) -> bool:
        try:
            return super().call("is_alive", timeout=ANSWER_SECONDS)
        except WorkerError:
            return False


def on_device(place: Place, served: type[Served], job: Callable[[DeviceWorker], T], flush_cache: bool = False) -> T:
    """Do a job in a worker of its own. If an RPC server is lost, start again on another."""
    losses: list[DeviceLost] = []
    while True:
        with contextlib.closing(DeviceWorker(place, served, flush_cache)) as worker:
            try:
                worker.attach()
                return job(worker)
            except DeviceLost as error:
                losses.append(error)
                if len(losses) == MOST_LOSSES:
                    raise RunError(f"{error}, as did the two before it") from error
                place.notify(f"Starting again on another device: {error}")
            except TrackerError as error:
                raise TrackerError(f"{losses[0]}, and {error}" if losses else str(error)) from error
