"""The HVX study's table and findings for dot products and matrix products."""

from collections.abc import Iterator, Mapping

import pandas as pd

from workbench.common.tables import number
from workbench.compiler.kernels.hvx.products import packet_bound
from workbench.lab.own_kernels.checked import CheckedKernel

LABELS = ["workload", "variant", "evidence"]
COUNTS = ["packets", "bound", "over_bound", "loop_packets", "loop_multiplies", "spills"]


def packet_table(kernels: Mapping[tuple[str, str], CheckedKernel]) -> pd.DataFrame:
    """Return a row of packet counts for each kernel. The keys are the names of its operator and its schedule."""
    rows = []
    for names, kernel in kernels.items():
        packets, bound = kernel.counts and kernel.counts.packets, packet_bound(kernel.task.module["main"])
        counts = (loop.packets, loop.fmas, loop.spills) if (loop := kernel.inner_loop) else (None, None, None)
        rows.append((*names, kernel.evidence, packets, bound, packets and packets / bound, *counts))
    return pd.DataFrame(rows, columns=LABELS + COUNTS).astype({"packets": "Int64", "over_bound": float})


def findings(table: pd.DataFrame) -> Iterator[str]:
    for workload, rows in table.dropna(subset="packets").groupby("workload", sort=False):
        best = rows.loc[rows.over_bound.idxmin()]
        yield f"The best {workload} ({best.variant}) takes {number(best.over_bound)} times the fewest possible packets."
