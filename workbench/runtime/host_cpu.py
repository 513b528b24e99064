"""This machine's CPU as a target: LLVM's name for it, corrected by what the machine really offers."""

from typing import Any

from tvm.target import Target, codegen

from workbench.common import host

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
    config: dict[str, Any] = {"mcpu": codegen.llvm_get_system_cpu()}
    if flags := host.cpu_flags():
        by_name = Target({"kind": "llvm", "mtriple": codegen.llvm_get_system_triple()} | config)
        named = set(map(str, codegen.llvm_get_cpu_features(by_name)))
        wrong = [name for name, flag in FEATURES.items() if (name in named) != (flag in flags)]
        changes = [f"-{name}" if name in named else f"+{name}" for name in wrong if name in (*named, *WORTH_ADDING)]
        config |= {"mattr": changes} if changes else {}
    return config
