"""The tables and findings of the kernel lab. The notebook does the rest through the public interface."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict

import pandas as pd

from workbench.common.statistics import Interval
from workbench.common.tables import number
from workbench.compiler.kernels.assembly import InnerLoop
from workbench.lab.own_kernels.checked import CheckedKernel
from workbench.studies.results import Fact, compared, latency

LOOP_COLUMNS = [name for name in InnerLoop.__annotations__ if name != "text"]


def inner_loops(kernels: Mapping[str, CheckedKernel]) -> pd.DataFrame:
    rows = [{"variant": name} | asdict(loop) for name, each in kernels.items() if (loop := each.inner_loop)]
    return pd.DataFrame(rows, columns=["variant", *LOOP_COLUMNS]).assign(evidence="compiled")


def findings(
    results: pd.DataFrame, roofline: pd.DataFrame, sweep: pd.DataFrame, network: pd.DataFrame, fact: Fact
) -> Iterator[str]:
    """Word the notebook's tables. `fact` is `run.fact`."""
    first, last = results.iloc[0], results.iloc[-1]
    yield (
        f"From “{first.variant}” to “{last.variant}”, the product goes from {latency(first)} ms to {latency(last)} ms, "
        f"or from {number(first.gflops)} to {number(last.gflops)} GFLOPS."
    )
    for row in roofline.itertuples():
        share = Interval(row.peak_share, row.peak_share_low, row.peak_share_high)
        yield f"“{row.kernel}” reaches {share} of the CPU's peak rate of multiply-adds."
    for row in sweep[sweep.verdict != "baseline"].itertuples():
        yield f"At size {row.size}, {row.variant} {compared(row, sweep.variant.iloc[0], fact)}."
    for row in network.iloc[1:].itertuples():
        yield f"The network with “{row.variant}” {compared(row, 'with the default kernel', fact)}."
