"""Lets TVM run CUDA with a driver and the `cuda` extra alone. By itself it looks only in a CUDA toolkit."""

import contextlib
import ctypes
import os
import re
from pathlib import Path

import tvm
from tvm.support import nvcc

from workbench.common.errors import first_line
from workbench.runtime import nvrtc

TVM_LIBRARIES = Path(tvm.__file__).parent / "lib"
RUNTIME, CUDART = TVM_LIBRARIES / "libtvm_runtime_cuda.so", "libcudart.so.13"
# Fast maths replaces these functions, each with its number of arguments. Its powf is NaN for a negative base.
APPROXIMATED = dict.fromkeys(("sinf", "cosf", "tanf", "tanhf", "expf", "exp10f", "logf", "log2f", "log10f"), 1)
APPROXIMATED["powf"] = 2
# Where TVM itself compiles, these variables switch off the rest of fast maths.
PRECISE = {
    "TVM_CUDA_NVCC_NO_FAST_MATH": "1",
    "TVM_CUDA_NVRTC_EXTRA_OPTS": "--ftz=false --prec-div=true --prec-sqrt=true",
}


def cudart_file() -> Path | None:
    path = nvrtc.wheel_file("nvidia-cuda-runtime", f"nvidia/cu13/lib/{CUDART}")
    return path if path and path.exists() else None


def load_runtime() -> str | None:
    """Load TVM's CUDA runtime, or return why that fails. TVM tries it on import, and hides a failure."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "there is no NVIDIA driver"
    with contextlib.suppress(OSError):  # the next error names it
        ctypes.CDLL(str(cudart_file() or CUDART))
    try:
        ctypes.CDLL(str(RUNTIME))
    except OSError as error:
        return f"{first_line(error)}; {nvrtc.REMEDY}"
    return None


def with_precise_functions(source: str, _target: object = None) -> str:
    """Call libdevice's functions by their own names, since an RPC server compiles the source with TVM's fast maths."""
    names = [
        f'extern "C" __device__ float __nv_{name}({", ".join(["float"] * count)});\n#define {name} __nv_{name}\n'
        for name, count in APPROXIMATED.items()
        if re.search(rf"\b{name}\b", source)
    ]
    return f"#ifdef __CUDA_ARCH__\n{''.join(names)}#endif\n{source}" if names else source


def _compile(source: str) -> bytearray:
    """Compile for the current target, or else for this machine's GPU."""
    if os.environ.get("TVM_CUDA_COMPILE_MODE") or nvrtc.reason_missing():
        for name, value in PRECISE.items():
            os.environ.setdefault(name, value)
        return nvcc.tvm_callback_cuda_compile(source)
    version = nvcc.get_target_compute_version(tvm.target.Target.current(allow_none=True))
    return bytearray(nvrtc.compile_source(source, f"sm_{version.replace('.', '')}").cubin)


def set_up() -> None:
    load_runtime()
    tvm.register_global_func("tvm_callback_cuda_compile", _compile, override=True)
    tvm.register_global_func("tvm_callback_cuda_postproc", with_precise_functions, override=True)
