"""`workbench doctor`: what this machine can do, and how to get the rest."""

import importlib.util
from dataclasses import dataclass

from workbench.common import host
from workbench.common.workers.worker import WorkerError, call_in_worker
from workbench.lab.devices.emulators import install
from workbench.lab.devices.opencl.drivers import device_facts, reason_no_device

TRIAL_SECONDS = 120
REINSTALL = "run `make env`, or pip install apache-tvm==0.27.0.post1 apache-tvm-ffi==0.1.14.post1"


@dataclass(frozen=True)
class Finding:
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

    qemu, has_arm, no_opencl = install.find_emulator("hexagon"), install.ARM_ROOT.exists(), reason_no_device()
    return [
        _examine_tvm(),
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
        *_examine_cuda(),
    ]


def _examine_tvm() -> Finding:
    try:
        works, detail = True, call_in_worker(_try_tvm, timeout=TRIAL_SECONDS)
    except WorkerError as error:
        works, detail = False, f"{error}; {REINSTALL}"
    return Finding("Compile and tune with TVM", works, detail, required=True)


def _examine_cuda() -> list[Finding]:
    try:
        compiling, running = call_in_worker(_try_cuda, timeout=TRIAL_SECONDS)
    except WorkerError as error:
        compiling = running = False, str(error)
    return [Finding("Compile CUDA", *compiling), Finding("Run CUDA kernels", *running)]


def _try_tvm() -> str:
    """Serialise, build and run a kernel. Serialising segfaults with the wrong apache-tvm-ffi, and tuning needs it."""
    import numpy as np
    import tvm

    from workbench.compiler.targets.cpu import Cpu
    from workbench.compiler.targets.resolving import resolve_target
    from workbench.runtime.targets import describe

    x, target = tvm.te.placeholder((8,)), resolve_target()
    module = tvm.IRModule({"main": tvm.te.create_prim_func([x, tvm.te.compute((8,), lambda i: x[i] * 2)])})
    data, result = tvm.runtime.tensor(np.ones(8, "float32")), tvm.runtime.empty((8,), "float32")
    tvm.tirx.build(tvm.ir.load_json(tvm.ir.save_json(module)), target)(data, result)
    assert (result.numpy() == 2).all(), "a compiled kernel gave a wrong result"
    cpu = Cpu.of(target)
    return f"{tvm.__version__}, {describe(target)}, {cpu.registers} registers of {cpu.lanes} floats"


def _try_cuda() -> tuple[tuple[bool, str], tuple[bool, str]]:
    """Return whether CUDA compiles and whether it runs, each with the details or with what is missing."""
    import tvm

    from workbench.runtime import cuda, nvrtc

    if no_compiler := nvrtc.reason_missing():
        compiling = False, no_compiler
    else:
        nvrtc.compile_source("#include <cuda_fp16.h>\n#include <mma.h>\n__global__ void nothing() {}", "sm_80")
        compiling = True, f"{nvrtc.name()}, for {nvrtc.architectures()[0]} to {nvrtc.architectures()[-1]}"
    if (no_runtime := cuda.load_runtime()) or not tvm.cuda().exist:
        return compiling, (False, no_runtime or "TVM finds no GPU; its runtime needs a driver for CUDA 13")
    return compiling, (True, str(tvm.cuda().device_name))
