"""Whether this machine can run a target's code."""

import re

import tvm
from tvm.target import Target, codegen

from workbench.common.errors import NoDeviceError
from workbench.runtime.host_cpu import FEATURES, host_cpu
from workbench.runtime.targets import describe, is_gpu, is_native, triple_of


def reason_not_runnable(target: Target, from_source: bool = False) -> str | None:
    """Say why the target's code cannot run here, if so. An instruction that the CPU lacks would kill the process.

    GPU code that is loaded `from_source` is compiled for whichever GPU there is.
    """
    if not is_native(target):
        return f"{triple_of(target)} code cannot run on this {codegen.llvm_get_system_triple()} machine"
    if is_gpu(target):
        kind = target.kind.name
        if not (tvm.runtime.enabled(kind) and tvm.device(kind).exist):
            return f"TVM finds no {kind} device here"
        return _other_architecture(target.attrs["arch"]) if kind == "cuda" and not from_source else None
    here = Target({"kind": "llvm", "mtriple": codegen.llvm_get_system_triple()} | host_cpu())
    missing = set(codegen.llvm_get_cpu_features(target)) - set(codegen.llvm_get_cpu_features(here))
    lacking = sorted(str(name) for name in missing if name in FEATURES or name.startswith(("avx", "fma", "amx", "sve")))
    return f"{describe(target)} needs {', '.join(lacking)}, which this CPU lacks" if lacking else None


def _other_architecture(architecture: str) -> str | None:
    """Say why this GPU cannot run the code. Code runs on later minor versions too, unless it is like sm_90a."""
    major, minor = map(int, tvm.device("cuda").compute_version.split("."))
    wanted = divmod(int(re.sub(r"\D", "", architecture)), 10)
    if wanted == (major, minor) or (wanted[0] == major and wanted[1] < minor and not architecture.endswith("a")):
        return None
    return f"{architecture} code cannot run on this machine's sm_{major}{minor} GPU, whose own target is cuda"


def require_runnable(target: Target, from_source: bool = False) -> None:
    if reason := reason_not_runnable(target, from_source):
        raise NoDeviceError(f"{reason}; give an rpc_key to run it on a device")
