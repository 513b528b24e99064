"""A kernel's measured time beside its bounds, with the one that binds."""

from dataclasses import dataclass

import pandas as pd
from tvm import tirx

from workbench.common.tables import number
from workbench.compiler.ir import nodes_of
from workbench.compiler.targets.cpu import Cpu
from workbench.lab.explaining import advice
from workbench.lab.explaining.bounds import bounded_parts
from workbench.lab.explaining.tracing import trace
from workbench.runtime.checking import Arrays
from workbench.runtime.program import Program

MEASURED = "measured time"
EXPLAINED = 0.35  # the share of the time that the bounds must reach
CALL_MS = 0.001  # about what it costs to call any kernel from Python
SHOWN_LINES = 40


@dataclass(frozen=True, repr=False)
class Explanation:
    """Why a kernel takes as long as it does. `workbench.plot(why.bounds)` draws the bounds."""

    kernel: str
    bound: advice.Bound | None  # None if no bound explains the time
    advice: str
    measured_ms: float
    bounds: pd.DataFrame  # the measured time, and then each bound
    assembly: str  # of the hot loop

    def __repr__(self) -> str:
        verdict = f"is bound by {self.bound}" if self.bound else "meets no bound"
        rows = [f"  {row.limit:18}{row.ms:10.4f} ms {row.share:5.0%}" for row in self.bounds[1:].itertuples()]
        code = self.assembly.expandtabs().splitlines()
        more = [f"        ... `.assembly` has all {len(code)} lines"] if len(code) > SHOWN_LINES else []
        heading = f"{self.kernel} takes {number(self.measured_ms)} ms (measured), and {verdict}."
        return "\n".join([heading, self.advice, "Bounds (modelled):", *rows, "Hot loop:", *code[:SHOWN_LINES], *more])


def explain(program: Program, inputs: Arrays, kernel: str, measured_ms: float) -> Explanation:
    """Explain the time that one call of a program's kernel was measured to take."""
    loops, cpu = nodes_of(tirx.For, program.manifest.kernel(kernel).body), Cpu.of(program.target)
    threads = program.threads if any(each.kind == tirx.ForKind.PARALLEL for each in loops) else 1
    parts = bounded_parts(traced := trace(program, inputs, kernel), threads)
    times = pd.DataFrame([part.ms for part in parts])
    # The parts run one after another, and each has its own bound.
    longest, limits = times.max(axis=1), times.idxmax(axis=1)
    explained = longest.sum() / measured_ms
    hot = parts[longest[limits == longest.groupby(limits).sum().idxmax()].idxmax()]
    limit = advice.binding(hot, explained)
    found: tuple[advice.Bound | None, str] | None
    if explained >= EXPLAINED:
        found = advice.diagnose(hot, limit, explained, traced, cpu)
    elif measured_ms < 3 * CALL_MS:
        found = None, "The kernel is so short that its call takes most of the time. Fuse it with its neighbours."
    else:
        found = advice.in_the_code(hot, traced, cpu)
    bound, words = found or (
        None,
        f"No bound explains the time: the nearest, the {limit}, accounts for {explained:.0%} of it. "
        "Look for subnormal numbers, branches that depend on data, threads with unequal shares, or a busy machine.",
    )
    if threads < program.threads and measured_ms > 30 * CALL_MS:
        words += f" It also has no parallel loop, and so uses one of its {program.threads} threads."
    table = pd.DataFrame({"limit": [MEASURED, *times], "ms": [measured_ms, *times.sum()]})
    table["share"], table["binds"] = table.ms / measured_ms, (table.limit == limit) & bool(bound)
    table["evidence"] = ["measured", *["modelled"] * len(times.columns)]
    return Explanation(kernel, bound, words, measured_ms, table, hot.code.text)
