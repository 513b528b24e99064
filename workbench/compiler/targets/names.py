"""The names that users have for targets: device presets, and the strings of older TVM."""

import re
import shlex
from typing import Any

from workbench.common.errors import InputError, as_input_error
from workbench.common.validation import nearest


def _arm(triple: str, cpu: str, cores: int) -> dict[str, Any]:
    return {"kind": "llvm", "mtriple": triple, "mcpu": cpu, "mattr": ["+neon"], "num-cores": cores}


def _cuda(arch: str) -> dict[str, Any]:
    limits = {"max_threads_per_block": 1024, "max_shared_memory_per_block": 49152, "thread_warp_size": 32}
    return {"kind": "cuda", "arch": arch} | limits


# Chips with big and little cores count only the big ones, which is where TVM's runtime puts its threads.
_RK3399 = _arm("aarch64-linux-gnu", "cortex-a72", 2)
_PHONE = _arm("aarch64-linux-android", "cortex-a73", 4)
_OPENCL = {"kind": "opencl", "max_threads_per_block": 256, "max_shared_memory_per_block": 32768}
_MALI = _OPENCL | {"device": "mali", "keys": ["mali", "opencl", "gpu"]}
_ADRENO = _OPENCL | {"device": "adreno", "keys": ["adreno", "opencl", "gpu", "texture"], "host": _PHONE}

PRESETS: dict[str, dict[str, Any]] = {
    "rasp3b": _arm("armv7l-linux-gnueabihf", "cortex-a53", 4) | {"mfloat-abi": "hard"},
    "rk3399": _RK3399,
    "pixel2": _PHONE,
    "p20pro": _PHONE,
    "mate10pro": _PHONE,
    "mali-t860": _MALI | {"host": _RK3399},
    "adreno": _ADRENO,
    "1080ti": _cuda("sm_61"),
    "titanx": _cuda("sm_52"),
    "tx2": _cuda("sm_62") | {"host": _arm("aarch64-linux-gnu", "cortex-a57", 4)},
    "gfx900": {"kind": "rocm", "mcpu": "gfx900", "mtriple": "amdgcn-amd-amdhsa-hcc"},
    "apple-m1": {"kind": "metal", "max_shared_memory_per_block": 32768, "max_threads_per_block": 1024}
    | {"thread_warp_size": 32, "host": _arm("arm64-apple-macos", "apple-m1", 4)},
}
KINDS = ["llvm", "cuda", "opencl", "rocm", "metal"]
# LLVM takes these names but does not list them, so TVM would call them unknown.
CPU_ALIASES = {"apple-m1": "apple-a14", "apple-m2": "apple-a15", "apple-m3": "apple-a16", "grace": "neoverse-v2"}
# What `-device=` and `-model=` stood for.
_DEVICES: dict[str, dict[str, Any]] = {
    "llvm": {"arm_cpu": {}, "cpu": {}},
    "opencl": {"adreno": _ADRENO, "mali": _MALI, "intel_graphics": {}},
}
_CHIPS = {"bcm2837": "rasp3b", "snapdragon835": "pixel2", "kirin970": "p20pro"}
_LISTS = ("mattr", "keys", "libs", "cl-opt")
_OBSOLETE = ("link-params", "system-lib", "runtime", "keys")


def from_old_string(text: str) -> dict[str, Any]:
    """Turns a string such as `llvm -mcpu=skylake -num-cores 16` into the configuration that TVM takes today."""
    with as_input_error(f"target: {text!r}", ValueError):
        kind, *words = shlex.split(text)
    options: dict[str, Any] = {}
    while words:
        if not (found := re.fullmatch(r"--?([a-z][\w-]*)(?:=(.*))?", word := words.pop(0))):
            raise InputError(f"target: expected an option such as -mcpu=skylake, got {word!r}")
        name, value = found.groups()
        if value is None:
            value = words.pop(0) if words and not words[0].startswith("-") else "1"
        name = {"target": "mtriple", "num_cores": "num-cores"}.get(name, name)
        options[name] = value.split(",") if name in _LISTS else int(value) if value.isdigit() else value
    options = {name: value for name, value in options.items() if name not in _OBSOLETE}
    return _implied(kind, options) | options | {"kind": kind}


def _implied(kind: str, options: dict[str, Any]) -> dict[str, Any]:
    implied = dict(_DEVICES.get(kind, {}).get(options.get("device", ""), {}))
    if (model := str(options.pop("model", "unknown"))) == "unknown":
        return implied
    if (preset := PRESETS.get(_CHIPS.get(model, model))) is None:
        if {"mcpu", "mtriple", "arch"} & set(options):  # it is only a label beside these
            return implied
        raise InputError(f"target: unknown model {model!r}; the nearest is {nearest(model, [*PRESETS, *_CHIPS])!r}")
    if preset["kind"] != kind:
        return implied | ({"host": preset} if preset["kind"] == "llvm" else {})
    # With another instruction set given, such as 32-bit code on a 64-bit chip, only the cores carry over.
    same_code = options.get("mtriple", preset.get("mtriple")) == preset.get("mtriple")
    return implied | {name: value for name, value in preset.items() if same_code or name in ("mcpu", "num-cores")}


def check_device(config: dict[str, Any]) -> None:
    known = list(_DEVICES.get(config["kind"], {})) or [config["kind"]]
    if (device := config.get("device", known[0])) not in known:
        raise InputError(f"target: unknown device {device!r}; the nearest is {nearest(str(device), known)!r}")
