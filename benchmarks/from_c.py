"""A standalone export's time from C, over the same program's time from Python."""

import argparse
import functools
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import workbench
from benchmarks.common import models, publish
from workbench.common.statistics import time_ratio
from workbench.lab.timing.clock import clocked, in_turns, median_ms, wait_until_idle

ROUNDS, CALLS = 31, 20


def measure(name: str, threads: int, rounds: int, scratch: Path) -> dict[str, object]:
    folder = workbench.compile(name, threads=threads).export(scratch / "export", standalone=True)
    subprocess.run(["make", "--silent"], cwd=folder, check=True)

    def from_c() -> float:
        wait_until_idle()
        said = subprocess.check_output([folder / "example", "-n", str(CALLS)], cwd=scratch, text=True)
        return float(re.findall(r"median: (\S+)", said)[0])

    def from_python() -> float:
        """It is loaded afresh in each round, as it is in C, since the addresses of its buffers can favour it."""
        program = workbench.load(folder)
        example = program.example
        example.check(program.run(*example.inputs))
        return median_ms(clocked(functools.partial(program, *example.inputs)), CALLS, 0)

    in_c, in_python = in_turns([from_c, from_python], rounds)
    outputs = [np.load(path) for path in sorted(scratch.glob("output*.npy"))]
    ratio = time_ratio(in_c, in_python)
    row = {"model": name, "threads": threads, "c_ms": np.median(in_c), "python_ms": np.median(in_python)}
    error = workbench.load(folder).example.check(outputs)
    return row | {"ratio": ratio.median, "low": ratio.low, "high": ratio.high, "error": error}


def main(arguments: argparse.Namespace) -> None:
    rows = []
    for name in models(arguments, ["dense:8x16x32" if arguments.tiny else "resnet50"]):
        for threads in [arguments.threads or 1] if arguments.threads or arguments.tiny else (1, 2):
            with tempfile.TemporaryDirectory() as scratch:
                rows.append(measure(name, threads, 1 if arguments.tiny else ROUNDS, Path(scratch)))
    publish(arguments, "from_c", pd.DataFrame(rows))
