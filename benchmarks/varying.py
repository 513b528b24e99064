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
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None"  # TVM imports it if it can, which takes seconds


class TinyEncoder(torch.nn.Embedding):
    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return super().forward(tokens) * mask[..., None]


def peak_mb(folder: Path, lengths: tuple[int, ...], tiny: bool) -> float:
    script = WITHOUT_TORCH + MEMORY if tiny else MEMORY
    return int(subprocess.check_output([sys.executable, "-c", script, folder, *map(str, lengths)])) / 1024


def main(arguments: argparse.Namespace) -> None:
    rows, options = [], {"threads": arguments.threads, "pretuned": False, "cache": False}
    lengths, new_lengths = ((EXAMPLE,), ()) if arguments.tiny else (LENGTHS, (64, 200))
    for name in models(arguments, ["tiny" if arguments.tiny else "bert"]):
        module: torch.nn.Module
        if name == "tiny":
            module, longest = TinyEncoder(8, 8), [torch.randint(8, (1, LONGEST)), torch.ones(1, LONGEST).long()]
        else:
            module, longest = named_module(name, Options(sequence_length=LONGEST))
        tokens = {1: torch.export.Dim("tokens", max=LONGEST)}
        program = workbench.compile(
            module, [each[:, :EXAMPLE] for each in longest], dynamic_shapes=(tokens, tokens), **options
        )
        with tempfile.TemporaryDirectory() as scratch:
            for length in lengths:
                inputs, started = [each[:, :length] for each in longest], time.perf_counter()
                program(*inputs)
                first = time.perf_counter() - started
                fixed = workbench.compile(module, inputs, **options)
                rounds = {"rounds": 3} if arguments.tiny else {}
                times = workbench.race({"fixed": fixed, "varying": program}, inputs, **rounds).set_index("variant")
                row = {"model": name, "length": length, "first_call_s": first, "fixed_ms": times.median_ms["fixed"]}
                row |= dict(times.loc["varying", ["median_ms", "ratio", "ratio_low", "ratio_high"]])
                row["fixed_mb"] = peak_mb(fixed.export(Path(scratch, "fixed")), (length,), arguments.tiny)
                rows.append(row)
                print(row, flush=True)
            memory = peak_mb(program.export(Path(scratch, "varying")), (*lengths, *new_lengths), arguments.tiny)
        print(f"{name}: at those lengths and {len(new_lengths)} new ones, the varying program peaks at {memory:.0f} MB")
    publish(arguments, "varying", pd.DataFrame(rows))
