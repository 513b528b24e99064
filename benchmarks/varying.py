"""Programs compiled once for any size: beside ONNX Runtime on sentences, and beside programs built for one size."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch.export import Dim

import workbench
from benchmarks.common import models, publish
from workbench.frontend.models.catalog import named_module
from workbench.frontend.models.networks import Options
from workbench.runtime.program import Program
from workbench.runtime.ranges import inputs_at

TOKENS, SIDES = {1: Dim("tokens", max=512)}, {2: Dim("height", min=160, max=512), 3: Dim("width", min=160, max=512)}
# The network, the axes that vary in each input, and the sizes. The example has the first of them.
SWEEPS: dict[str, tuple[str, dict[int, Any], list[Any]]] = {
    "tokens": ("bert", TOKENS, [128, 1, 7, 33, 300, 512]),
    "batch": ("resnet50", {0: Dim("batch", max=8)}, [1, 3, 8]),
    "image": ("resnet50", SIDES, [(224, 224), (160, 160), (200, 333), (384, 288), (512, 512)]),
}
FILES = {"minilm": "model", "minilm_onnx": "model", "minilm_quantised": "model_quantized"}
SENTENCES, SHORTEST, LONGEST, CALLS = 100, 3, 200, 10_000
# A fresh process without PyTorch runs an export at random lengths, and prints its memory after each tenth of the calls.
MEMORY = """
import sys; sys.modules["torch"] = sys.modules["onnx"] = None
import numpy, psutil, workbench
program, (longest, calls) = workbench.load(sys.argv[1]), map(int, sys.argv[2:])
for lengths in numpy.random.default_rng(0).integers(1, longest + 1, (10, calls // 10)):
    for length in lengths:
        program(*[numpy.ones((1, length), "int64")] * len(program.example.inputs))
    print(psutil.Process().memory_info().rss / 2**20)
"""


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, mask, types).last_hidden_state


def timed_compile(model: Any, inputs: Sequence[Any], **options: Any) -> tuple[Program, float]:
    started = time.perf_counter()
    program = workbench.compile(model, inputs, threads=1, pretuned=False, cache=False, **options)
    return program, time.perf_counter() - started


def beside_fixed(program: Program, module: torch.nn.Module, sizes: list[Any], rounds: int) -> Iterator[dict[str, Any]]:
    for size, inputs in inputs_at(program.manifest.ranges, program.example.inputs, sizes).items():  # type: ignore[union-attr]
        fixed, seconds = timed_compile(module, inputs)
        times = workbench.race({"fixed": fixed, "varying": program}, inputs, rounds=rounds).set_index("variant")
        ratios = dict(times.loc["varying", ["median_ms", "ratio", "ratio_low", "ratio_high"]])
        yield {"size": size, "fixed_compile_s": seconds, "fixed_ms": times.median_ms["fixed"]} | ratios


def beside_onnx_runtime(name: str) -> tuple[Program, dict[str, Any]]:
    """Both answer each sentence once, in turns, and neither has a warm-up."""
    draw, path = np.random.default_rng(0), hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{FILES[name]}.onnx")
    example, *sentences = (
        [draw.integers(1000, 30000, (1, length)), np.ones((1, length), "int64"), np.zeros((1, length), "int64")]
        for length in (128, *draw.permutation(np.linspace(SHORTEST, LONGEST, SENTENCES).astype(int)))
    )
    model, marks = (Encoder().eval(), [TOKENS] * 3) if name == "minilm" else (path, None)
    program, seconds = timed_compile(model, example, dynamic_shapes=marks)
    row = {
        "model": name,
        "compile_s": seconds,
        "fixed_compile_s": timed_compile(model, example, dynamic_shapes=False)[1],
    }
    with tempfile.TemporaryDirectory() as scratch:  # the check has warmed up the one that was compiled
        program = workbench.load(program.export(scratch))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, totals = onnxruntime.InferenceSession(path, options), np.zeros(2)
    for inputs in sentences:
        feed = {each.name: array for each, array in zip(session.get_inputs(), inputs, strict=True)}
        started = time.perf_counter()
        program(*inputs)
        between = time.perf_counter()
        session.run(None, feed)
        totals += between - started, time.perf_counter() - between
    return program, row | {"total_s": totals[0], "onnxruntime_s": totals[1], "ratio": totals[0] / totals[1]}


def memory_table(program: Program, calls: int) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-c", MEMORY, str(program.export(scratch)), str(LONGEST), str(calls)]
        sizes = list(map(float, subprocess.check_output(command).split()))
    return pd.DataFrame({"calls": np.arange(1, 11) * (calls // 10), "resident_mb": sizes})


def main(arguments: argparse.Namespace) -> None:
    tiny = torch.nn.Embedding(8, 8)  # which also takes the first compile's imports out of the others' times
    program, _ = timed_compile(tiny, [torch.randint(8, (1, 12))], dynamic_shapes=[TOKENS])
    if arguments.tiny:
        publish(arguments, "varying_tokens", pd.DataFrame(beside_fixed(program, tiny, [7], rounds=3)))
        return publish(arguments, "varying_memory", memory_table(program, 20))
    for name in models(arguments, [*FILES, *SWEEPS]):
        if name in FILES:
            program, row = beside_onnx_runtime(name)
            publish(arguments, f"varying_{name}", pd.DataFrame([row]))
            if name == "minilm":
                publish(arguments, "varying_memory", memory_table(program, arguments.draw or CALLS))
            continue
        network, axes, sizes = SWEEPS[name]
        module, inputs = named_module(network, Options())
        program, seconds = timed_compile(module, inputs, dynamic_shapes=[axes] * len(inputs))
        table = pd.DataFrame(beside_fixed(program, module, sizes, rounds=15))
        publish(arguments, f"varying_{name}", table.assign(compile_s=seconds))
