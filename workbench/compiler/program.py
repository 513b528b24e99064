"""A compiled model: call it, export it to a folder, load it in another process."""

import functools
import json
import os
import threading
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pydantic
import tvm
from tvm import relax

from workbench.checking import Example
from workbench.compiler.library import Library
from workbench.compiler.network import as_array
from workbench.errors import InputError, first_line
from workbench.files import replacing_folder
from workbench.host import usable_cpus
from workbench.targets import parse_target, require_runnable

ALIGNMENT = 64
HUGE_PAGE = 2 * 1024 * 1024
MANIFEST, WEIGHTS, EXAMPLE = "program.json", "weights.bin", "example.npz"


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
        return int(json.loads(self.target).get("num-cores", 1))

    @property
    def flops(self) -> int:
        return sum(self.kernels[kernel].flops for kernel, _, _ in self.sites)

    @property
    def weight_bytes(self) -> int:
        return sum(size * np.dtype(dtype).itemsize for _, size, dtype in self.weights)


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


_pool = threading.local()  # TVM has one for each thread


def use_threads(threads: int) -> None:
    """Size TVM's pool. Left alone it uses half the cores, and pins threads outside the process's CPU mask."""
    if getattr(_pool, "threads", None) == threads:  # resizing costs as much as a small model's call
        return
    _pool.threads = threads
    os.environ.setdefault("TVM_BIND_THREADS", "0")
    cpus, share_all_cores = usable_cpus(), -3
    pool = [str(cpus[number % len(cpus)]) for number in range(max(threads, len(cpus)))]
    tvm.get_global_func("runtime.config_threadpool")(share_all_cores, threads, pool)


class Program:
    """Takes numpy arrays and returns an array, or a tuple of them."""

    def __init__(
        self, library: Library, manifest: Manifest, weights: np.ndarray, example: Example | None = None
    ) -> None:
        self.library, self.manifest, self._weights = library, manifest, weights
        self.target = parse_target(manifest.target)
        self.threads = manifest.threads
        self.example = example

    @property
    def flops(self) -> int:
        return self.manifest.flops

    @property
    def weights(self) -> list[np.ndarray]:
        return [np.frombuffer(self._weights, dtype, size, start) for start, size, dtype in self.manifest.weights]

    def __call__(self, *inputs: Any) -> Any:
        outputs = self.run(*inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def run(self, *inputs: Any) -> tuple[np.ndarray, ...]:
        """Like calling the program, but always returns a tuple."""
        if self.threads > 1:
            use_threads(self.threads)
        return self.as_arrays(self._main(*self.arguments(inputs)))

    def new_vm(self) -> relax.VirtualMachine:
        return relax.VirtualMachine(device=self._device, rt_mod=self.library.module)

    def arguments(self, inputs: Sequence[Any]) -> list[Any]:
        """What the VM's `main` takes: these inputs, checked, then the weights."""
        return [tvm.runtime.tensor(array, self._device) for array in self.checked(inputs)] + self._weight_tensors

    def checked(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        specs = self.manifest.inputs
        if len(inputs) != len(specs):
            raise InputError(f"the program takes {len(specs)} input(s), got {len(inputs)}")
        arrays = []
        for number, (value, spec) in enumerate(zip(inputs, specs, strict=True)):
            array = as_array(value)
            if spec and not (spec.fits(array) and array.dtype == spec.dtype):
                raise InputError(
                    f"input {number} must be {spec.dtype} of shape {spec.shape}, "
                    f"got {array.dtype} of shape {list(array.shape)}"
                )
            arrays.append(np.asarray(array, order="C"))
        return arrays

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
            self.library.write(draft)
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
            return cls(Library.read(folder, parse_target(manifest.target)), manifest, weights, example)
        except (OSError, ValueError, RuntimeError, zipfile.BadZipFile) as error:
            raise InputError(f"{folder} is not a whole exported program: {first_line(error)}") from error

    @functools.cached_property
    def _main(self) -> Any:
        self._vm = self.new_vm()  # the function does not keep its VM alive
        return self._vm["main"]

    @functools.cached_property
    def _device(self) -> Any:
        require_runnable(self.target)
        return tvm.device(self.target.get_target_device_type())

    @functools.cached_property
    def _weight_tensors(self) -> list[Any]:
        return [tvm.runtime.from_dlpack(view) for view in self.weights]
