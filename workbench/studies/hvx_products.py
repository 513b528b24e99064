"""The table and findings for `vrmpy` kernels."""

from collections.abc import Iterator, Mapping

import pandas as pd

from workbench.common.tables import number
from workbench.compiler.kernels.hvx.products import packet_bound
from workbench.lab.own_kernels.checked import CheckedKernel

COLUMNS = [
    "workload",
    "variant",
    "evidence",
    "packets",
    "bound",
    "over_bound",
    "loop_packets",
    "loop_multiplies",
    "spills",
]


def packet_table(kernels: Mapping[tuple[str, str], CheckedKernel]) -> pd.DataFrame:
    """The kernels are named by their operator and their schedule."""
    rows = []
    for names, kernel in kernels.items():
        packets, bound = kernel.counts and kernel.counts.packets, packet_bound(kernel.task.module["main"])
        counts = (loop.text.count("}"), loop.fmas, loop.spills) if (loop := kernel.inner_loop) else (None,) * 3
        rows.append((*names, kernel.evidence, packets, bound, packets and packets / bound, *counts))
    return pd.DataFrame(rows, columns=COLUMNS).astype({"packets": "Int64", "over_bound": float})


def findings(table: pd.DataFrame) -> Iterator[str]:
    for workload, rows in table.dropna(subset="packets").groupby("workload", sort=False):
        best = rows.loc[rows.over_bound.idxmin()]
        yield f"The best {workload} ({best.variant}) is bit-exact, and takes {number(best.over_bound)} times its bound."
