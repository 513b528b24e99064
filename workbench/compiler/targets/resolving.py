"""Spells out in full whatever a user gave as a target."""

import difflib
import json
from collections.abc import Mapping
from typing import Any, TypeAlias

import tvm
from tvm.target import Target, codegen

from workbench.common.errors import InputError, as_input_error
from workbench.common.host import core_count
from workbench.compiler.targets.names import CPU_ALIASES, KINDS, PRESETS, check_device, from_old_string
from workbench.runtime.runnable import host_cpu
from workbench.runtime.targets import describe, threads_of

TargetLike: TypeAlias = str | Mapping[str, Any] | Target | None
OLDEST_CUDA = "sm_75"  # that CUDA 13 still compiles for


def resolve_target(target: TargetLike = None, threads: int | None = None, host: TargetLike = None) -> Target:
    """Returns a complete target, given `host`, a preset, a TVM tag, an old target string, a dict or JSON."""
    config = _configuration(target)
    if config.get("kind") not in Target.list_kinds():  # whether a back end takes it is the compiler's to say
        raise InputError(f"target: the kind must be one of {', '.join(KINDS)}, got {config.get('kind')!r}")
    check_device(config)
    own_host = config.pop("host", None)
    with as_input_error("target", ValueError, TypeError, RuntimeError):
        if config["kind"] != "llvm":
            return _gpu(config, host or own_host)
        resolved = _cpu(config, threads)
    # On a CPU the kernels are host code, and TVM would silently generate them for the host alone.
    if (host := host or own_host) and describe(resolve_target(host, threads_of(resolved))) != describe(resolved):
        raise InputError(f"host: a CPU target is its own host, so host must be empty or the same CPU, got {host}")
    return resolved


def _cpu(config: dict[str, Any], threads: int | None) -> Target:
    if config.get("mcpu") == "native" or not {"mcpu", "mtriple"} & set(config):
        own = host_cpu()
        config |= own | ({"mattr": [*own.get("mattr", []), *config["mattr"]]} if "mattr" in config else {})
    config.setdefault("mtriple", codegen.llvm_get_system_triple())
    if "windows" in config["mtriple"]:
        raise InputError(f"target: Windows is not supported, got {config['mtriple']}; compile for Linux, and use WSL 2")
    if config.get("mcpu") in CPU_ALIASES:
        config["mcpu"] = CPU_ALIASES[config["mcpu"]]
    config["num-cores"] = config.get("num-cores", core_count()) if threads is None else threads
    if not isinstance(config["num-cores"], int) or config["num-cores"] < 1:
        raise InputError(f"threads: must be a whole number of at least 1, got {config['num-cores']!r}")
    # TVM only logs an unknown CPU, then compiles slow generic code.
    _require_known("CPU", config.get("mcpu", "generic"), [*_processors(config["mtriple"]), "generic"])
    return Target(config)


def _gpu(config: dict[str, Any], host: TargetLike) -> Target:
    if config["kind"] == "rocm":
        config.setdefault("mtriple", "amdgcn-amd-amdhsa-hcc")
        _require_known("GPU", config.setdefault("mcpu", "gfx900"), _processors(config["mtriple"]))
    if config["kind"] == "cuda":
        if "arch" in config:
            _require_known("architecture", config["arch"], _processors("nvptx64-nvidia-cuda", mcpu=OLDEST_CUDA))
        elif tvm.cuda().exist:
            config = json.loads(str(Target.from_device("cuda"))) | config
        else:
            config["arch"] = OLDEST_CUDA
    limits = {"max_threads_per_block": 1024 if config["kind"] == "cuda" else 256, "max_shared_memory_per_block": 32768}
    if (resolved := resolve_target(host)).kind.name != "llvm":
        raise InputError(f"host: must be a CPU, got {host}")
    return Target(limits | config, host=resolved)


def _processors(triple: str, **known: str) -> list[str]:
    """LLVM logs an error for a triple that has no generic processor, unless it is given one that it knows."""
    return [str(name) for name in codegen.llvm_get_cpu_archlist(Target({"kind": "llvm", "mtriple": triple} | known))]


def _require_known(what: str, name: str, known: list[str]) -> None:
    if name not in known:
        nearest = ", ".join(difflib.get_close_matches(str(name), known, cutoff=0))
        raise InputError(f"target: unknown {what} {name!r}; nearest: {nearest}")


def _configuration(target: TargetLike) -> dict[str, Any]:
    if isinstance(target, Mapping):
        return dict(target)
    if isinstance(target, Target):
        return json.loads(str(target))
    if (name := (target or "host").strip()).lower() in (presets := PRESETS | {"host": {"kind": "llvm"}}):
        return dict(presets[name.lower()])
    if name in (tags := [str(tag) for tag in tvm.target.list_tags()]):
        return json.loads(str(Target(name)))
    if name.partition(" ")[0] in KINDS:
        return from_old_string(name)
    if name.startswith("{"):
        with as_input_error("target: not valid JSON", json.JSONDecodeError):
            return json.loads(name)
    nearest = ", ".join(difflib.get_close_matches(name.partition(" ")[0], [*presets, *KINDS, *tags], cutoff=0))
    raise InputError(f"target: {target!r} is not a preset, a TVM tag, a target string or JSON; nearest: {nearest}")
