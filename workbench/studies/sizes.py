"""The network benchmark's sweep over sizes: one program of varying shapes, raced at each."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from workbench.common.errors import InputError
from workbench.compiler.records.record_files import choose_records
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.races.contenders import exported
from workbench.lab.races.peers import peer
from workbench.lab.races.race import race
from workbench.lab.timing.results import ratios_to, results_table
from workbench.reports.parameters.declarations import NetworkBenchmark
from workbench.runtime.checking import Outputs
from workbench.runtime.targets import parse_target
from workbench.studies.wording import latency

if TYPE_CHECKING:
    from workbench.frontend.models.model import Model

AXES = {"batch": (0,), "sequence_length": (1,), "input_size": (2, 3)}
OURS = "workbench"


def sweep(model: "Model", dtype: str, spec: DeviceSpec, given: NetworkBenchmark, scratch: Path) -> pd.DataFrame:
    """The peers get a model of fixed shapes for each size, which suits them best."""
    import torch  # late, as in `import_model`

    from workbench.frontend.compiling import Settings
    from workbench.frontend.models.files import FlatCall
    from workbench.frontend.models.model import from_module
    from workbench.frontend.models.sources import TorchSource
    from workbench.frontend.specialising import varying_program

    axes, target, source = AXES[given.vary], parse_target(spec.target), model.reference
    if not isinstance(source, TorchSource) or not spec.is_own_cpu:
        raise InputError("sizes: they vary only for a PyTorch model in floats, on this machine's own CPU")
    if any(each.ndim <= max(axes) for each in model.inputs):
        raise InputError(f"vary: {model.name}'s inputs have no {given.vary}")
    example = _resized(model.inputs, axes, max(*given.sizes, 2))  # export takes a size of 1 for fixed
    marks = (
        None if isinstance(source.module, FlatCall) else [dict.fromkeys(axes, torch.export.Dim.DYNAMIC)] * len(example)
    )
    records = choose_records(given.records, given.any_target, target if given.pretuned else None)
    settings = Settings(target, dtype, records, "raise", ())
    if not (program := varying_program(TorchSource(source.module, example), settings, marks, given.pretuned)):
        raise InputError(f"sizes: {model.name} was exported with fixed shapes")
    tables = []
    for size in sorted(given.sizes):
        sized, folder = from_module(model.name, source.module, _resized(model.inputs, axes, size)), scratch / str(size)
        own = program.for_inputs(*sized.inputs)
        ours = exported(OURS, own.export(folder / OURS), dtype)
        peers = [peer(name, sized, spec, folder) for name in given.runtimes if name != OURS]
        rows = race([ours, *peers], sized.inputs, sized.expected, spec, given.rounds)
        table = results_table(rows.values(), model.name, "", dtype, own.flops).assign(size=size)
        tables.append(table.join(ratios_to(rows[OURS], rows.values())))
    return pd.concat(tables, ignore_index=True)


def _resized(inputs: Outputs, axes: tuple[int, ...], size: int) -> Outputs:
    """Cut short, or repeated."""
    for axis in axes:
        inputs = tuple(each.take(np.arange(size), axis, mode="wrap") for each in inputs)
    return inputs


def findings(table: pd.DataFrame, vary: str) -> Iterator[str]:
    ours = table[(table.variant == OURS) & (table.status == "ok")] if len(table) else table
    for (workload, dtype), rows in ours.groupby(["workload", "dtype"], sort=False) if len(ours) else ():
        times = " and ".join(
            f"{latency(row)} ms at {row.size}" for row in rows.iloc[[0, -1]].drop_duplicates().itertuples()
        )
        yield f"Compiled once for any {vary}, {workload} in {dtype} takes {times}."
