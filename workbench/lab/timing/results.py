"""Measurements, and the rows that they get in `results.csv`. Only the tables need pandas, which a bundle may lack."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from workbench.common.errors import Cause
from workbench.common.statistics import NOISY_SPREAD, SAME_PROGRAM, Interval, spread, time_ratio, verdict

if TYPE_CHECKING:
    import pandas as pd

Status = Literal["ok", "failed", "skipped"]
Evidence = Literal["measured", "emulated", "modelled", "recorded", "compiled"]

TIME_COLUMNS = ["median_ms", "low_ms", "high_ms", "rounds", "gflops"]
RESULT_COLUMNS = ["workload", "variant", "target", "dtype", "status", "evidence", *TIME_COLUMNS, "error", "comment"]
RATIO_COLUMNS = ["ratio", "ratio_low", "ratio_high", "verdict"]


@dataclass
class Measurement:
    """The outcome of checking and timing one variant."""

    variant: str
    status: Status = "ok"
    samples_ms: list[float] = field(default_factory=list)  # one for each interleaved round
    error: float | None = None  # of the output, as a share of the reference's size
    comment: str = ""
    evidence: Evidence = "measured"
    cause: Cause | None = None
    processes: int = 1  # how many processes took the samples, one after another
    program: str = ""  # equal for variants that ran the same code and weights
    dtype: str = ""  # another runtime's precision, if that is not the model's own
    # For each round and turn, the turn's time with what `Runner.observe` returned.
    observations: list[list[tuple[float, Any]]] = field(default_factory=list, repr=False)

    @classmethod
    def of_failure(cls, variant: str, cause: Cause, comment: str) -> "Measurement":
        return cls(variant, "skipped" if cause == Cause.LIMIT else "failed", comment=comment, cause=cause)

    def row(self, workload: str, target: str, dtype: str, flops: float) -> dict[str, Any]:
        """Return its row of the results table."""
        row = {"workload": workload, "variant": self.variant, "target": target, "dtype": dtype, "status": self.status}
        figures: dict[str, Any] = {"evidence": self.evidence if self.status == "ok" else None}
        figures |= {"error": self.error, "comment": self.comment}
        if self.samples_ms:
            time, noise = Interval.of(self.samples_ms, self.processes), spread(self.samples_ms)
            values = time.median, time.low, time.high, len(self.samples_ms), flops / time.median / 1e6
            figures |= dict(zip(TIME_COLUMNS, values, strict=True), spread=noise)
            if noise > NOISY_SPREAD:
                figures["comment"] = f"{self.comment} noisy: quartiles {noise:.0%} apart".strip()
        return row | figures

    def ratio_to(self, baseline: "Measurement | None", comparisons: int) -> tuple[Any, ...]:
        """Return its time divided by the baseline's, the two ends of that ratio's interval, and the verdict."""
        if not (baseline and baseline.samples_ms and self.samples_ms):
            return None, None, None, None
        if self is baseline:
            return 1.0, 1.0, 1.0, "baseline"
        ratio = time_ratio(self.samples_ms, baseline.samples_ms, max(self.processes, baseline.processes), comparisons)
        is_same = self.program and self.program == baseline.program
        return ratio.median, ratio.low, ratio.high, SAME_PROGRAM if is_same else verdict(ratio)


def results_table(
    measurements: Iterable[Measurement], workload: str, target: str, dtype: str, flops: float
) -> "pd.DataFrame":
    import pandas as pd

    rows = [each.row(workload, target, dtype, flops) for each in measurements]
    return pd.DataFrame(rows, columns=[*RESULT_COLUMNS, "spread"]).astype({"rounds": "Int64"})


def ratios_to(baseline: Measurement | None, rows: Collection[Measurement], comparisons: int = 0) -> "pd.DataFrame":
    """Return each row's time divided by the baseline's, with its interval and verdict.

    The intervals are corrected for the number of comparisons. Pass `comparisons` if the table has several races.
    """
    import pandas as pd

    comparisons = comparisons or sum(bool(row.samples_ms) for row in rows) - 1
    table = pd.DataFrame([row.ratio_to(baseline, comparisons) for row in rows], columns=RATIO_COLUMNS)
    return table.astype(dict.fromkeys(RATIO_COLUMNS[:3], float))
