"""A compiled model: call it, export it to a folder, load it in another process."""

import functools
import json
import os
import subprocess
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pydantic
import tvm
from tvm import relax

from workbench.compiler.network import as_array
from workbench.errors import InputError, first_line
from workbench.files import replacing_folder
from workbench.host import find_tool, usable_cpus
from workbench.targets import require_runnable

ALIGNMENT = 64
HUGE_PAGE = 2 * 1024 * 1024
MANIFEST, WEIGHTS, LIBRARY, EXAMPLE = "program.json", "weights.bin", "program.so", "example.npz"
# Where there is no linker, the VM's bytecode and the kernels' LLVM IR stand in for the library.
BYTECODE, KERNELS = "program.vm", "kernels.ll"


class TensorSpec(pydantic.BaseModel):
    shape: list[int | None]
    dtype: str

    def fits(self, array: np.ndarray) -> bool:
        sizes = zip(self.shape, array.shape, strict=False)
        return array.ndim == len(self.shape) and all(wanted in (None, given) for wanted, given in sizes)


class KernelInfo(pydantic.BaseModel):
    family: str
    schedule: Literal["tuned", "default", "fallback"]
    flops: int
    executed_flops: int
    bytes: int
    function: str  # the scheduled TensorIR, in TVM's JSON


class Manifest(pydantic.BaseModel):
    format_version: Literal[1] = 1
    target: str
    pipeline: str
    inputs: list[TensorSpec | None]
    weights: list[tuple[int, int, str]]  # offset in bytes, elements, dtype
    kernels: dict[str, KernelInfo]
    sites: list[tuple[str, tuple[str, ...], str]]  # kernel, layers, shapes
    in_order: bool

    @property
    def threads(self) -> int:
        return int(json.loads(self.target)["num-cores"])

    @property
    def weight_bytes(self) -> int:
        return sum(size * np.dtype(dtype).itemsize for _, size, dtype in self.weights)


class Example(NamedTuple):
    """Inputs with their reference outputs, kept so that a program can be checked wherever it is timed."""

    inputs: tuple[np.ndarray, ...]
    expected: tuple[np.ndarray, ...]
    tolerance: float

    def save(self, path: Path) -> None:
        np.savez(path, *self.inputs, *self.expected, inputs=len(self.inputs), tolerance=self.tolerance)

    @classmethod
    def load(cls, path: Path) -> "Example":
        with np.load(path) as stored:
            arrays, count = tuple(stored[f"arr_{n}"] for n in range(len(stored) - 2)), int(stored["inputs"])
            return cls(arrays[:count], arrays[count:], float(stored["tolerance"]))


def read_manifest(folder: Path) -> Manifest:
    try:
        return Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} is not an exported program of format 1: {first_line(error)}") from error


def aligned_bytes(size: int) -> np.ndarray:
    """numpy asks Linux for huge pages for large arrays, which spares the kernels many TLB misses."""
    alignment = HUGE_PAGE if size > HUGE_PAGE else ALIGNMENT
    block = np.empty(size + 2 * alignment, np.uint8)
    return block[-block.ctypes.data % alignment :][:size]


def pack_weights(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, list[tuple[int, int, str]]]:
    """One block in order of use, so that prefetching past a layer's weights fetches the next layer's."""
    offsets = np.cumsum([0, *(-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays)]).tolist()
    block = aligned_bytes(offsets[-1])
    block[:] = 0
    for array, start in zip(arrays, offsets, strict=False):
        block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
    return block, [(start, array.size, array.dtype.name) for array, start in zip(arrays, offsets, strict=False)]


def use_threads(threads: int) -> None:
    """Size TVM's pool. Left alone it uses half the cores, and pins threads outside the process's CPU mask."""
    os.environ.setdefault("TVM_BIND_THREADS", "0")
    cpus, share_all_cores = usable_cpus(), -3
    pool = [str(cpus[number % len(cpus)]) for number in range(max(threads, len(cpus)))]
    tvm.get_global_func("runtime.config_threadpool")(share_all_cores, threads, pool)


