"""Says which device runs a target's code. A worker opens it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from workbench.common.errors import InputError
from workbench.common.workers.worker import START_SECONDS
from workbench.lab.devices.tracker import Address, Tracker
from workbench.runtime.targets import is_gpu, is_hexagon, parse_target, threads_of

# Over RPC, a step gets `timeout`, plus the time that it would take on a link and a device as slow as these.
SLOWEST_BYTES_PER_SECOND, SLOWEST_FLOPS = 1e6, 1e8
# These drivers compile a kernel's source at its first call, which takes seconds whatever its size.
COMPILING_DRIVERS, KERNEL_COMPILE_SECONDS, PROGRAM_COMPILE_SECONDS = ("opencl", "metal"), 20, 120


@dataclass(frozen=True)
class DeviceSpec:
    target: str
    tracker: Tracker | None = None
    key: str = ""
    timeout: float = 10  # for one step on an RPC device
    opencl_device: str = ""
    own_clock: bool = False  # time a local CPU inside TVM's runtime: a call from Python would drown a tiny kernel
    emulated: bool = False  # Hexagon or ARM code, under QEMU
    flush_cache: bool = False  # evict the caches before each timed call
    notify: Callable[[str], None] = field(default=print, compare=False)
    silent: set[Address] = field(default_factory=set, compare=False)  # the servers that have stopped answering

    @property
    def threads(self) -> int:
        return threads_of(parse_target(self.target))

    @property
    def is_own_cpu(self) -> bool:
        return not (self.tracker or self.own_clock or self.emulated or is_gpu(parse_target(self.target)))

    def timeout_for(self, size: int = 0, flops: int = 0) -> float:
        """Return the seconds allowed for a step that sends `size` bytes. Only a whole program gives its `flops`."""
        if not self.tracker:
            return START_SECONDS
        seconds = self.timeout + size / SLOWEST_BYTES_PER_SECOND + flops / SLOWEST_FLOPS
        if parse_target(self.target).kind.name in COMPILING_DRIVERS:
            return seconds + (PROGRAM_COMPILE_SECONDS if flops else KERNEL_COMPILE_SECONDS)
        return seconds

    def require_clock(self, name: str) -> None:
        """Refuse ARM's emulator, which cannot time anything. Hexagon's counts packets, which give a modelled time."""
        if self.emulated and not is_hexagon(parse_target(self.target)):
            raise InputError(f"{name} runs under an emulator, which checks it but cannot time it; give it an rpc_key")
