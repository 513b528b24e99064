"""`workbench doctor`: what this machine can do, and how to get the rest."""

import importlib.util
import json
import subprocess
import sys
from dataclasses import dataclass

from workbench.common import host
from workbench.common.errors import first_line
from workbench.lab.devices.emulators import install
from workbench.lab.devices.opencl.drivers import device_facts, reason_no_device

# Serialising a module is what segfaults with the wrong apache-tvm-ffi, and all of tuning depends on it.
TVM_TRIAL = """
import sys
sys.modules["torch"] = None
import numpy, tvm
from workbench.compiler.targets.cpu import Cpu
from workbench.runtime.targets import describe
from workbench.compiler.targets.resolving import resolve_target
x = tvm.te.placeholder((8,))
module = tvm.IRModule({"main": tvm.te.create_prim_func([x, tvm.te.compute((8,), lambda i: x[i] * 2)])})
target = resolve_target()
data, result = tvm.runtime.tensor(numpy.ones(8, "float32")), tvm.runtime.empty((8,), "float32")
tvm.tirx.build(tvm.ir.load_json(tvm.ir.save_json(module)), target)(data, result)
assert (result.numpy() == 2).all(), "a compiled kernel gave a wrong result"
cpu = Cpu.of(target)
print(f"{tvm.__version__}, {describe(target)}, {cpu.registers} registers of {cpu.lanes} floats")
"""
# It names cuda-bindings, NVRTC or the headers, whichever is missing.
CUDA_TRIAL = """
import json, sys
sys.modules["torch"] = None
from workbench.runtime import cuda, nvrtc
import tvm
if not (lack := nvrtc.reason_missing()):
    nvrtc.compile_source("#include <cuda_fp16.h>\\n#include <mma.h>\\n__global__ void nothing() {}", "sm_80")
    known = nvrtc.architectures()
compiling = not lack, lack or f"{nvrtc.name()}, for {known[0]} to {known[-1]}"
lack = cuda.load_runtime() or ("" if tvm.cuda().exist else "TVM finds no GPU; its runtime needs a driver for CUDA 13")
print(json.dumps([compiling, (not lack, lack or tvm.cuda().device_name)]))
"""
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

    return [
        _try_tvm(),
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
        Finding("Emulate Hexagon", bool(qemu := install.find_emulator("hexagon")), qemu or install.REMEDY),
        Finding(
            "Emulate ARM",
            arm := install.ARM_ROOT.exists(),
            str(install.ARM_ROOT) if arm else "`workbench get-emulators --arm`",
        ),
        Finding("Run OpenCL kernels", not (lack := reason_no_device()), lack or device_facts("").name),
        *_try_cuda(),
    ]


def _try_tvm() -> Finding:
    works, said = _try(TVM_TRIAL)
    return Finding("Compile and tune with TVM", works, said if works else f"{said}; {REINSTALL}", required=True)


def _try_cuda() -> list[Finding]:
    works, said = _try(CUDA_TRIAL)
    compiling, running = json.loads(said) if works else [(False, said)] * 2
    return [Finding("Compile CUDA", *compiling), Finding("Run CUDA kernels", *running)]


def _try(script: str) -> tuple[bool, str]:
    """Whether it ran, in a process that may crash, and what it printed or why it failed."""
    try:
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    except subprocess.TimeoutExpired:
        return False, "it hangs"
    if done.returncode < 0:
        return False, f"it crashes with signal {-done.returncode}"
    if done.returncode:
        return False, first_line(done.stderr.strip().rpartition("\n")[2])
    return True, done.stdout.strip()
