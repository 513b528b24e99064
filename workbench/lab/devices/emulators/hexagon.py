"""Runs a kernel for Hexagon under QEMU, with no SDK, and counts its packets."""

import functools
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from workbench.common.errors import CheckError, LimitError, NoDeviceError, RunError, first_line
from workbench.common.host import find_tool, run_tool
from workbench.common.workers.worker import describe_exit
from workbench.compiler.ir import before_packing
from workbench.compiler.kernels.assembly import readable, uses_hvx_floats
from workbench.lab.devices.device import Counts, Device
from workbench.lab.devices.emulators import hexagon_runtime as runtime
from workbench.lab.devices.emulators import install
from workbench.lab.timing.clock import Runner, Timed

LOWERED, ASSEMBLY, OBJECT, BINARY = "lowered.py", "kernel.s", "kernel.o", "kernel.elf"
PACKETS_PER_MS = 1e6  # its times are modelled: one packet a cycle, at 1 GHz


def reason_not_emulated() -> str | None:
    if not install.find_emulator("hexagon"):
        return f"there is no qemu-hexagon; {install.REMEDY}"
    if not (find_tool("llvm-mc") and find_tool("ld.lld")):
        return "running it needs llvm-mc and ld.lld; `make env` installs them with conda, as do LLVM's packages"
    return None


@dataclass
class _Tensor:
    array: np.ndarray
    is_output: bool = False

    def copyfrom(self, array: np.ndarray) -> None:
        self.array = array

    def numpy(self) -> np.ndarray:
        return self.array.copy()


class EmulatedHexagon(Device):
    """Runs kernels under QEMU with these `flags`. A kernel that it can build but not run raises NoDeviceError."""

    def __init__(self, flags: Sequence[str] = ()) -> None:
        super().__init__()
        self._flags = flags

    def build(self, module: tvm.IRModule, target: tvm.target.Target, pipeline: str) -> dict[str, bytes]:
        built = tirx.build(module, target, pipeline=pipeline)
        self.files = {
            LOWERED: before_packing(module, target, pipeline).script().encode(),
            ASSEMBLY: readable(built.inspect_source("asm")).encode(),
        }
        with tempfile.TemporaryDirectory() as scratch:
            built.write_to_file(str(Path(scratch, OBJECT)))
            self.files[OBJECT] = Path(scratch, OBJECT).read_bytes()
        return self.files

    def load(self, built: dict[str, bytes]) -> bytes:
        if reason := reason_not_emulated():
            raise NoDeviceError(reason)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            (folder / OBJECT).write_bytes(built[OBJECT])
            run_tool("llvm-mc", "-triple=hexagon", "-filetype=obj", "-o=start.o", folder=folder, stdin=runtime.RUNTIME)
            placing = f"--section-start=.arena={runtime.ARENA:#x}"
            try:
                run_tool("ld.lld", "-static", "--strip-debug", placing, "start.o", OBJECT, "-o", BINARY, folder=folder)
            except RunError as error:
                raise NoDeviceError(f"it needs more of the Hexagon SDK than the emulator has ({error})") from error
            built[BINARY] = (folder / BINARY).read_bytes()
        if uses_hvx_floats(built[ASSEMBLY].decode()):
            raise NoDeviceError("QEMU cannot run HVX floating point")
        return built[BINARY]

    def tensor(self, array: np.ndarray, scope: str = "global") -> _Tensor:
        return _Tensor(array)

    def guarded_tensor(self, array: np.ndarray, scope: str, guard: np.ndarray) -> tuple[Any, Callable[[], bool]]:
        """No guard is needed, because each run checks all the memory outside the outputs."""
        return _Tensor(array, is_output=True), lambda: True

    def timed(self, loaded: bytes, name: str, arguments: Iterator[Sequence[_Tensor]]) -> Timed:
        return lambda: self._run(loaded, next(arguments)).packets / PACKETS_PER_MS

    def open(self, folder: Path) -> Runner:
        raise LimitError("the Hexagon emulator runs single kernels, not whole programs")

    def _run(self, binary: bytes, tensors: Sequence[_Tensor]) -> Counts:
        before, starts = runtime.arena([each.array for each in tensors])
        after = self._emulate(binary, before)
        if struct.unpack_from("<i", after, runtime.STATUS) != (0,):
            raise RunError("the kernel refused its arguments")
        changed = np.frombuffer(before, np.uint8) != np.frombuffer(after, np.uint8)
        for tensor, start in zip(tensors, starts, strict=True):
            if tensor.is_output:
                like = tensor.array
                tensor.array = np.frombuffer(after, like.dtype, like.size, start).reshape(like.shape)
                changed[start : start + like.nbytes] = False
        if changed[starts[0] :].any():
            raise CheckError("wrong output: the kernel wrote outside it")
        first, last = np.frombuffer(after, "<u4", 6, runtime.COUNTERS).reshape(2, 3)
        self.counts = Counts(*(last - first - [runtime.OWN_PACKETS, runtime.OWN_PACKETS, 0]).tolist())
        return self.counts

    @functools.lru_cache(maxsize=4)  # noqa: B019  # a worker has one device, and a repeated run changes nothing
    def _emulate(self, binary: bytes, image: bytes) -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            (path := Path(scratch, BINARY)).write_bytes(binary)
            path.chmod(0o700)
            # v67 is the CPU that every QEMU has.
            command = [str(install.find_emulator("hexagon")), "-cpu", "v67", *self._flags, str(path)]
            done = subprocess.run(command, cwd=scratch, input=image, capture_output=True)
        if done.returncode or len(done.stdout) != len(image):
            said = first_line(done.stderr.decode(errors="replace") or "-")
            raise RunError(f"the emulator stopped with {describe_exit(done.returncode)}: {said}")
        return done.stdout
