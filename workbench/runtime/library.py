"""A program's code as files: linking it for any target, and loading it again."""

import contextlib
import functools
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tvm

from workbench.common.errors import RunError, first_line
from workbench.common.host import find_tool
from workbench.common.migrations import is_cut_short
from workbench.runtime.manifest import CALLS, CONSTANTS
from workbench.runtime.runnable import reason_not_runnable
from workbench.runtime.targets import is_gpu, is_native, triple_of

LIBRARY = "program.so"
# Where there is no linker, the VM's bytecode and the kernels' LLVM IR stand in for the library.
BYTECODE, KERNELS = "program.vm", "kernels.ll"
# A GPU's code, for reading: the library holds its own copy. ROCm's is LLVM IR.
SOURCES = {"cuda": "kernels.cu", "opencl": "kernels.cl", "metal": "kernels.metal", "rocm": "kernels.amdgpu.ll"}
FILES = (LIBRARY, BYTECODE, KERNELS, CALLS, CONSTANTS, *SOURCES.values())
NDK = "TVM_NDK_CC"  # as in TVM: the NDK's clang++ for the phone's API level
# Threads may export at once. The real stderr is at the bottom of this stack, so the last thread to finish restores it.
_KEPT_STDERR: list[int] = []
_SWITCHING = threading.Lock()


def linker(target: tvm.target.Target) -> list[str] | None:
    triple = triple_of(target)
    if "android" in triple and os.environ.get(NDK):
        return [os.environ[NDK], "-shared", "-fPIC", "-lm"]
    if "apple" in triple:  # ld.lld writes only ELF
        flags = ["-arch", triple.split("-")[0].replace("aarch64", "arm64"), "-undefined", "dynamic_lookup"]
        if tool := find_tool("ld64.lld"):
            return [tool, *flags, "-dylib", "-platform_version", "macos", "11.0", "11.0"]
        return [tool, *flags, "-shared"] if is_native(target) and (tool := find_tool("cc")) else None
    tool = find_tool("ld.lld", "cc") if is_native(target) else find_tool("ld.lld")
    return [tool, "-shared"] if tool else None


class Part(NamedTuple):
    """Some of a program's kernels, whose machine code has been generated already."""

    module: tvm.runtime.Module
    code: bytes  # an object file


def link(module: tvm.runtime.Module, target: tvm.target.Target, parts: Sequence[Part] = ()) -> bytes:
    """If there are `parts`, they are all the kernels that the module imports."""
    if not (command := linker(target)):
        raise RunError(f"linking for {triple_of(target)} needs lld; `make env` installs it, as does apt or conda")

    def run_linker(output: str, objects: list[str], **_: Any) -> None:
        try:
            subprocess.run([*command, "-o", output, *objects], check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise RunError(f"{command[0]} failed: {first_line(getattr(error, 'stderr', None) or error)}") from error

    with tempfile.TemporaryDirectory() as scratch, quiet_stderr():
        path, objects = Path(scratch, LIBRARY), [f"{scratch}/{number}.o" for number in range(len(parts) + 1)]
        if parts:
            for name, part in zip(objects, parts, strict=False):
                Path(name).write_bytes(part.code)
            pack = tvm.get_global_func("runtime.ModulePackImportsToLLVM")
            pack(module, False, parts[0].module["_get_target_string"](), "").write_to_file(objects[-1])
            run_linker(str(path), objects)
        else:
            module.export_library(str(path), fcompile=run_linker)
        return path.read_bytes()


@contextlib.contextmanager
def quiet_stderr() -> Iterator[None]:
    """Silence stderr, where TVM's C++ warns about such things as each constant that it saves in a program."""
    with _SWITCHING, Path(os.devnull).open("wb") as nowhere:
        _KEPT_STDERR.append(os.dup(2))
        os.dup2(nowhere.fileno(), 2)
    try:
        yield
    finally:
        with _SWITCHING:
            os.dup2(_KEPT_STDERR[-1], 2)
            os.close(_KEPT_STDERR.pop())


def generated_code(hosts: Iterable[tvm.runtime.Module], target: tvm.target.Target) -> str:
    """Return the GPU code that these modules of kernels launch, or else their assembly."""
    if is_gpu(target):
        return "\n".join(device.inspect_source() for host in hosts for device in host.imports)
    return "\n".join(host.inspect_source("asm") for host in hosts if host.kind == "llvm")


class Library:
    """Either a module that was just built, or the files of one that was exported."""

    def __init__(
        self,
        target: tvm.target.Target,
        built: tvm.runtime.Module | None,
        files: Mapping[str, bytes],
        parts: Sequence[Part] = (),
    ) -> None:
        self._target, self._built, self.files = target, built, dict(files)
        for part in parts:
            assert built is not None
            built.import_module(part.module)
        # This is kept, because LLVM generates the machine code again for each link or first run.
        self._linked = link(built, target, parts) if parts else b""

    @classmethod
    def read(cls, folder: Path, target: tvm.target.Target) -> "Library":
        names = [name for name in FILES if (folder / name).exists()]
        if not {LIBRARY, BYTECODE} & set(names):
            raise FileNotFoundError(f"{LIBRARY} is missing")
        library = cls(target, None, {name: (folder / name).read_bytes() for name in names})
        if is_cut_short(library.files.get(LIBRARY, b"")):
            raise ValueError(f"{LIBRARY} is cut short")
        if not reason_not_runnable(target, library.holds_source):
            library.module = library._load()  # damage should show now, not at the first call
        return library

    @property
    def holds_source(self) -> bool:
        """Whether it is an export with CUDA source in place of machine code, as one made without a driver is."""
        return b'extern "C" __global__' in self.files.get(LIBRARY, b"")

    def write(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
        if self._built is None:
            return
        if source_name := SOURCES.get(self._target.kind.name):
            (folder / source_name).write_bytes(generated_code(self._built.imports, self._target).encode())
        needs_linking = linker(self._target) or is_gpu(self._target) or not is_native(self._target)
        code = [each for each in self._built.imports if each.kind != "c"]  # a program of views alone has none
        if needs_linking and code:
            self._linked = self._linked or link(self._built, self._target)
            (folder / LIBRARY).write_bytes(self._linked)
        else:
            with quiet_stderr():
                self._built.write_to_file(str(folder / BYTECODE), "")
            for kernels in code:
                kernels.write_to_file(str(folder / KERNELS), "ll")

    @functools.cached_property
    def module(self) -> tvm.runtime.Module:
        if self._built is None or is_gpu(self._target):
            return self._load()
        with contextlib.suppress(RuntimeError):  # a temporary folder may be mounted noexec
            if self._linked:
                return self._load()
        return self._built

    def _load(self) -> tvm.runtime.Module:
        # The loader caches libraries by path, and would serve the old code for a folder that was exported again.
        with tempfile.TemporaryDirectory() as private:
            self.write(folder := Path(private))
            if (folder / LIBRARY).exists():
                return tvm.runtime.load_module(str(folder / LIBRARY))
            module = tvm.get_global_func("relax.ExecutableLoadFromFile")(str(folder / BYTECODE))
            if (folder / KERNELS).exists():
                module.import_module(tvm.runtime.load_module(str(folder / KERNELS)))
            return module

    def source(self) -> str:
        """Return the GPU code, or else the assembly. The text is empty if the files do not hold it."""
        if self._built is not None:
            return generated_code(self._built.imports, self._target)
        return self.files.get(SOURCES.get(self._target.kind.name, ""), b"").decode()
