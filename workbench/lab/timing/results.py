"""Typed measurements, and the table that every run leaves."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import pandas as pd

from workbench.common.errors import Cause
from workbench.common.statistics import NOISY_SPREAD, SAME_PROGRAM, Interval, spread, time_ratio, verdict

Status = Literal["ok", "failed", "skipped"]
Evidence = Literal["measured", "emulated", "modelled", "recorded", "compiled"]

RESULT_COLUMNS = [
    "workload",
    "variant",
    "target",
    "dtype",
    "status",
    "evidence",
    "median_ms",
    "low_ms",
    "high_ms",
    "rounds",
    "gflops",
    "error",
    "comment",
]


RATIO_COLUMNS = ["ratio", "ratio_low", "ratio_high", "verdict"]


@dataclass
class Measurement:
    variant: str
    status: Status = "ok"
    samples_ms: list[float] = field(default_factory=list)  # one for each interleaved round
    error: float | None = None  # of the output, as a share of the reference's size
    comment: str = ""
    evidence: Evidence = "measured"
    cause: Cause | None = None
    processes: int = 1  # that took the samples, each its share in turn
    program: str = ""  # equal for rows that ran the very same code

    @classmethod
    def of_failure(cls, variant: str, cause: Cause, comment: str) -> "Measurement":
        return cls(variant, "skipped" if cause == Cause.LIMIT else "failed", comment=comment, cause=cause)


def results_table(
    measurements: Iterable[Measurement], workload: str, target: str, dtype: str, flops: float
) -> pd.DataFrame:
    rows = []
    for each in measurements:
        row = {"workload": workload, "target": target, "dtype": dtype} | vars(each)
        if each.samples_ms:
            time = Interval.of(each.samples_ms, each.processes)
            row |= {"median_ms": time.median, "low_ms": time.low, "high_ms": time.high, "rounds": len(each.samples_ms)}
            row["gflops"] = flops / time.median / 1e6
            row["spread"] = noise = spread(each.samples_ms)
            if noise > NOISY_SPREAD:
                row["comment"] = f"{each.comment} noisy: quartiles {noise:.0%} apart".strip()
        if each.status != "ok":
            row["evidence"] = None
        rows.append(row)
    return pd.DataFrame(rows, columns=[*RESULT_COLUMNS, "spread"]).astype({"rounds": "Int64"})


def ratios_to(baseline: Measurement | None, rows: Collection[Measurement], comparisons: int = 0) -> pd.DataFrame:
    """The one judge of a race: each row's time over the baseline's, with its interval and verdict.

    The intervals hold together for all the rows, or for `comparisons` where a table has more than this race.
    """
    comparisons = comparisons or sum(bool(row.samples_ms) for row in rows) - 1

    def judged(row: Measurement) -> tuple[Any, ...]:
        if not (baseline and baseline.samples_ms and row.samples_ms):
            return math.nan, math.nan, math.nan, None
        if row is baseline:
            return 1.0, 1.0, 1.0, "baseline"
        ratio = time_ratio(row.samples_ms, baseline.samples_ms, max(row.processes, baseline.processes), comparisons)
        return (
            ratio.median,
            ratio.low,
            ratio.high,
            SAME_PROGRAM if row.program == baseline.program != "" else verdict(ratio),
        )

    return pd.DataFrame(map(judged, rows), columns=RATIO_COLUMNS)
