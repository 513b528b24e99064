"""The tables and findings of the kernel lab. The notebook does the rest through the public interface."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict

import pandas as pd

from workbench.common.tables import number
from workbench.compiler.kernels.assembly import InnerLoop
from workbench.lab.explaining.explanation import Explanation
from workbench.lab.own_kernels.checked import CheckedKernel
from workbench.lab.own_kernels.roofline import rooflines
from workbench.studies.wording import Fact, against, compared, latency, listing, named

__all__ = ["findings", "inner_loops", "rooflines"]

LOOP_COLUMNS = [name for name in InnerLoop.__annotations__ if name != "text"]


def inner_loops(kernels: Mapping[str, CheckedKernel]) -> pd.DataFrame:
    rows = [{"variant": name} | asdict(loop) for name, each in kernels.items() if (loop := each.inner_loop)]
    return pd.DataFrame(rows, columns=["variant", *LOOP_COLUMNS]).assign(evidence="compiled")


def findings(
    results: pd.DataFrame, why: Mapping[str, Explanation | None], sweep: pd.DataFrame, network: pd.DataFrame, fact: Fact
) -> Iterator[str]:
    """Word the notebook's tables. `results` is from `rooflines`, and `fact` is `run.fact`."""
    first, best = results.iloc[0], results.loc[results.median_ms.idxmin()]
    gain = (
        compared(best, f"the fastest schedule, {named(best.variant)},", named(first.variant), fact) if best.name else ""
    )
    share = f"{best.peak_share:.0%} of the CPU's peak" if best.peak_share < 1 else "as fast as the CPU's measured peak"
    speed = f"{'It' if gain else named(best.variant)} reaches {number(best.gflops)} GFLOPS, which is {share}."
    ours = "With the tuned kernel, the network"
    in_network = [compared(row, ours, "with the compiler's own", fact) for row in network.iloc[1:].itertuples()]
    yield " ".join([gain, speed, *in_network]).strip()
    yield f"The first schedule takes {latency(first)}, and the fastest takes {latency(best)}."
    if limits := [f"{each.bound} for {named(name)}" for name, each in why.items() if each and each.bound]:
        yield f"The limit is {listing(limits)}."
    if (steps := results.median_ms.shift() / results.median_ms).max() > 1:
        step, times = steps.idxmax(), number(fact("speed-up of the largest step", steps.max()))
        before, after = map(named, results.variant[[step - 1, step]])
        yield f"The step that gains most is from {before} to {after}. It makes the kernel {times} times as fast."
    for row in sweep[sweep.verdict != "baseline"].itertuples():
        yield against(row, f"At size {row.size}, the {sweep.variant.iloc[0]} schedule", named(row.variant), fact)
