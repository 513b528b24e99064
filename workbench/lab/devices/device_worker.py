"""Workers that are attached to a device, here or on an RPC server."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import tvm

from workbench.common.errors import Cause, InputError, RunError, TrackerError
from workbench.common.workers.worker import START_SECONDS, Args, Returned, Worker, WorkerError
from workbench.lab.devices.device import Device, OwnCpu, TvmDevice
from workbench.lab.devices.emulators.arm import EmulatedArm
from workbench.lab.devices.emulators.hexagon import EmulatedHexagon
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.devices.tracker import ANSWER_SECONDS, Address, Ticket, answers
from workbench.runtime.targets import is_hexagon, parse_target
from workbench.runtime.threads import use_threads

SESSION_SECONDS = 6 * 3600  # after which a server frees itself from a client that has vanished
LONGEST_SESSION_SECONDS = 2**31 - 1
MAX_LOSSES = 3
Attached = TypeVar("Attached", bound="DeviceService")


class DeviceService:
    """The child's side of a `DeviceWorker`. A subclass adds the work, and finds its device in `device`."""

    device: Device
    takes_fewer_threads = False  # whether a server may grant fewer threads than the target names

    def ready(self) -> None:
        """Do nothing. Calling this waits until the worker has started."""

    def attach(self, spec: DeviceSpec) -> None:
        """Open a device of this machine."""
        target = parse_target(spec.target)
        if spec.emulated:
            self.device = EmulatedHexagon() if is_hexagon(target) else EmulatedArm(target)
        elif target.kind.name == "opencl":
            from workbench.lab.devices.opencl.device import OpenClDevice

            self.device = OpenClDevice(spec.opencl_device)
        else:
            use_threads(spec.threads)
            self.device = OwnCpu(spec.flush_cache) if spec.is_own_cpu else TvmDevice(target, spec.flush_cache)

    def connect(self, spec: DeviceSpec, ticket: Ticket, seconds: float) -> None:
        """Open an RPC session, and ask its server for the target's threads."""
        # The C++ server aborts on a timeout that is not a 32-bit integer, and takes 0 to mean none.
        timeout = math.ceil(min(max(seconds, 1), LONGEST_SESSION_SECONDS))
        self._session = tvm.rpc.connect(*ticket, session_timeout=timeout)
        self.device = device = TvmDevice(parse_target(spec.target), spec.flush_cache, self._session)
        self.granted, wanted = device.use_threads(spec.threads), spec.threads
        if self.granted < wanted and not self.takes_fewer_threads:
            raise InputError(f"a server grants only {self.granted} thread(s); start each with TVM_NUM_THREADS={wanted}")

    def ping(self) -> None:
        """Raise an error unless the RPC server answers."""
        self._session.get_function("runtime.NumThreads")


class DeviceLost(WorkerError):
    """An RPC server died or fell silent."""


class DeviceWorker(Worker[Attached]):
    """A worker that holds a device. If its RPC server is lost, a call raises DeviceLost."""

    def __init__(self, spec: DeviceSpec, service: type[Attached], with_torch: bool = False) -> None:
        super().__init__(service, threads=spec.threads, with_torch=with_torch)
        # `notify` may hold a whole notebook run, which cannot be pickled.
        self.spec, self._childs_spec = spec, replace(spec, notify=print, silent=set())
        self.attached_at: float | None = None
        self.loaded: dict[int, object] = {}  # the caller notes here what it has loaded on the device
        self._address: Address | None = None

    def attach(self, seconds: float = SESSION_SECONDS, give_up: Callable[[], bool] = lambda: False) -> bool:
        """Open the device, waiting for a free server. Return False if `give_up` returns True before one is free."""
        spec = self.spec
        while self.attached_at is None:
            if not spec.tracker:
                self.call(DeviceService.attach, self._childs_spec, timeout=START_SECONDS)
            else:
                super().call(DeviceService.ready, timeout=START_SECONDS)  # a ticket expires within seconds
                ticket = spec.tracker.request(spec.key, spec.silent, spec.notify, give_up, grace_seconds=spec.timeout)
                if not ticket:
                    return False
                if not self._connect(ticket, seconds):
                    continue
            self.attached_at, self.loaded = time.monotonic(), {}
        return True

    def call(self, method: Callable[[Attached, *Args], Returned], *arguments: *Args, timeout: float) -> Returned:
        address = self._address  # a worker that dies forgets it
        try:
            return super().call(method, *arguments, timeout=timeout)
        except KeyboardInterrupt:
            # A stock server stops for good if its client leaves in the middle of a call.
            if self._address and self.pid:
                with contextlib.suppress(WorkerError):
                    self.result(ANSWER_SECONDS)
            raise
        except WorkerError as error:
            if not address or (self.pid and self._device_answers()):
                raise
            self.close()
            server = "the server at {}:{}".format(*address)
            if error.cause != Cause.TIMEOUT:
                raise DeviceLost(Cause.CRASH, f"{server} closed the connection") from None
            self.spec.silent.add(address)
            raise DeviceLost(error.cause, f"{server} gave {error}; a slow device needs a larger rpc_timeout") from None

    def _end(self) -> int:
        self.attached_at, self._address, self.loaded = None, None, {}
        return super()._end()

    def _connect(self, ticket: Ticket, seconds: float) -> bool:
        spec, address = self.spec, (ticket.host, ticket.port)
        try:
            # A C++ server that wakes to find a good ticket from a client that has left dies of SIGPIPE.
            if not answers(address, spec.key):
                raise WorkerError(Cause.TIMEOUT, "it does not answer a greeting")
            super().call(DeviceService.connect, self._childs_spec, ticket, seconds, timeout=spec.timeout)
        except WorkerError as error:
            if error.cause == Cause.INPUT:
                raise RunError(str(error)) from error
            if address in spec.silent:
                raise TrackerError(f"the server at {ticket.host}:{ticket.port} cannot be reached: {error}") from error
            spec.silent.add(address)
            return False
        spec.silent.discard(address)
        self._address = address
        return True

    def _device_answers(self) -> bool:
        with contextlib.suppress(WorkerError):
            super().call(DeviceService.ping, timeout=ANSWER_SECONDS)
            return True
        return False


def on_device(spec: DeviceSpec, service: type[Attached], job: Callable[[DeviceWorker[Attached]], Returned]) -> Returned:
    """Do a job in a worker of its own. If an RPC server is lost, start again on another."""
    losses: list[DeviceLost] = []
    while True:
        with DeviceWorker(spec, service) as worker:
            try:
                worker.attach()
                return job(worker)
            except DeviceLost as error:
                losses.append(error)
                if len(losses) == MAX_LOSSES:
                    raise RunError(f"{error}, as did the two before it") from error
                spec.notify(f"Starting again on another device: {error}")
            except TrackerError as error:
                raise TrackerError(f"{losses[0]}, and {error}" if losses else str(error)) from error
