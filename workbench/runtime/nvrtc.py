"""NVIDIA's compiler, from the wheels of the `cuda` extra. It needs no GPU, driver or toolkit."""

import functools
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from workbench.common.errors import RunError, first_line

REMEDY = "run `make env`, or pip install 'tvm-workbench[cuda]'"
HEADERS = {
    "nvidia-cuda-runtime-cu12": "nvidia/cuda_runtime/include",
    "nvidia-cuda-nvcc-cu12": "nvidia/cuda_nvcc/include",
    "nvidia-cuda-cccl-cu12": "nvidia/cuda_cccl/include",
}
# TVM's options that affect the code, without fast maths. The cache is off, as it drops the assembler's report.
OPTIONS = (
    *("-default-device", "--device-int128", "--ptxas-options=--register-usage-level=10"),
    *("--ptxas-options=-v", "--no-cache", "-w", "-DINFINITY=__int_as_float(0x7f800000)"),
)


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str


def wheel_file(package: str, path: str) -> Path | None:
    try:
        return Path(str(metadata.distribution(package).locate_file(path)))
    except metadata.PackageNotFoundError:
        return None


@functools.cache
def reason_missing() -> str | None:
    try:
        from cuda.bindings import nvrtc
    except ImportError:
        return f"cuda-bindings is missing; {REMEDY}"
    if absent := [package for package, path in HEADERS.items() if not wheel_file(package, path)]:
        return f"the headers in {', '.join(absent)} are missing; {REMEDY}"
    try:
        return None if nvrtc.nvrtcVersion()[1:] >= (12, 9) else f"NVRTC is older than 12.9; {REMEDY}"
    except RuntimeError:
        return f"NVRTC is missing; {REMEDY}"


def _nvrtc() -> Any:
    if reason := reason_missing():
        raise RunError(f"CUDA cannot be compiled: {reason}")
    from cuda.bindings import nvrtc

    return nvrtc


def name() -> str:
    return "NVRTC {}.{}".format(*_nvrtc().nvrtcVersion()[1:])


def architectures() -> list[str]:
    return [f"sm_{number}" for number in _nvrtc().nvrtcGetSupportedArchs()[1]]


def knows(architecture: str) -> bool:
    """Whether NVRTC can compile for an architecture. sm_90a counts as sm_90."""
    return not reason_missing() and architecture.rstrip("af") in architectures()


@functools.lru_cache(maxsize=2)
def compile_source(source: str, architecture: str) -> Compiled:
    """Compile CUDA source, or raise RunError with the compiler's first error."""
    nvrtc = _nvrtc()
    if not knows(architecture):
        raise RunError(f"{name()} does not know {architecture}; it has {', '.join(architectures())}")
    includes = [f"-I{wheel_file(package, path)}" for package, path in HEADERS.items()]
    options = [each.encode() for each in (f"-arch={architecture}", *OPTIONS, *includes)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])

    def read(part: str) -> bytes:
        content = bytearray(getattr(nvrtc, f"nvrtcGet{part}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{part}")(program, content)
        return bytes(content)

    try:
        (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = read("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if failure:
            errors = [line for line in log.splitlines() if "error" in line or "fatal" in line]
            cause = first_line("\n".join(errors) or log or failure.name)
            raise RunError(f"{name()} refuses the source for {architecture}: {cause}")
        return Compiled(read("CUBIN"), read("PTX").rstrip(b"\0").decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
