"""The network benchmark's sweep over sizes: one program of varying shapes, raced at each size."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from workbench.common.errors import InputError
from workbench.frontend.compiling import Settings
from workbench.frontend.dynamic_shapes import varying_program
from workbench.frontend.models.files import FlatCall
from workbench.frontend.models.sources import Source, TorchSource
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.races.contenders import exported
from workbench.lab.races.peers import peer
from workbench.lab.races.race import race
from workbench.lab.timing.results import ratios_to, results_table
from workbench.reports.parameters.declarations import NetworkBenchmark
from workbench.studies.wording import latency

AXES = {"batch": (0,), "sequence_length": (1,), "input_size": (2, 3)}
OURS = "workbench"


def sweep(source: Source, settings: Settings, spec: DeviceSpec, given: NetworkBenchmark, scratch: Path) -> pd.DataFrame:
    """Race the model at each size. The other runtimes get a model of fixed shapes for each, which suits them best."""
    axes = AXES[given.vary]
    if not isinstance(source, TorchSource) or not spec.is_own_cpu:
        raise InputError("sizes: they vary only for a PyTorch model in floats, on this machine's own CPU")
    if any(each.ndim <= max(axes) for each in source.inputs):
        raise InputError(f"vary: {source.name}'s inputs have no {given.vary}")
    example = _resized(source, axes, max(*given.sizes, 2))  # torch.export takes a size of 1 to be fixed
    is_export = isinstance(source.module, FlatCall)  # which brings its own dynamic shapes
    dynamic = None if is_export else [dict.fromkeys(axes, torch.export.Dim.DYNAMIC)] * len(source.inputs)
    varying = varying_program(example, settings, dynamic, given.pretuned)
    if not varying:
        raise InputError(f"sizes: {source.name} was exported with fixed shapes")
    tables = []
    for size in sorted(given.sizes):
        sized, folder = _resized(source, axes, size).informative(), scratch / str(size)
        program = varying.for_inputs(*sized.inputs)
        ours = exported(OURS, program.export(folder / OURS), settings.dtype)
        peers = [peer(name, sized, spec, folder) for name in given.runtimes if name != OURS]
        rows = race([ours, *peers], sized.inputs, sized.expected, spec, given.rounds)
        table = results_table(rows.values(), source.name, "", settings.dtype, program.flops).assign(size=size)
        tables.append(table.join(ratios_to(rows[OURS], rows.values())))
    return pd.concat(tables, ignore_index=True)


def _resized(source: TorchSource, axes: tuple[int, ...], size: int) -> TorchSource:
    """Return the same model with its inputs cut short, or repeated, to `size` along these axes."""
    inputs = source.inputs
    for axis in axes:
        inputs = tuple(each.take(np.arange(size), axis, mode="wrap") for each in inputs)
    return TorchSource(source.module, inputs, name=source.name)


def findings(table: pd.DataFrame, vary: str) -> Iterator[str]:
    if table.empty:
        return
    ours = table[(table.variant == OURS) & (table.status == "ok")]
    for (workload, dtype), rows in ours.groupby(["workload", "dtype"], sort=False):
        ends = rows.iloc[[0, -1]].drop_duplicates().itertuples()
        times = " and ".join(f"{latency(row)} ms at size {row.size}" for row in ends)
        yield f"Compiled once for any {vary}, {workload} in {dtype} takes {times}."
