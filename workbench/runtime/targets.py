"""Questions about a resolved target."""

import json
from typing import Any

from tvm.target import Target, codegen


def is_gpu(target: Target) -> bool:
    return target.kind.name != "llvm"


def threads_of(target: Target) -> int:
    return int(target.attrs.get("num-cores", 1))


def triple_of(target: Target) -> str:
    """Return the LLVM triple of the CPU that runs the target's library."""
    return str((target.host if is_gpu(target) else target).attrs.get("mtriple", codegen.llvm_get_system_triple()))


def is_hexagon(target: Target) -> bool:
    return triple_of(target).startswith("hexagon")


def is_native(target: Target) -> bool:
    """Whether its library is for this machine's instruction set and operating system."""

    def platform(triple: str) -> tuple[Any, ...]:
        return triple.split("-")[0].replace("arm64", "aarch64"), "android" in triple, "apple" in triple

    return platform(triple_of(target)) == platform(codegen.llvm_get_system_triple())


def describe(target: Target) -> str:
    """Return a short name, which is equal for targets that may share tuning records."""
    attrs = target.attrs
    if is_gpu(target):
        memory = "texture" if "texture" in target.keys else ""
        details = [*map(attrs.get, ("device", "arch", "mcpu")), memory]
        return " ".join([target.kind.name, *map(str, filter(None, details))])
    if is_hexagon(target):
        return f"{attrs.get('mcpu', 'hexagon')} x{threads_of(target)}"
    features = "".join(sorted(attrs.get("mattr", [])))
    return f"{target.kind.name} {attrs.get('mcpu', triple_of(target))}{features} x{threads_of(target)}"


def for_llvm(target: Target, needs_little_optimising: bool) -> Target:
    """Return the target to generate code with. A level of optimisation that it names itself is kept."""
    return (
        Target({"opt-level": 1} | json.loads(str(target))) if needs_little_optimising and not is_gpu(target) else target
    )


def gpu_of(target: Target) -> str:
    """Return the name of the physical GPU, once one has been found for the target."""
    return str(target.attrs.get("model", "")) if is_gpu(target) else ""


def parse_target(text: str) -> Target:
    """The inverse of `str(target)`."""
    return Target(json.loads(text))
