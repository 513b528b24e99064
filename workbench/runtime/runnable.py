"""What this machine's CPU offers, and whether this machine can run a target's code."""

import re
from typing import Any

import tvm
from tvm.target import Target, codegen

from workbench.common import host
from workbench.common.errors import NoDeviceError
from workbench.runtime.targets import describe, is_gpu, is_native, triple_of

# LLVM's names for the features that generated code may use, and Linux's.
FEATURES = {
    **{name: name for name in ("avx", "avx2", "fma", "f16c", "bmi2")},
    **{f"avx512{name}": f"avx512{name}" for name in ("f", "bw", "dq", "vl", "cd", "vbmi")},
    **{f"avx512{name}": f"avx512_{name}" for name in ("vnni", "bf16", "fp16", "vbmi2")},
    "avxvnni": "avx_vnni",
    **{name: name for name in ("sve", "sve2", "sme", "sme2", "i8mm", "bf16", "sha3")},
    **{"dotprod": "asimddp", "fullfp16": "asimdhp", "fp16fml": "asimdfhm", "rdm": "asimdrdm"},
    **{"complxnum": "fcma", "lse": "atomics", "rcpc": "lrcpc", "sve-bitperm": "svebitperm"},
}
# Only features that change the kernels are added, since each addition renames the target and so loses its records.
WORTH_ADDING = ("avx", "avx2", "fma", "avx512f", "dotprod")


def host_cpu() -> dict[str, Any]:
    """Describe this CPU for a target: LLVM's name for it, corrected by the features that it really has."""
    config: dict[str, Any] = {"mcpu": codegen.llvm_get_system_cpu()}
    if flags := host.cpu_flags():
        by_name = Target({"kind": "llvm", "mtriple": codegen.llvm_get_system_triple()} | config)
        named = set(map(str, codegen.llvm_get_cpu_features(by_name)))
        wrong = [name for name, flag in FEATURES.items() if (name in named) != (flag in flags)]
        changes = [f"-{name}" if name in named else f"+{name}" for name in wrong if name in (*named, *WORTH_ADDING)]
        config |= {"mattr": changes} if changes else {}
    return config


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
