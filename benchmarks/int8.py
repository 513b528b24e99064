"""Quantised files beside ONNX Runtime and OpenVINO on the same file. It downloads one public model."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from huggingface_hub import hf_hub_download
from scipy.stats import gmean

from benchmarks.common import models, publish
from workbench.common.statistics import time_ratio
from workbench.compiler.kernels.cpu.dots import BYTES, dots_for
from workbench.compiler.targets.cpu import Cpu
from workbench.compiler.targets.resolving import resolve_target
from workbench.frontend.compiling import Settings, compile
from workbench.frontend.models.catalog import load_model
from workbench.frontend.models.files import open_file
from workbench.frontend.models.quantisation_loss import loss
from workbench.frontend.models.sources import Source
from workbench.frontend.opening import with_dtype
from workbench.lab.devices.spec import DeviceSpec
from workbench.lab.races.peers import onnx_session, peer
from workbench.lab.races.race import exported, race
from workbench.runtime.inputs import other_inputs
from workbench.runtime.program import Program

MODELS, ROUNDS, PEERS = ("resnet50", "mobilenetv2", "inceptionv3", "bert", "minilm"), 15, ("onnxruntime", "openvino")
LOSS_INPUTS = 8


def _models(name: str) -> tuple[Source, Source]:
    """Return the quantised model, and its float32 form."""
    if name != "minilm":
        model = load_model(name)
        # The table reports the loss, so no model is refused for it.
        model = with_dtype(model, "int8", [other_inputs(model.inputs), model.inputs], max_loss=np.inf)
        assert model.original
        return model.informative(), model.original
    tokens = np.random.default_rng(0).integers(1000, 20000, (1, 128))
    paths = [Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/model{end}.onnx")) for end in ("_quantized", "")]
    ours, exact = (open_file(path, inputs=[tokens, np.ones_like(tokens), np.zeros_like(tokens)]) for path in paths)
    return ours.informative(), exact


def _loss_ratio(model: Source, exact: Source, program: Program) -> tuple[float, float]:
    """Return our loss, and its ratio to ONNX Runtime's, as root mean squares over shuffled inputs."""
    session, draw, losses = onnx_session(model.onnx_file(), 1), np.random.default_rng(0), []
    for _ in range(LOSS_INPUTS):
        inputs = [draw.permutation(each.reshape(-1)).reshape(each.shape) for each in model.inputs]
        theirs = session.run(None, {each.name: array for each, array in zip(session.get_inputs(), inputs, strict=True)})
        losses.append([loss(outputs, exact.run(inputs)) for outputs in (program.run(*inputs), theirs)])
    ours, theirs = np.sqrt(np.mean(np.square(losses), axis=0))
    return ours, ours / theirs


def _rows(name: str, counts: list[int], rounds: int, scratch: Path) -> Iterator[dict[str, Any]]:
    model, exact = _models(name)
    for threads in counts:
        program = compile(model, Settings(resolve_target(threads=threads)))
        here = DeviceSpec(str(program.target))
        contenders = [
            exported("workbench", program.export(scratch / "ours")),
            *(peer(each, model, here, scratch) for each in PEERS),
        ]
        rows = race(contenders, model.inputs, model.expected, here, rounds)
        times = {key: np.median(each.samples_ms) for key, each in rows.items() if each.samples_ms}
        row = {"model": name, "threads": threads, **times, "ratio": np.nan}
        # A runtime that fails its check has no time.
        if "workbench" in times and (rivals := times.keys() & ({"onnxruntime"} if name == "minilm" else set(PEERS))):
            rival = rows[min(rivals, key=times.__getitem__)]
            ratio = time_ratio(rows["workbench"].samples_ms, rival.samples_ms, rows["workbench"].processes)
            row |= {"ratio": ratio.median, "low": ratio.low, "high": ratio.high}
        row |= dict(zip(("loss", "of_onnxruntime"), _loss_ratio(model, exact, program), strict=True))
        yield row | {"comment": "; ".join(f"{key}: {each.comment}" for key, each in rows.items() if each.comment)}


def main(arguments: argparse.Namespace) -> None:
    print("8-bit products:", dots_for(Cpu.of(resolve_target()), BYTES)[0].name)
    rows = []
    names, counts, rounds = (["dense:8x32x32"], [1], 3) if arguments.tiny else (MODELS, [1, 2], ROUNDS)
    for name in models(arguments, names):
        with tempfile.TemporaryDirectory() as scratch:
            for row in _rows(name, [arguments.threads] if arguments.threads else counts, rounds, Path(scratch)):
                print(row, flush=True)
                rows.append(row)
    publish(arguments, "int8", table := pd.DataFrame(rows))
    print("Geometric means:", table[table.model != "minilm"].groupby("threads").ratio.agg(gmean).to_dict())