class Program:
    """Takes numpy arrays and returns an array, or a tuple of them."""

    def __init__(
        self, executable: tvm.runtime.Module, manifest: Manifest, weights: np.ndarray, example: Example | None = None
    ) -> None:
        self.executable, self.manifest, self._weights = executable, manifest, weights
        self.target = tvm.target.Target(json.loads(manifest.target))
        self.threads = manifest.threads
        self.example = example

    @property
    def flops(self) -> int:
        return sum(self.manifest.kernels[kernel].flops for kernel, _, _ in self.manifest.sites)

    def __call__(self, *inputs: Any) -> Any:
        outputs = self.run(*inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def run(self, *inputs: Any) -> tuple[np.ndarray, ...]:
        """Like calling the program, but always returns a tuple."""
        if self.threads > 1:
            use_threads(self.threads)
        return self.as_arrays(self._main(*self.arguments(inputs)))

    def new_vm(self) -> relax.VirtualMachine:
        require_runnable(self.target)
        return relax.VirtualMachine(self.executable, tvm.cpu())

    def arguments(self, inputs: Sequence[Any]) -> list[Any]:
        """What the VM's `main` takes: these inputs, checked, then the weights."""
        specs = self.manifest.inputs
        if len(inputs) != len(specs):
            raise InputError(f"the program takes {len(specs)} input(s), got {len(inputs)}")
        tensors = []
        for number, (value, spec) in enumerate(zip(inputs, specs, strict=True)):
            array = as_array(value)
            if spec and not (spec.fits(array) and array.dtype == spec.dtype):
                raise InputError(
                    f"input {number} must be {spec.dtype} of shape {spec.shape}, "
                    f"got {array.dtype} of shape {list(array.shape)}"
                )
            tensors.append(tvm.runtime.tensor(np.asarray(array, order="C")))
        return tensors + self._weight_tensors

    @classmethod
    def as_arrays(cls, result: Any) -> tuple[np.ndarray, ...]:
        if hasattr(result, "numpy"):
            return (result.numpy(),)
        return tuple(array for item in result for array in cls.as_arrays(item))

    def export(self, folder: str | Path) -> Path:
        """Write the program with its weights, for `workbench.load`."""
        folder = Path(folder)
        if folder.exists() and (folder.is_file() or (any(folder.iterdir()) and not (folder / MANIFEST).exists())):
            raise InputError(f"{folder} exists and is not an exported program; choose a new or empty folder")
        with replacing_folder(folder) as draft:
            self._write_code(draft)
            self._weights.tofile(draft / WEIGHTS)
            if self.example:
                self.example.save(draft / EXAMPLE)
            (draft / MANIFEST).write_text(self.manifest.model_dump_json())
        return folder

    @classmethod
    def load(cls, folder: str | Path) -> "Program":
        """Open an exported program. It holds native code, so load only folders that you trust."""
        folder = Path(folder)
        manifest = read_manifest(folder)
        try:
            weights = aligned_bytes((folder / WEIGHTS).stat().st_size)
            with (folder / WEIGHTS).open("rb") as file:
                file.readinto(weights.data)
            if any(start + size * np.dtype(dtype).itemsize > weights.size for start, size, dtype in manifest.weights):
                raise ValueError(f"{WEIGHTS} is cut short")
            example = Example.load(folder / EXAMPLE) if (folder / EXAMPLE).exists() else None
            return cls(_read_code(folder), manifest, weights, example)
        except (OSError, ValueError, RuntimeError, zipfile.BadZipFile) as error:
            raise InputError(f"{folder} is not a whole exported program: {first_line(error)}") from error

    @functools.cached_property
    def _main(self) -> Any:
        self._vm = self.new_vm()  # the function does not keep its VM alive
        return self._vm["main"]

    @functools.cached_property
    def _weight_tensors(self) -> list[Any]:
        views = [np.frombuffer(self._weights, dtype, size, start) for start, size, dtype in self.manifest.weights]
        return [tvm.runtime.from_dlpack(view) for view in views]

    def _write_code(self, folder: Path) -> None:
        if files := getattr(self.executable, "stored_files", None):
            for name, content in files.items():
                (folder / name).write_bytes(content)
        elif linker := find_tool("ld.lld", "cc"):

            def link(output: str, objects: list[str], **_: Any) -> None:
                subprocess.run([linker, "-shared", "-o", output, *objects], check=True)

            self.executable.export_library(str(folder / LIBRARY), fcompile=link)
        else:
            self.executable.write_to_file(str(folder / BYTECODE), "")
            for kernels in self.executable.imports:
                kernels.write_to_file(str(folder / KERNELS), "ll")


def _read_code(folder: Path) -> tvm.runtime.Module:
    files = {name: (folder / name).read_bytes() for name in (LIBRARY, BYTECODE, KERNELS) if (folder / name).exists()}
    # The loader caches libraries by path, and would serve the old code for a folder that was exported again.
    with tempfile.TemporaryDirectory() as private:
        for name, content in files.items():
            Path(private, name).write_bytes(content)
        if LIBRARY in files:
            executable = tvm.runtime.load_module(str(Path(private, LIBRARY)))
        else:
            executable = tvm.get_global_func("relax.ExecutableLoadFromFile")(str(Path(private, BYTECODE)))
            if KERNELS in files:
                executable.import_module(tvm.runtime.load_module(str(Path(private, KERNELS))))
    executable.stored_files = files
    return executable
