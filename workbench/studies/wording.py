"""The words that all findings share: for a runtime, a device, a time and a comparison."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from workbench.common.statistics import FASTER, NO_DIFFERENCE, SAME_PROGRAM, SLOWER, TOO_FEW, TOO_NOISY, Interval
from workbench.common.tables import counted, number

Fact = Callable[[str, Any], Any]  # `Run.fact`
RUNTIMES = {
    "workbench": "the workbench",
    "workbench_buffers": "its own program without textures",
    "workbench_float32": "its own float32 program",
    "workbench_backend": "its own back end for torch.compile",
    "workbench_c": "its own program called from C",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "pytorch": "PyTorch",
    "torch_compile": "torch.compile",
    "stock_tvm": "stock TVM",
    "llama_cpp": "llama.cpp",
}
DOUBTS = {TOO_NOISY: "the timings are too noisy to be sure", TOO_FEW: "there were too few rounds to be sure"}


def named(variant: str) -> str:
    """Return a runtime's own name, or any other variant's in quotes."""
    return RUNTIMES.get(variant, f"“{variant}”")


def sentence(text: str) -> str:
    """Capitalise an opening article. A name keeps its case."""
    return re.sub(r"^(the|an?|its?) ", lambda word: word[0].capitalize(), text)


def listing(items: Iterable[str]) -> str:
    """Join words as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join((words := list(items))[:-1]), *words[-1:]]))


def device(target: str, fact: Fact) -> str:
    """Spell out a CPU's name in a table, such as "llvm znver3 x2"."""
    if not (found := re.fullmatch(r"llvm ([^\s+]+)\S* x(\d+)( on .+)?", target)):
        return target
    return f"the {found[1]} CPU{found[3] or ''} with {counted(fact('threads', int(found[2])), 'thread')}"


def latency(row: Any) -> str:
    return f"{number(row.median_ms)} ms ({number(row.low_ms)} to {number(row.high_ms)})"


def in_times(subject: str, ratio: Interval, verdict: str, other: str, fact: Fact, doubt: str = "") -> str:
    """Word the subject's time over the other's, as in "A is 2.10 times as fast as B (2.05 to 2.20)."

    `doubt` says why there is no verdict, if `DOUBTS` does not.
    """
    if verdict == SAME_PROGRAM:
        return sentence(f"{subject} is the same program as {other}.")
    is_sure = verdict in (FASTER, SLOWER, NO_DIFFERENCE)
    word, times = ("fast", ratio.inverse) if ratio.median < 1 else ("slow", ratio)
    how = f"about as fast as {other}"
    if verdict != NO_DIFFERENCE and round(times.median, 2) > 1:
        fact(f"{subject} against {other}: times as {word}", times)
        ends = f" ({number(times.low)} to {number(times.high)})" if is_sure and times.low < times.high else ""
        how = f"{number(times.median)} times as {word} as {other}{ends}"
    return sentence(f"{subject} is {how}." if is_sure else f"{subject} seems {how}, but {doubt or DOUBTS[verdict]}.")


def compared(row: Any, subject: str, baseline: str, fact: Fact) -> str:
    """Say how a race's row does against its baseline."""
    return in_times(subject, Interval(row.ratio, row.ratio_low, row.ratio_high), row.verdict, baseline, fact)


def against(row: Any, baseline: str, other: str, fact: Fact) -> str:
    """Say how a race's baseline does against one of its rows."""
    return in_times(baseline, Interval(row.ratio, row.ratio_low, row.ratio_high).inverse, row.verdict, other, fact)
