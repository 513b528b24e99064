"""BERT compiled once for any length, beside a program built for each length."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch

import workbench
from benchmarks.common import models, publish
from workbench.frontend.models.catalog import named_module
from workbench.frontend.models.networks import Options

LENGTHS, EXAMPLE, LONGEST = (1, 7, 33, 128, 300, 512), 128, 512
# A fresh process runs an export at some lengths, and prints its peak memory.
MEMORY = """
import re, sys, numpy, pathlib, workbench
program = workbench.load(sys.argv[1])
for length in map(int, sys.argv[2:] * 2):
    program(*[numpy.ones((1, length), "int64")] * 2)
print(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def peak_mb(folder: Path, lengths: tuple[int, ...]) -> float:
    return int(subprocess.check_output([sys.executable, "-c", MEMORY, folder, *map(str, lengths)])) / 1024


def main(arguments: argparse.Namespace) -> None:
    rows, options = [], {"threads": arguments.threads, "pretuned": False, "cache": False}
    for name in models(arguments, ["bert"]):
        module, longest = named_module(name, Options(sequence_length=LONGEST))
        tokens = {1: torch.export.Dim("tokens", max=LONGEST)}
        program = workbench.compile(
            module, [each[:, :EXAMPLE] for each in longest], dynamic_shapes=(tokens, tokens), **options
        )
        with tempfile.TemporaryDirectory() as scratch:
            for length in LENGTHS:
                inputs, started = [each[:, :length] for each in longest], time.perf_counter()
                program(*inputs)
                first = time.perf_counter() - started
                fixed = workbench.compile(module, inputs, **options)
                times = workbench.race({"fixed": fixed, "varying": program}, inputs).set_index("variant")
                row = {"model": name, "length": length, "first_call_s": first, "fixed_ms": times.median_ms["fixed"]}
                row |= dict(times.loc["varying", ["median_ms", "ratio", "ratio_low", "ratio_high"]])
                rows.append(row | {"fixed_mb": peak_mb(fixed.export(Path(scratch, "fixed")), (length,))})
                print(rows[-1], flush=True)
            memory = peak_mb(program.export(Path(scratch, "varying")), (*LENGTHS, 64, 200))
        print(f"{name}: at all those lengths, and two new ones, the varying program peaks at {memory:.0f} MB")
    publish(arguments, "varying", pd.DataFrame(rows))
