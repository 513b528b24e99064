"""`workbench doctor`: what this machine can do, and how to get the rest."""

import importlib.util
from collections.abc import Callable
from typing import NamedTuple

from workbench.common import host
from workbench.common.errors import RunError
from workbench.common.workers.worker import WorkerError, call_in_worker
from workbench.lab.devices.emulators import install
from workbench.lab.devices.opencl.drivers import device_facts, reason_no_device

TRIAL_SECONDS = 120
REINSTALL = "run `make env`, or pip install apache-tvm==0.27.0.post1 apache-tvm-ffi==0.1.14.post1"


class Finding(NamedTuple):
    ability: str
    works: bool
    detail: str
    required: bool = False


def examine() -> list[Finding]:
    def package(ability: str, name: str, remedy: str, required: bool = False) -> Finding:
        found = importlib.util.find_spec(name) is not None
        return Finding(ability, found, f"{name} {host.versions().get(name, '')}" if found else remedy, required)

    def tool(ability: str, names: tuple[str, ...], remedy: str) -> Finding:
        path = host.find_tool(*names)
        return Finding(ability, bool(path), path or remedy)

    qemu, has_arm, no_opencl = install.find_emulator("hexagon"), install.has_arm_runtime(), reason_no_device()
    return [
        _tried("Compile and tune with TVM", _try_tvm, required=True),
        package("Import models", "torch", "pip install torch torchvision", required=True),
        package("Run notebooks", "papermill", "pip install papermill ipykernel", required=True),
        package("Evolutionary search", "xgboost", "pip install xgboost-cpu"),
        package("Bayesian search", "bayes_opt", "pip install bayesian-optimization", required=True),
        package("Compare with ONNX Runtime", "onnxruntime", "pip install onnxruntime"),
        package("Compare with OpenVINO", "openvino", "pip install openvino"),
        tool("Compare with torch.compile", ("c++", "g++", "clang++"), "install a C++ compiler"),
        tool(
            "Export native libraries", ("ld.lld", "cc"), "install lld; until then exports hold LLVM IR and load slower"
        ),
        tool("Build for other devices", ("ld.lld",), "install lld"),
        tool("Assemble for emulators", ("llvm-mc",), "install LLVM's tools: conda's llvm-tools, or Debian's llvm"),
        Finding("Emulate Hexagon", bool(qemu), qemu or install.REMEDY),
        Finding("Emulate ARM", has_arm, str(install.ARM_ROOT) if has_arm else "`workbench get-emulators --arm`"),
        Finding("Run OpenCL kernels", not no_opencl, no_opencl or device_facts("").name),
        _tried("Compile CUDA", _try_compiling_cuda),
        _tried("Run CUDA kernels", _try_running_cuda),
    ]


def _tried(ability: str, trial: Callable[[], str], required: bool = False) -> Finding:
    """Call `trial` in a worker, since a broken TVM may crash. It returns the details, or raises what is missing."""
    try:
        return Finding(ability, True, call_in_worker(trial, timeout=TRIAL_SECONDS), required)
    except WorkerError as error:
        return Finding(ability, False, f"{error}; {REINSTALL}" if required else str(error), required)


def _try_tvm() -> str:
    import tvm

    from workbench.compiler.targets.cpu import Cpu
    from workbench.compiler.targets.resolving import resolve_target
    from workbench.lab.devices.device import OwnCpu
    from workbench.lab.devices.finding import try_tiny_kernel
    from workbench.runtime.targets import describe

    cpu = Cpu.of(target := resolve_target())
    try_tiny_kernel(OwnCpu(), str(target))
    return f"{tvm.__version__}, {describe(target)}, {cpu.registers} registers of {cpu.lanes} floats"


def _try_compiling_cuda() -> str:
    from workbench.runtime import nvrtc

    if reason := nvrtc.reason_missing():
        raise RunError(reason)
    nvrtc.compile_source("#include <cuda_fp16.h>\n#include <mma.h>\n__global__ void nothing() {}", "sm_80")
    return f"{nvrtc.name()}, for {nvrtc.architectures()[0]} to {nvrtc.architectures()[-1]}"


def _try_running_cuda() -> str:
    import tvm

    from workbench.runtime import cuda

    if (reason := cuda.load_runtime()) or not tvm.cuda().exist:
        raise RunError(reason or "TVM finds no GPU; its runtime needs a driver for CUDA 13")
    return str(tvm.cuda().device_name)
