"""The table of a race, and the findings that several studies draw from it. Each figure in them stands in a table."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import pandas as pd

from workbench.common.operator_names import is_operator_name
from workbench.common.precisions import INT8
from workbench.common.statistics import FASTER, NO_DIFFERENCE, SAME_PROGRAM, TOO_FEW, TOO_NOISY, Interval
from workbench.common.tables import number
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.profiling.profile import Profile
from workbench.lab.profiling.timelines import record_timelines
from workbench.lab.races.peers import EXACT_PRODUCTS
from workbench.lab.timing.limits import Limits
from workbench.lab.timing.results import Measurement, ratios_to, results_table
from workbench.reports.pages.certainty import Caveat
from workbench.reports.parameters.declarations import Peer

if TYPE_CHECKING:
    from workbench.frontend.models.sources import Source

Fact = Callable[[str, float], float]  # `Run.fact`
Rows = dict[str, Measurement]
LARGE_OVERHEAD = 0.1
DOUBTS = {
    NO_DIFFERENCE: ", which is no clear difference",
    TOO_NOISY: ", but the timings are too noisy to tell them apart",
    TOO_FEW: ", but there were too few rounds to tell them apart",
}


def dtype_of(source: "Source", dtype: str = "float32") -> str:
    """Return the dtype that a table shows. A file that is already quantised computes in int8."""
    return INT8 if source.is_quantised and dtype == "float32" else dtype


def race_table(
    rows: Rows, baseline: str, source: "Source", device: str, dtype: str, flops: float, comparisons: int = 0
) -> pd.DataFrame:
    """Return a race's results, with each time's ratio to the baseline's. `dtype` is that of our own programs."""
    table = results_table(rows.values(), source.name, device, dtype_of(source, dtype), flops)
    for name in rows.keys() & get_args(Peer):
        table.loc[table.variant == name, "dtype"] = rows[name].dtype or dtype_of(source)
    return table.join(ratios_to(rows.get(baseline), rows.values(), comparisons))


def profiles_of(
    folders: Mapping[str, Path], rounds: int, spec: DeviceSpec, limits: Limits, plain: bool = True
) -> dict[str, Profile]:
    timelines = record_timelines(list(folders.values()), rounds, plain, spec=spec)
    return {name: Profile(timeline, limits) for name, timeline in zip(folders, timelines, strict=True)}


def with_operator_times(results: pd.DataFrame, profiles: Mapping[str, Profile]) -> pd.DataFrame:
    """Separate a single operator's time from that of the copies to its layout and back. Networks are left alone."""
    if not results.workload.map(is_operator_name).all() or not profiles:
        return results
    kernels = results.variant.map({name: min(each.summary["kernel_share"], 1) for name, each in profiles.items()})
    copies = kernels * results.variant.map({name: each.copy_share for name, each in profiles.items()})
    own, time = kernels - copies, results.median_ms
    return results.assign(operator_ms=time * own, operator_gflops=results.gflops / own, copies_ms=time * copies)


def latency(row: Any) -> str:
    return str(Interval(row.median_ms, row.low_ms, row.high_ms))


def compared(row: Any, baseline: str, fact: Fact) -> str:
    """Word a row's ratio to its baseline, as in "is 2.10 (2.05 to 2.20) times as fast as the workbench"."""
    if row.verdict == SAME_PROGRAM:
        return f"is the same program as {baseline}"
    if row.verdict == FASTER:
        ratios = row.ratio, row.ratio_high, row.ratio_low
        median, low, high = (fact(f"speed-up of {row.variant}: 1 / {number(each)}", 1 / each) for each in ratios)
        return f"is {Interval(median, low, high)} times as fast as {baseline}"
    ratio = Interval(row.ratio, row.ratio_low, row.ratio_high)
    return f"takes {ratio} times as long as {baseline}{DOUBTS.get(row.verdict, '')}"


def race_findings(results: pd.DataFrame, fact: Fact) -> Iterator[str]:
    """Word a table that `workbench.race` returned. `fact` is `run.fact`."""
    first, *others = results.dropna(subset="ratio").itertuples()
    yield f"The baseline, “{first.variant}”, takes {latency(first)} ms on {first.target}."
    yield from (f"“{row.variant}” {compared(row, 'the baseline', fact)}." for row in others)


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
        overhead = fact("overhead of a call, ms", share * row.median_ms)
        alone = fact("GFLOPS of the kernels alone", row.gflops / max(1 - share, 1e-9))
        yield (
            f"{number(overhead)} ms of its time is the overhead of a call: checking and copying arrays, and the VM. "
            f"Without that, its kernels reach {number(alone)} GFLOPS."
        )


def problem_findings(results: pd.DataFrame) -> Iterator[str]:
    """Name the variants that failed or were skipped, and say where ONNX Runtime needed a slower mode."""
    for row in results[results.status != "ok"].drop_duplicates("variant").itertuples():
        yield f"{row.variant} {row.status}: {row.comment}"
    is_exact = results.comment.astype(str).str.startswith(EXACT_PRODUCTS)  # a remark on noise may follow
    if workloads := ", ".join(results.workload[is_exact].unique()):
        yield Caveat(f"On {workloads}, ONNX Runtime ran {EXACT_PRODUCTS}. The exact ones are slower.")
