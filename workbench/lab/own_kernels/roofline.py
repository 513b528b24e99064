"""Compares a kernel with the CPU's peak rates of arithmetic and of memory."""

import numpy as np
import pandas as pd

from workbench.common.errors import InputError, RunError
from workbench.common.statistics import Interval, time_ratio
from workbench.compiler.kernels.cpu.kernel import PIPELINE
from workbench.compiler.spaces.workload import Workload
from workbench.compiler.targets.cpu import Cpu
from workbench.lab.devices.finding import name_of
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.own_kernels.checked import CheckedKernel
from workbench.lab.timing.limits import arithmetic_probe, measure_bandwidth
from workbench.lab.trials.timer import race_kernels
from workbench.runtime.targets import is_gpu

ROUNDS, SECONDS = 9, 1.0


def roofline(kernel: CheckedKernel, spec: DeviceSpec) -> pd.DataFrame:
    """Return one row. The machine's speed drifts, so the kernel is timed in turns with a kernel of FMAs alone."""
    if is_gpu(kernel.target) or spec.emulated:
        raise InputError(f"the ceilings of {name_of(spec)} are not known: a roofline needs a real CPU")
    probe = arithmetic_probe(Cpu.of(kernel.target))
    peak = Workload(0, probe.module, spec.target, PIPELINE, example=probe.example)
    pair = {"kernel": (kernel.task.workload, kernel.sch.mod), "peak": (peak, probe.module)}
    ours, ceiling = race_kernels(spec, pair, ROUNDS, SECONDS).values()
    if failed := [row for row in (ours, ceiling) if row.status != "ok"]:
        raise RunError(f"{kernel.name} could not be timed: {failed[0].comment}")
    time, ratio = Interval.of(ours.samples_ms), time_ratio(ceiling.samples_ms, ours.samples_ms)
    share, low, high = (each * kernel.flops / probe.work for each in (ratio.median, ratio.low, ratio.high))
    peak_gflops, bandwidth = probe.work / float(np.median(ceiling.samples_ms)) / 1e6, measure_bandwidth(spec)
    memory_share = kernel.bytes / time.median / 1e6 / bandwidth
    row = {
        "kernel": kernel.name,
        "median_ms": time.median,
        "flops": kernel.flops,
        "bytes": kernel.bytes,
        "intensity": kernel.flops / kernel.bytes,
        "gflops": kernel.flops / time.median / 1e6,
        "peak_gflops": peak_gflops,
        "bandwidth_gb_s": bandwidth,
        "peak_share": share,
        "peak_share_low": low,
        "peak_share_high": high,
        "bound_by": "arithmetic" if share >= memory_share else "memory",
        "roofline_share": max(share, memory_share),
        "evidence": "measured",
    }
    return pd.DataFrame([row])
