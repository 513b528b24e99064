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

TargetLike: TypeAlias = str | Mapping[str, Any] | Target | None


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
        triple, threads = _triple(target), int(target.attrs["num-cores"])
        if triple.startswith(("aarch64", "arm64")):
            return cls(4, 32, threads, multiplies_by_lane=True)
        if triple.startswith("x86_64") and codegen.target_has_features("avx512f", target):
            return cls(16, 32, threads)
        if triple.startswith("x86_64") and codegen.target_has_features("avx", target):
            return cls(8, 16, threads)
        return cls(4, 16, threads)


def resolve_target(target: TargetLike = None, threads: int | None = None, host: TargetLike = None) -> Target:
    """An LLVM target with its CPU and thread count spelled out, from `host`, a TVM tag, a dict or JSON."""
    config = _configuration(target)
    if config.get("kind") != "llvm":
        raise InputError(f"target: only CPU (llvm) targets are supported, got {config.get('kind')!r}")
    # On a CPU the kernels are host code, and TVM would silently generate them for the host alone.
    if (host := host or config.pop("host", None)) and describe(resolve_target(host, 1)) != describe(
        resolve_target(config, 1)
    ):
        raise InputError(f"host: a CPU target is its own host, so host must be empty or the same CPU, got {host}")
    if config.get("mcpu") == "native" or not {"mcpu", "mtriple"} & set(config):
        config["mcpu"] = codegen.llvm_get_system_cpu()
    config.setdefault("mtriple", codegen.llvm_get_system_triple())
    config["num-cores"] = config.get("num-cores", len(usable_cpus())) if threads is None else threads
    if not isinstance(config["num-cores"], int) or config["num-cores"] < 1:
        raise InputError(f"threads: must be a whole number of at least 1, got {config['num-cores']!r}")
    try:
        known = list(codegen.llvm_get_cpu_archlist(Target({"kind": "llvm", "mtriple": config["mtriple"]})))
        # TVM only logs an unknown CPU, then compiles slow generic code.
        if config.get("mcpu", "generic") in [*known, "generic"]:
            return Target(config)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"target: {first_line(error)}") from error
    nearest = ", ".join(difflib.get_close_matches(config["mcpu"], known, cutoff=0))
    raise InputError(f"target: unknown CPU {config['mcpu']!r} for {config['mtriple']}; nearest: {nearest}")


def require_runnable(target: Target) -> None:
    """Refuse a target whose instructions this machine lacks: running it would kill the process."""
    host = resolve_target()
    if _triple(target).split("-")[0] != _triple(host).split("-")[0]:
        raise InputError(f"target: {_triple(target)} code cannot run on this {_triple(host)} machine")
    vector_sets = ("avx", "fma", "f16c", "amx", "sve", "fullfp16")
    missing = set(codegen.llvm_get_cpu_features(target)) - set(codegen.llvm_get_cpu_features(host))
    if lacking := sorted(str(name) for name in missing if name.startswith(vector_sets)):
        raise InputError(f"target: {describe(target)} needs {', '.join(lacking)}, which this CPU lacks")


def describe(target: Target) -> str:
    """A short name, equal for targets that may share tuning records."""
    features = "".join(sorted(target.attrs.get("mattr", [])))
    cpu = target.attrs.get("mcpu", _triple(target))
    return f"{target.kind.name} {cpu}{features} x{int(target.attrs.get('num-cores', 1))}"


def _triple(target: Target) -> str:
    return str(target.attrs.get("mtriple", codegen.llvm_get_system_triple()))


def _configuration(target: TargetLike) -> dict[str, Any]:
    if isinstance(target, Mapping):
        return dict(target)
    if isinstance(target, Target):
        return json.loads(str(target))
    if target is None or target in ("host", "llvm"):
        return {"kind": "llvm"}
    tags = [str(tag) for tag in tvm.target.list_tags()]
    if target in tags:
        return json.loads(str(Target(target)))
    if target.lstrip().startswith("{"):
        try:
            return json.loads(target)
        except json.JSONDecodeError as error:
            raise InputError(f"target: not valid JSON ({error})") from error
    nearest = ", ".join(difflib.get_close_matches(target, ["host", *tags], cutoff=0))
    raise InputError(f"target: {target!r} is not `host`, a TVM tag or a JSON object; nearest: {nearest}")
