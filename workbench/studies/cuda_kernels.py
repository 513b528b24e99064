"""The network benchmark's table of CUDA kernels: the registers and shared memory that each one uses."""

from collections.abc import Callable, Iterator

import pandas as pd

from workbench.common.tables import counted
from workbench.lab.devices.cuda import RESOURCES, program_resources
from workbench.reports.pages.certainty import Caveat
from workbench.runtime import nvrtc
from workbench.runtime.program import Program

PROGRAM = ["workload", "target", "dtype"]
COLUMNS = ["cell", *PROGRAM, "kernel", "layers", "calls", "flops_share", *RESOURCES, "evidence"]
MAX_LAYERS = 2


def table_of(program: Program, **labels: str) -> pd.DataFrame:
    """Return a row for each kernel. The table is empty unless this is a CUDA program that NVRTC can compile."""
    is_known = program.target.kind.name == "cuda" and nvrtc.knows(program.target.attrs["arch"])
    rows = program_resources(program) if is_known and program.manifest.kernels else pd.DataFrame()
    return rows.assign(**labels, evidence="compiled").reindex(columns=COLUMNS)


def shown(kernels: pd.DataFrame) -> pd.DataFrame:
    """Return a table that is narrow enough for a page, with the heaviest kernels of every program first."""
    if kernels.empty:
        return kernels
    rank = kernels.groupby("cell").cumcount()
    rows = kernels.assign(rank=rank, layers=kernels.layers.astype(str).map(_first_layers)).sort_values(["rank", "cell"])
    labels = [name for name in PROGRAM if rows[name].nunique() > 1]
    return rows[[*labels, "layers", "flops_share", *RESOURCES[1:]]].drop(columns="local_bytes")


def _first_layers(layers: str) -> str:
    names = layers.split(", ")
    return layers if len(names) <= MAX_LAYERS else f"{', '.join(names[:MAX_LAYERS])} and {len(names) - MAX_LAYERS} more"


def findings(kernels: pd.DataFrame, fact: Callable[[str, float], float]) -> Iterator[str]:
    if kernels.empty:
        return
    for (workload, target, dtype), rows in kernels.groupby(PROGRAM, sort=False):
        which = f"{workload} for {target} in {dtype}"
        count, spilling = fact(f"CUDA kernels: {which}", len(rows)), rows[rows.spill_bytes > 0]
        spills = f"{fact(f'spilling: {which}', len(spilling))} spilling registers" if len(spilling) else "no spills"
        said = f"NVRTC compiles {which} to {counted(int(count), 'kernel')}, with {spills}."
        share = rows.flops_share[rows.tensor_cores.astype(bool)].sum()
        if share or dtype != "float32":
            fact(f"share of FLOPs on tensor cores: {which}", share)
            said += f" {share:.0%} of its FLOPs are in kernels that use tensor cores."
        if rows.modelled_occupancy.notna().all() and rows.flops_share.any():
            mean = fact(f"modelled occupancy: {which}", (rows.modelled_occupancy * rows.flops_share).sum())
            said += f" Weighted by FLOPs, the modelled occupancy is {mean:.0%}."
        yield said
        for row in rows[rows.modelled_occupancy == 0].itertuples():
            yield f"{row.function} of {which} cannot be launched: a block takes more {row.limited_by} than the GPU has."
    yield Caveat("Occupancy is modelled from an architecture's limits. It does not measure speed.")
