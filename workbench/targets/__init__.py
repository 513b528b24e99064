"""Names and presets for targets, and what their hardware has."""

from workbench.targets.cpu import Cpu
from workbench.targets.facts import describe, gpu_of, is_gpu, is_hexagon, is_native, parse_target, threads_of, triple_of
from workbench.targets.gpu import Gpu
from workbench.targets.resolving import TargetLike, resolve_target
from workbench.targets.runnable import reason_not_runnable, require_runnable

__all__ = [
    "Cpu",
    "Gpu",
    "TargetLike",
    "describe",
    "gpu_of",
    "is_gpu",
    "is_hexagon",
    "is_native",
    "parse_target",
    "reason_not_runnable",
    "require_runnable",
    "resolve_target",
    "threads_of",
    "triple_of",
]
