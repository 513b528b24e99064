"""Loads a bundle's program through TVM's C interface."""

import contextlib
import ctypes
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from workbench.cli.bundled.tvm_calls import DEVICE, Runtime, Value
from workbench.common.errors import RunError, first_line
from workbench.lab.timing.clock import Runner, Timed, clocked
from workbench.runtime.arrays import aligned_bytes
from workbench.runtime.checking import Arrays

RUNTIME, CUBIN = "runtime", "kernels.cubin"
CPU, CUDA = 1, 2  # DLPack's device types
EXISTS, COMPUTE_VERSION, DEVICE_NAME = 0, 4, 5  # TVM's device attributes
POOLED_ALLOCATOR = 2


def open_gpu(runtime: Runtime, folder: Path, architecture: str) -> str:
    """Load CUDA, and return the GPU's name. TVM calls back for machine code when it loads CUDA source."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise RunError(f"there is no NVIDIA driver: {error}") from error
    for cudart in ("libcudart.so.13", folder / RUNTIME / "libcudart.so.13"):  # PyTorch's, if that is loaded
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(cudart))
            break
    ctypes.CDLL(str(folder / RUNTIME / "libtvm_runtime_cuda.so"))
    if not runtime.call("runtime.GetDeviceAttr", CUDA, 0, EXISTS):
        raise RunError("TVM finds no GPU; its runtime needs a driver for CUDA 13")
    found = "sm_" + runtime.call("runtime.GetDeviceAttr", CUDA, 0, COMPUTE_VERSION).replace(".", "")

    def machine_code() -> bytes:
        if found == architecture.rstrip("af") and (folder / CUBIN).exists():
            return (folder / CUBIN).read_bytes()
        if not shutil.which("nvcc"):
            raise RunError(f"the bundle has no machine code for this GPU ({found}), and there is no nvcc on the path")
        with tempfile.TemporaryDirectory() as scratch:
            flags = ["--cubin", f"-arch={found}", "-w", "-o", str(cubin := Path(scratch, CUBIN))]
            done = subprocess.run(["nvcc", *flags, folder / "kernels.cu"], capture_output=True, text=True)
            if done.returncode:
                raise RunError(f"nvcc refuses kernels.cu for {found}: {first_line(done.stderr)}")
            return cubin.read_bytes()

    runtime.register("tvm_callback_cuda_compile", machine_code)
    return runtime.call("runtime.GetDeviceAttr", CUDA, 0, DEVICE_NAME)


def open_program(runtime: Runtime, folder: Path, manifest: dict[str, Any], on_gpu: bool) -> Runner:
    device = CUDA if on_gpu else CPU
    library = runtime.call("ffi.ModuleLoadFromFile", str(folder / "program.so"))
    vm = runtime.call(runtime.member(library, "vm_load_executable"))
    devices = [number for each in dict.fromkeys([device, CPU]) for number in (each, 0, POOLED_ALLOCATOR)]
    runtime.call(runtime.member(vm, "vm_initialization"), *devices)
    block = aligned_bytes((folder / "weights.bin").stat().st_size)
    with (folder / "weights.bin").open("rb") as file:
        file.readinto(block.data)
    views = [np.frombuffer(block, dtype, size, start) for start, size, dtype in manifest["weights"]]
    weights = [runtime.tensor(each, device) if on_gpu else runtime.view(each) for each in views]
    wait = runtime.bound("runtime.Device_StreamSync", Value(DEVICE, 0, device), 0)
    extra = len(manifest.get("watched", ())) + len(manifest.get("state", ()))  # these follow the outputs

    def call_on(inputs: Arrays) -> Callable[[], Any]:
        return runtime.bound(runtime.member(vm, "main"), *(runtime.tensor(each, device) for each in inputs), *weights)

    def timed(inputs: Arrays) -> Timed:
        main = call_on(inputs)

        def call() -> None:
            result = main()
            wait()
            runtime.release(result)

        return clocked(call)

    return Runner(lambda *inputs: runtime.arrays(call_on(inputs)())[: -extra or None], timed)
