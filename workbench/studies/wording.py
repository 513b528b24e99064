"""Phrases and findings that several studies share. Each figure in them also stands in one of the run's tables."""

from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd

from workbench.common.statistics import FASTER, NO_DIFFERENCE, SAME_PROGRAM, TOO_FEW, TOO_NOISY, Interval
from workbench.common.tables import number
from workbench.lab.profiling.profile import Profile
from workbench.lab.races.peers import EXACT_PRODUCTS
from workbench.reports.pages.certainty import Caveat

Fact = Callable[[str, float], float]  # `Run.fact`
LARGE_OVERHEAD = 0.1
DOUBTS = {
    NO_DIFFERENCE: ", which is no clear difference",
    TOO_NOISY: ", but the timings are too noisy to tell them apart",
    TOO_FEW: ", but there were too few rounds to tell them apart",
}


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


def slower_mode_findings(results: pd.DataFrame) -> Iterator[str]:
    if workloads := ", ".join(results.workload[results.comment == EXACT_PRODUCTS].unique()):
        yield Caveat(f"On {workloads}, ONNX Runtime ran {EXACT_PRODUCTS}. The exact ones are slower.")
