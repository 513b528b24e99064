"""Target parsing, and the hardware facts that schedules are shaped by."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import tvm
from tvm.target import Target, codegen

from workbench.errors import InputError, first_line
from workbench.host import usable_cpus
from workbench.target_names import CPU_ALIASES, KINDS, PRESETS, check_device, from_old_string

TargetLike: TypeAlias = str | Mapping[str, Any] | Target | None
OLDEST_CUDA = "sm_75"  # that CUDA 13 still compiles for


@dataclass(frozen=True)
class Cpu:
    """What a schedule needs to know about its target."""

    lanes: int  # float32 values in a vector register
    registers: int
    threads: int
    # NEON's FMA takes a lane of a register, so a tile's data stays in registers, often for two steps at once.
    multiplies_by_lane: bool = False

    # Sizes that the cores of the last decade have at least; tuning finds the best use of larger ones.
    L1_BYTES = 32 * 1024
    L2_BYTES = 512 * 1024

    @classmethod
    def of(cls, target: Target) -> "Cpu":
        triple, threads = triple_of(target), threads_of(target)
        if triple.startswith(("aarch64", "arm64")):
            return cls(4, 32, threads, multiplies_by_lane=True)
        if triple.startswith("x86_64") and codegen.target_has_features("avx512f", target):
            return cls(16, 32, threads)
        if triple.startswith("x86_64") and codegen.target_has_features("avx", target):
            return cls(8, 16, threads)
        return cls(4, 16, threads)


def resolve_target(target: TargetLike = None, threads: int | None = None, host: TargetLike = None) -> Target:
    """A target spelled out in full, from `host`, a preset, a TVM tag, an old string, a dict or JSON."""
    config = _configuration(target)
    if config.get("kind") not in KINDS:
        raise InputError(f"target: the kind must be one of {', '.join(KINDS)}, got {config.get('kind')!r}")
    check_device(config)
    own_host = config.pop("host", None)
    try:
        if config["kind"] != "llvm":
            return _gpu(config, host or own_host)
        resolved = _cpu(config, threads)
    except InputError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"target: {first_line(error)}") from error
    # On a CPU the kernels are host code, and TVM would silently generate them for the host alone.
    if (host := host or own_host) and describe(resolve_target(host, threads_of(resolved))) != describe(resolved):
        raise InputError(f"host: a CPU target is its own host, so host must be empty or the same CPU, got {host}")
    return resolved


def _cpu(config: dict[str, Any], threads: int | None) -> Target:
    if config.get("mcpu") == "native" or not {"mcpu", "mtriple"} & set(config):
        config["mcpu"] = codegen.llvm_get_system_cpu()
    config.setdefault("mtriple", codegen.llvm_get_system_triple())
    if config.get("mcpu") in CPU_ALIASES:
        config["mcpu"] = CPU_ALIASES[config["mcpu"]]
    config["num-cores"] = config.get("num-cores", len(usable_cpus())) if threads is None else threads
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
            _require_known("architecture", config["arch"], _processors("nvptx64-nvidia-cuda"))
        elif tvm.cuda().exist:
            config = json.loads(str(Target.from_device("cuda"))) | config
        else:
            config["arch"] = OLDEST_CUDA
    limits = {"max_threads_per_block": 1024 if config["kind"] == "cuda" else 256, "max_shared_memory_per_block": 32768}
    if (resolved := resolve_target(host)).kind.name != "llvm":
        raise InputError(f"host: must be a CPU, got {host}")
    return Target(limits | config, host=resolved)


def _processors(triple: str) -> list[str]:
    return [str(name) for name in codegen.llvm_get_cpu_archlist(Target({"kind": "llvm", "mtriple": triple}))]


def _require_known(what: str, name: str, known: list[str]) -> None:
    if name not in known:
        nearest = ", ".join(difflib.get_close_matches(str(name), known, cutoff=0))
        raise InputError(f"target: unknown {what} {name!r}; nearest: {nearest}")


def is_gpu(target: Target) -> bool:
    return target.kind.name != "llvm"


def threads_of(target: Target) -> int:
    return int(target.attrs.get("num-cores", 1))


def triple_of(target: Target) -> str:
    """Of the CPU that runs the target's library."""
    return str((target.host if is_gpu(target) else target).attrs.get("mtriple", codegen.llvm_get_system_triple()))


def is_native(target: Target) -> bool:
    """Whether its library is for this machine's instruction set and operating system."""

    def platform(triple: str) -> tuple[Any, ...]:
        return triple.split("-")[0].replace("arm64", "aarch64"), "android" in triple, "apple" in triple

    return platform(triple_of(target)) == platform(codegen.llvm_get_system_triple())


def reason_not_runnable(target: Target) -> str | None:
    """Why TVM cannot run this target's code here. With instructions that the CPU lacks, it would kill the process."""
    if not is_native(target):
        return f"{triple_of(target)} code cannot run on this {codegen.llvm_get_system_triple()} machine"
    if is_gpu(target):
        kind = target.kind.name
        return None if tvm.runtime.enabled(kind) and tvm.device(kind).exist else f"TVM finds no {kind} device here"
    vector_sets = ("avx", "fma", "f16c", "amx", "sve", "fullfp16")
    missing = set(codegen.llvm_get_cpu_features(target)) - set(codegen.llvm_get_cpu_features(resolve_target()))
    lacking = sorted(str(name) for name in missing if name.startswith(vector_sets))
    return f"{describe(target)} needs {', '.join(lacking)}, which this CPU lacks" if lacking else None


def require_runnable(target: Target) -> None:
    if reason := reason_not_runnable(target):
        raise InputError(f"target: {reason}; give an rpc_key to run it on a device")


def describe(target: Target) -> str:
    """A short name, equal for targets that may share tuning records."""
    attrs = target.attrs
    if is_gpu(target):
        details = [attrs.get(name) for name in ("device", "arch", "mcpu")] + ["texture" * ("texture" in target.keys)]
        return " ".join([target.kind.name, *map(str, filter(None, details))])
    features = "".join(sorted(attrs.get("mattr", [])))
    return f"{target.kind.name} {attrs.get('mcpu', triple_of(target))}{features} x{threads_of(target)}"


def parse_target(text: str) -> Target:
    """The inverse of `str(target)`."""
    return Target(json.loads(text))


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
        try:
            return json.loads(name)
        except json.JSONDecodeError as error:
            raise InputError(f"target: not valid JSON ({error})") from error
    nearest = ", ".join(difflib.get_close_matches(name.partition(" ")[0], [*presets, *KINDS, *tags], cutoff=0))
    raise InputError(f"target: {target!r} is not a preset, a TVM tag, a target string or JSON; nearest: {nearest}")
