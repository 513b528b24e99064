"""Random graphs, quantised in random forms by ONNX Runtime. Each must pass the compiler's check to one step."""

import argparse
import logging
import random
import tempfile
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import workbench
from benchmarks.cases import outcome_of, run_cases
from benchmarks.common import publish
from benchmarks.graphs import RandomGraph
from workbench.frontend.models.onnx_runtime import import_onnxruntime, reference_session

COUNT = 300


def _quantised(graph: RandomGraph, draw: random.Random, folder: Path) -> Path:
    import_onnxruntime()
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(graph.eval(), tuple(graph.inputs), folder / "m.onnx", dynamo=False)
    names, kinds = (
        [each.name for each in reference_session(str(folder / "m.onnx")).get_inputs()],
        quantization.QuantType,
    )
    feeds = iter([{name: torch.randn_like(graph.inputs[0]).numpy() for name in names} for _ in range(3)])
    data, weights = draw.choice([(kinds.QInt8, kinds.QInt8), (kinds.QUInt8, kinds.QInt8), (kinds.QUInt8, kinds.QUInt8)])
    settings = {"per_channel": draw.random() < 0.5, "weight_type": weights}
    if draw.random() < 0.15:
        quantization.quantize_dynamic(folder / "m.onnx", folder / "q.onnx", **settings)
    else:
        reader, form = (
            type("Reader", (), {"get_next": lambda _: next(feeds, None)})(),
            draw.choice([*quantization.QuantFormat]),
        )
        quantization.quantize_static(
            folder / "m.onnx", folder / "q.onnx", reader, form, activation_type=data, **settings
        )
    return folder / "q.onnx"


class QuantisedGraphSuite:
    def run(self, case: str) -> dict[str, Any]:
        graph, families = RandomGraph(seed := int(case)), set[str]()
        with tempfile.TemporaryDirectory() as scratch:
            try:
                session = reference_session(str(path := _quantised(graph, random.Random(seed), Path(scratch))))
                feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), graph.inputs, strict=False)}
                session.run(None, feed)
            except Exception as error:  # the exporter, the quantiser or ONNX Runtime itself
                return {"outcome": "no file", "cause": str(error)[:200]}

            def run() -> Any:
                program = workbench.compile(path, list(feed.values()), threads=1 + seed % 2, cache=False)
                families.update(kernel.family for kernel in program.manifest.kernels.values())

            row = dict(zip(("outcome", "cause"), outcome_of(run, lambda _: None), strict=True))
        return row | {"has_integer_kernel": any(each.startswith("int8") for each in families)}


def main(arguments: argparse.Namespace) -> None:
    seeds = [str(seed) for seed in range(1 if arguments.tiny else arguments.draw or COUNT)]
    rows = run_cases(QuantisedGraphSuite, seeds, arguments.out / "int8_graphs.jsonl", arguments.resume)
    faults = rows[~rows.outcome.isin(["right", "no file"])]
    print(*(f"{row.case}: {row.outcome}: {row.cause}" for row in faults.itertuples()), sep="\n")
    counts = rows.outcome.value_counts().to_dict() | {"with an integer kernel": rows.has_integer_kernel.sum()}
    publish(arguments, "int8_graphs", pd.DataFrame([counts]))
