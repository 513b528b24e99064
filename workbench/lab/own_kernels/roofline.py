"""Times kernels in turns with one that runs at the CPU's peak, since the machine's speed drifts."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from workbench.common.errors import InputError, RunError
from workbench.common.progress import progress
from workbench.common.statistics import time_ratio
from workbench.compiler.kernels.cpu.kernel import PIPELINE
from workbench.compiler.kernels.cpu.probes import arithmetic_probe
from workbench.compiler.spaces.workload import Workload
from workbench.compiler.targets.cpu import Cpu
from workbench.lab.devices.finding import name_of
from workbench.lab.own_kernels.checked import CheckedKernel
from workbench.lab.timing.limits import measure_bandwidth, roofline_share
from workbench.lab.timing.results import ratios_to, results_table
from workbench.lab.trials.races import race_kernels
from workbench.runtime.targets import is_gpu

SECONDS = 1.0
PEAK = ""  # no kernel has this name
COLUMNS = ["kernel", "median_ms", "flops", "bytes", "intensity", "gflops", "peak_gflops", "bandwidth_gb_s"]
COLUMNS += ["peak_share", "peak_share_low", "peak_share_high", "bound_by", "roofline_share", "evidence"]


def rooflines(kernels: Mapping[str, CheckedKernel], rounds: int) -> pd.DataFrame:
    """Race kernels of one operator and device. The table has a race's columns and `COLUMNS`."""
    first = next(iter(kernels.values()))
    if is_gpu(first.target) or (spec := first.spec).emulated:
        raise InputError(f"the ceilings of {name_of(first.spec)} are not known: a roofline needs a real CPU")
    probe = arithmetic_probe(Cpu.of(first.target))
    entries = {name: (each.task.workload, each.sch.mod) for name, each in kernels.items()}
    entries[PEAK] = Workload(0, probe.module, spec.target, PIPELINE, example=probe.example), probe.module
    with progress("Timing beside the FMA peak"):
        rows, bandwidth = race_kernels(spec, entries, rounds, SECONDS), measure_bandwidth(spec)
    if failed := [row for row in rows.values() if row.status != "ok"]:
        raise RunError(f"{failed[0].variant or first.name} could not be timed: {failed[0].comment}")
    peak_ms, timed = rows.pop(PEAK).samples_ms, list(rows.values())
    table = results_table(timed, first.name, name_of(spec), first.example.inputs[0].dtype.name, first.flops)
    ratios = (time_ratio(peak_ms, row.samples_ms) for row in timed)
    shares = np.array([(each.median, each.low, each.high) for each in ratios]) * first.flops / probe.work
    table[["peak_share", "peak_share_low", "peak_share_high"]] = shares
    limits = map(roofline_share, table.peak_share, first.bytes / table.median_ms / 1e6 / bandwidth)
    table[["roofline_share", "bound_by"]] = pd.DataFrame(limits)
    sizes = {"flops": first.flops, "bytes": first.bytes, "intensity": first.flops / first.bytes}
    ceilings = {"peak_gflops": probe.work / np.median(peak_ms) / 1e6, "bandwidth_gb_s": bandwidth}
    return table.join(ratios_to(timed[0], timed)).assign(kernel=table.variant, **sizes, **ceilings)
