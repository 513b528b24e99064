"""Measures the machine's ceilings: fused multiply-adds, products of narrow types, and memory bandwidth."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.compiler.kernels.cpu.dots import dots_for, narrow_type
from workbench.compiler.kernels.cpu.kernel import PIPELINE
from workbench.compiler.kernels.cpu.probes import Probe, arithmetic_probe, dot_probe, memory_probe
from workbench.compiler.targets.cpu import Cpu
from workbench.lab.devices.device_worker import DeviceService, on_device
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.timing.clock import in_turns
from workbench.lab.trials.runner import open_function
from workbench.runtime.targets import is_gpu, parse_target

STREAM_BYTES = 512 * 1024 * 1024
REMOTE_STREAM_BYTES = 64 * 1024 * 1024  # it has to be sent, and boards have small caches
PEAK_SECONDS, STREAM_SECONDS = 1.5, 0.2
IN_CACHE = "arithmetic, from the cache"


@dataclass(frozen=True)
class Limits:
    """A machine's ceilings. One that is not known is NaN."""

    peak_gflops: float = np.nan
    bandwidth_gb_s: float = np.nan
    narrow_gops: float = np.nan  # of products in `narrow_type`; known if the CPU has an instruction for them
    narrow_type: str = ""  # int8 or bfloat16

    def peak_of(self, family: str) -> float:
        return self.highest if narrow_type([family]) else self.peak_gflops

    @property
    def highest(self) -> float:
        return float(np.fmax(self.peak_gflops, self.narrow_gops))


def roofline_share(of_peak: float, of_bandwidth: float) -> tuple[float, str]:
    """Return a kernel's share of the limit that it is nearer to, and that limit's name.

    A kernel that reads faster than memory can has its operands in a cache, so only arithmetic limits it.
    """
    if of_bandwidth > 1:
        return of_peak, IN_CACHE
    return (of_bandwidth, "memory") if of_bandwidth > of_peak else (of_peak, "" if np.isnan(of_peak) else "arithmetic")


def measure_limits(spec: DeviceSpec, dtype: str = "") -> Limits:
    """Return a CPU's limits, with its peak in a narrow `dtype`. Each is measured once in a process for each device."""
    if is_gpu(target := parse_target(spec.target)):
        return Limits()
    dot = next(iter(dots_for(Cpu.of(target), (dtype, dtype))), None)
    limits = Limits(best_rate(spec, arithmetic_probe, PEAK_SECONDS), measure_bandwidth(spec))
    if dot and dot.emit:
        return replace(limits, narrow_gops=best_rate(spec, dot_probe, PEAK_SECONDS, dot), narrow_type=dtype)
    return limits


def measure_bandwidth(spec: DeviceSpec) -> float:
    """Return the rate at which the CPU reads memory, in GB/s. Some read one stream fastest, and others several."""
    size = REMOTE_STREAM_BYTES if spec.tracker else STREAM_BYTES
    return max(best_rate(spec, memory_probe, STREAM_SECONDS, size, one_stream) for one_stream in (False, True))


@functools.cache
def best_rate(spec: DeviceSpec, make_probe: Callable[..., Probe], seconds: float, *arguments: Any) -> float:
    """Return the rate of a probe's fastest call, in billions of operations or bytes a second."""
    target, timeout = spec.target, spec.timeout_for(2 * REMOTE_STREAM_BYTES)

    def rate(service: DeviceService) -> float:
        probe = make_probe(Cpu.of(parse_target(target)), *arguments)
        runner = open_function(probe.module, target, PIPELINE, probe.example.inputs, service.device)
        probe.example.check(runner.run())
        return probe.work / min(in_turns([runner.timer(())], 3, seconds)[0]) / 1e6

    return on_device(spec, DeviceService, lambda worker: worker.call(rate, timeout=timeout))
