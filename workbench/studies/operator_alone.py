"""Separates a single operator's time from that of copying its tensors from PyTorch's layout and back."""

from collections.abc import Iterator, Mapping

import pandas as pd

from workbench.common.operator_names import is_operator_name
from workbench.common.tables import number
from workbench.lab.profiling.profile import Profile

COLUMNS = ["operator_ms", "operator_gflops", "copies_ms"]


def with_operator_times(results: pd.DataFrame, profiles: Mapping[str, Profile]) -> pd.DataFrame:
    """Divide each variant's time between the operator and the copies, as its profile does. Networks are left alone."""
    if not results.workload.map(is_operator_name).all() or not profiles:
        return results
    kernels = results.variant.map({name: min(each.summary["kernel_share"], 1) for name, each in profiles.items()})
    copies = kernels * results.variant.map({name: each.copy_share for name, each in profiles.items()})
    own = kernels - copies
    values = results.median_ms * own, results.gflops / own, results.median_ms * copies
    return results.assign(**dict(zip(COLUMNS, values, strict=True)))


def findings(results: pd.DataFrame, variant: str) -> Iterator[str]:
    if "operator_ms" in results:
        for row in results[(results.variant == variant) & (results.copies_ms > 0)].itertuples():
            yield (
                f"Alone, {row.workload} takes {number(row.operator_ms)} ms, at {number(row.operator_gflops)} GFLOPS. "
                f"Copies to its layout and back take {number(row.copies_ms)} ms more; in a network, layers share them."
            )


def shown(results: pd.DataFrame) -> pd.DataFrame:
    """Return the operator's own times as a table to show. It is empty for a network."""
    table = results.reindex(columns=["workload", "variant", "median_ms", *COLUMNS])
    return table.dropna(subset="operator_ms")
