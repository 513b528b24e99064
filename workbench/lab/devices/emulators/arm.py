"""Runs 64-bit ARM code under QEMU, through TVM's own ARM runtime, to check its outputs."""

import socket
import struct
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tvm
from tvm.rpc.base import RPC_CODE_SUCCESS, recvall

from workbench.common.host import run_tool
from workbench.common.workers.worker import call_in_worker
from workbench.lab.devices.device import TvmDevice
from workbench.lab.devices.emulators import install
from workbench.runtime.example import Example
from workbench.runtime.manifest import EXAMPLE, read_manifest
from workbench.runtime.targets import parse_target, threads_of, triple_of

SLOWEST_FLOPS = 5e6

# Calls rpc.ServerLoop(0) through TVM's C interface: an RPC server on the socket that is standard input.
SERVER = """
    .globl _start
_start:
    adr x0, name
    adr x1, function
    bl TVMFFIFunctionGetGlobal
    ldr x0, function
    adr x1, argument
    mov w2, 1
    adr x3, result
    bl TVMFFIFunctionCall
    mov x8, 94  // exit_group
    svc 0

    .data
    .balign 8
name:     .quad text, 14
function: .quad 0
argument: .quad 1, 0  // an integer, 0
result:   .quad 0, 0
text:     .ascii "rpc.ServerLoop"
"""


def reason_not_emulated(target: tvm.target.Target) -> str | None:
    if target.kind.name != "llvm" or triple_of(target) != "aarch64-linux-gnu":
        return "only CPU code for aarch64-linux-gnu can be emulated"
    if not (install.find_emulator("aarch64") and install.has_arm_runtime()):
        return "emulating it needs `workbench get-emulators --arm`"
    return None


def emulate(folder: Path) -> float:
    """Run an exported program under QEMU, and return its error on its example."""
    return call_in_worker(_check, folder, timeout=60 + 4 * read_manifest(folder).flops / SLOWEST_FLOPS)


def _check(folder: Path) -> float:
    return EmulatedArm(parse_target(read_manifest(folder).target)).open(folder).check(Example.load(folder / EXAMPLE))


class EmulatedArm(TvmDevice):
    """An RPC server under QEMU. It checks outputs, but its times mean nothing."""

    def __init__(self, target: tvm.target.Target) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            super().__init__(target, False, self._start(Path(scratch)))
            self.use_threads(threads_of(target))  # once it answers, the server no longer needs its file

    def load(self, built: Any) -> Any:
        assert self._session
        with tempfile.NamedTemporaryFile(suffix=".so") as file:  # the emulator sees this machine's files
            file.write(built)
            file.flush()
            return self._session.get_function("ffi.ModuleLoadFromFile")(file.name)

    def _start(self, scratch: Path) -> tvm.rpc.RPCSession:
        libraries = install.ARM_ROOT / "lib"
        run_tool("llvm-mc", "-triple=aarch64-linux-gnu", "-filetype=obj", "-o", "code.o", folder=scratch, stdin=SERVER)
        linked = [libraries / name for name in install.ARM_RUNTIME]
        loader = f"--dynamic-linker={libraries / 'ld-linux-aarch64.so.1'}"
        run_tool("ld.lld", "code.o", *linked, loader, "--allow-shlib-undefined", "-o", "server", folder=scratch)
        command = [f"{install.find_emulator('aarch64')}", "-E", f"LD_LIBRARY_PATH={libraries}", f"{scratch}/server"]

        def answer(listener: socket.socket) -> None:
            with listener.accept()[0] as connection:
                _, key_size = struct.unpack("<ii", recvall(connection, 8))
                recvall(connection, key_size)
                connection.sendall(struct.pack("<ii", RPC_CODE_SUCCESS, 0))
                self._server = subprocess.Popen(command, stdin=connection.fileno())  # it ends when the socket closes

        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
            thread.submit(answer, listener)
            return tvm.rpc.connect(*listener.getsockname())
