"""Random graphs, compiled once with every axis free, and compared with PyTorch at random sizes."""

import argparse
import contextlib
import copy
import random
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import workbench
from benchmarks.cases import outcome_of, run_cases
from benchmarks.common import publish
from benchmarks.graphs import RandomGraph, limit_of
from workbench.compiler import pass_manager
from workbench.frontend.models.importing import export, write_onnx
from workbench.runtime.program import Program

COUNT, CALLS, TRIES = 300, 6, 200
LENGTHS = (*range(1, 20), 31, 32, 33, 50)
MAX_ELEMENTS = 40_000  # of an input


def random_calls(graph: RandomGraph, program: Program, draw: random.Random) -> Iterator[list[torch.Tensor]]:
    """Yield inputs that both the program and the graph take. Some axes keep the example's length in each."""
    ranges, example = program.manifest.ranges, tuple(tuple(each.shape) for each in graph.inputs)
    for _ in range(TRIES if ranges and ranges.symbols else 1):
        shapes = example
        if ranges:
            numbers = {
                name: draw.choice([own, *draw.sample(LENGTHS, 2)]) for name, own in ranges.numbers(example).items()
            }
            if not ranges.takes(shapes := ranges.shapes(numbers)) or max(map(np.prod, shapes)) > MAX_ELEMENTS:
                continue
        with contextlib.suppress(RuntimeError, ValueError, IndexError):  # the graph has rules of its own
            inputs = list(map(torch.randn, shapes))
            graph(*inputs)
            yield inputs


class VaryingGraphSuite:
    @torch.no_grad()
    def run(self, case: str) -> dict[str, Any]:
        """A case is a seed, and says whether the graph goes through an ONNX file."""
        pass_manager.ALWAYS_VERIFY = True
        seed, calls = int(case.split()[0]), list[list[torch.Tensor]]()
        graph = RandomGraph(seed).eval()
        free = [dict.fromkeys(range(each.ndim), torch.export.Dim.AUTO) for each in graph.inputs]
        options: dict[str, Any] = {"threads": 1 + seed % 2, "cache": False}

        def run() -> list[np.ndarray]:
            with tempfile.TemporaryDirectory() as scratch:
                if case.endswith("onnx"):
                    path = write_onnx(export(graph, graph.inputs, free), Path(scratch))
                    program = workbench.compile(path, graph.inputs, **options)
                else:
                    program = workbench.compile(graph, graph.inputs, dynamic_shapes=free, **options)
            calls.extend(
                each for each, _ in zip(random_calls(graph, program, random.Random(seed)), range(CALLS), strict=False)
            )
            return [output for each in calls for output in program.run(*each)]

        def compare(outputs: Sequence[np.ndarray]) -> None:
            wide = copy.deepcopy(graph).double()
            pairs = (zip(graph(*each), wide(*(x.double() for x in each)), strict=True) for each in calls)
            for found, (near, exact) in zip(outputs, (pair for call in pairs for pair in call), strict=True):
                limit = limit_of(exact.numpy(), near.numpy(), "float32") if exact.numel() else 0
                np.testing.assert_allclose(found, exact.float().numpy(), 0, limit, strict=True)

        outcome, cause = outcome_of(run, compare)
        return {"outcome": outcome, "cause": cause, "sizes": len({str([x.shape for x in each]) for each in calls})}


def main(arguments: argparse.Namespace) -> None:
    seeds = range(1 if arguments.tiny else arguments.draw or COUNT)
    cases = [*map(str, seeds), *(f"{seed} onnx" for seed in seeds[: len(seeds) // 3])]
    rows = run_cases(VaryingGraphSuite, cases, arguments.out / "varying_graphs.jsonl", arguments.resume)
    print(*(f"{row.case}: {row.outcome}: {row.cause}" for row in rows.itertuples() if row.outcome != "right"), sep="\n")
    counts = {"graphs": len(rows), "right": (rows.outcome == "right").sum(), "varied": (rows.sizes > 1).sum()}
    publish(arguments, "varying_graphs", pd.DataFrame([counts]))
