"""The table of a race, and the findings that several studies draw from it. Each figure in them stands in a table."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import pandas as pd

from workbench.common.operator_names import is_operator_name
from workbench.common.tables import number
from workbench.lab.profiling.profile import Profile
from workbench.lab.profiling.timelines import raced_timelines
from workbench.lab.races.peers import EXACT_PRODUCTS
from workbench.lab.timing.limits import Limits
from workbench.lab.timing.results import Measurement, ratios_to, results_table
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import Peer
from workbench.studies.wording import Fact, compared, device, latency, listing, named, sentence

if TYPE_CHECKING:
    from workbench.frontend.models.sources import Source

Rows = dict[str, Measurement]
LARGE_OVERHEAD = 0.1


def dtype_of(source: "Source", dtype: str = "float32") -> str:
    """Return the dtype that a table shows. A file that is already quantised has its own."""
    return source.quantised_to if source.is_quantised and dtype == "float32" else dtype


def race_table(
    rows: Rows, baseline: str, source: "Source", device: str, dtype: str, flops: float, comparisons: int = 0
) -> pd.DataFrame:
    """Return a race's results, with each time's ratio to the baseline's. `dtype` is that of our own programs."""
    table = results_table(rows.values(), source.name, device, dtype_of(source, dtype), flops)
    for name in rows.keys() & get_args(Peer):
        table.loc[table.variant == name, "dtype"] = rows[name].dtype or dtype_of(source)
    return table.join(ratios_to(rows.get(baseline), rows.values(), comparisons))


def profiles_of(rows: Rows, folders: Mapping[str, Path], limits: Limits) -> dict[str, Profile]:
    """Return the profiles of a race's `profiled` contenders."""
    return {name: Profile(timeline, limits) for name, timeline in raced_timelines(rows, folders).items()}


def with_operator_times(results: pd.DataFrame, profiles: Mapping[str, Profile]) -> pd.DataFrame:
    """Separate a single operator's time from that of the copies to its layout and back. Networks are left alone."""
    if not results.workload.map(is_operator_name).all() or not profiles:
        return results
    kernels = results.variant.map({name: min(each.summary["kernel_share"], 1) for name, each in profiles.items()})
    copies = kernels * results.variant.map({name: each.copy_share for name, each in profiles.items()})
    own, time = kernels - copies, results.median_ms
    return results.assign(operator_ms=time * own, operator_gflops=results.gflops / own, copies_ms=time * copies)


def race_findings(results: pd.DataFrame, fact: Fact) -> Iterator[str]:
    """Word a table that `workbench.race` returned. `fact` is `run.fact`.

    The answer names the variant after the baseline, and then the one that differs most from it.
    """
    first, *others = results.dropna(subset="ratio").itertuples()
    others[1:] = sorted(others[1:], key=lambda row: -abs(np.log(row.ratio)))
    said = [compared(row, f"the variant {named(row.variant)}", named(first.variant), fact) for row in others]
    time = f"On {device(first.target, fact)}, the variant {named(first.variant)} takes {latency(first)}."
    yield from (" ".join([time, *said[:2]]), *said[2:])


def operator_findings(results: pd.DataFrame, variant: str) -> Iterator[str]:
    if "operator_ms" in results:
        for row in results[(results.variant == variant) & (results.copies_ms > 0)].itertuples():
            yield (
                f"Alone, {row.workload} takes {number(row.operator_ms)} ms, at {number(row.operator_gflops)} GFLOPS. "
                f"Copies to its layout and back take {number(row.copies_ms)} ms more; in a network, layers share them."
            )


def overhead_findings(profile: Profile, row: Any, fact: Fact) -> Iterator[str]:
    """Say when much of a program's time is spent outside its kernels, as it is for a tiny program."""
    share = 1 - profile.summary["kernel_share"]
    if profile.timeline.in_place and share > LARGE_OVERHEAD:
        overhead = fact("overhead of a call, ms", profile.summary["vm_overhead_ms"])
        yield (
            f"Of the {number(row.median_ms)} ms that a call takes, {number(overhead)} ms are spent outside the "
            "kernels: in checking and copying arrays, and in the VM."
        )


def problem_findings(results: pd.DataFrame) -> Iterator[str]:
    """Name the variants that failed or were skipped, and say where ONNX Runtime needed a slower mode."""
    for row in results[results.status != "ok"].drop_duplicates("variant").itertuples():
        outcome = "failed" if row.status == "failed" else "was not timed"
        yield sentence(f"{named(row.variant)} {outcome}: {str(row.comment).rstrip('.')}.")
    is_exact = results.comment.astype(str).str.startswith(EXACT_PRODUCTS)  # a remark on noise may follow
    if workloads := listing(results.workload[is_exact].unique()):
        yield Caveat(f"On {workloads}, ONNX Runtime ran {EXACT_PRODUCTS}. The exact ones are slower.")


def precision_findings(rows: pd.DataFrame, dtype: str) -> Iterator[Caveat]:
    """Say which other runtimes did not run in our programs' `dtype`."""
    peers = rows[rows.variant.isin(get_args(Peer)) & rows.median_ms.notna() & (rows["dtype"] != dtype)]
    for theirs, some in peers.groupby("dtype"):
        yield Caveat(f"{listing(map(named, some.variant.unique()))} ran in {theirs}, and the workbench in {dtype}.")
