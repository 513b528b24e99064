"""A standalone export's time from C, over the same program's time from Python."""

import argparse
import functools
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import workbench
from benchmarks.common import models, publish
from workbench.common.statistics import time_ratio
from workbench.lab.races.from_c import from_c, median_ms_in_c, outputs_in
from workbench.lab.races.race import example_of
from workbench.lab.timing.clock import clocked, in_turns, median_ms, wait_until_idle

ROUNDS, CALLS = 31, 20


def measure(name: str, threads: int, rounds: int, scratch: Path) -> dict[str, object]:
    from_c(name, workbench.compile(name, threads=threads), folder := scratch / "export")

    def in_example() -> float:
        wait_until_idle()
        return median_ms_in_c(folder, CALLS)

    def from_python() -> float:
        """It is loaded afresh in each round, as it is in C, since the addresses of its buffers can favour it."""
        program = workbench.load(folder)
        example = program.example
        example.check(program.run(*example.inputs))
        return median_ms(clocked(functools.partial(program, *example.inputs)), CALLS, 0)

    in_c, in_python = in_turns([in_example, from_python], rounds)
    ratio = time_ratio(in_c, in_python)
    row = {"model": name, "threads": threads, "c_ms": np.median(in_c), "python_ms": np.median(in_python)}
    error = example_of(workbench.load(folder)).check(outputs_in(folder))
    return row | {"ratio": ratio.median, "low": ratio.low, "high": ratio.high, "error": error}


def main(arguments: argparse.Namespace) -> None:
    rows = []
    for name in models(arguments, ["dense:8x16x32" if arguments.tiny else "resnet50"]):
        for threads in [arguments.threads or 1] if arguments.threads or arguments.tiny else (1, 2):
            with tempfile.TemporaryDirectory() as scratch:
                rows.append(measure(name, threads, 1 if arguments.tiny else ROUNDS, Path(scratch)))
    publish(arguments, "from_c", pd.DataFrame(rows))
