"""How findings state a row of results, so that each figure in them is the table's own."""

from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd

from workbench.common.statistics import SAME_PROGRAM, Interval
from workbench.common.tables import number
from workbench.lab.profiling.profile import Profile
from workbench.lab.races.peers import EXACT_PRODUCTS
from workbench.reports.pages.certainty import Caveat

LARGE_OVERHEAD = 0.1


def latency(row: Any) -> str:
    return str(Interval(row.median_ms, row.low_ms, row.high_ms))


def takes(row: Any) -> str:
    """Against the table's baseline."""
    if row.verdict == SAME_PROGRAM:
        return "is the same program"
    return f"takes {Interval(row.ratio, row.ratio_low, row.ratio_high)} times as long: {row.verdict}"


def overhead_findings(profile: Profile, row: Any, fact: Callable[[str, float], float]) -> Iterator[str]:
    """A tiny program's time is mostly its call, so its kernels' GFLOPS are far above its own."""
    if profile.timeline.in_place and (share := 1 - profile.summary["kernel_share"]) > LARGE_OVERHEAD:
        overhead = fact("overhead of a call, ms", share * row.median_ms)
        alone = fact("GFLOPS of the kernels alone", row.gflops / max(1 - share, 1e-9))
        yield (
            f"{number(overhead)} ms of its time is the overhead of a call: checking and copying arrays, and the VM. "
            f"Without that, its kernels reach {number(alone)} GFLOPS."
        )


def slower_mode_findings(results: pd.DataFrame) -> Iterator[str]:
    if workloads := ", ".join(results.workload[results.comment == EXACT_PRODUCTS].unique()):
        yield Caveat(f"On {workloads}, ONNX Runtime ran {EXACT_PRODUCTS}. The exact ones are slower.")
