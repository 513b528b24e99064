"""The time and peak memory of `workbench.compile`, from the torch module, in a fresh process on Linux."""

import argparse
import functools
import multiprocessing
import os
import re
import sys
import tempfile
import time
import warnings
from importlib.util import find_spec
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch

from benchmarks.common import models, publish
from benchmarks.networks import NETWORKS
from workbench.common.statistics import time_ratio
from workbench.frontend.api import compile
from workbench.frontend.models.catalog import named_module
from workbench.frontend.models.networks import Options, builder_of, rescale_weights
from workbench.lab.timing.clock import clocked, in_turns

OTHERS = ("multilayer_perceptron", "resnet18", "deeplabv3", "mobilenetv3_ssdlite")
RACED, ROUNDS = ("resnet50", "mobilenetv2", "bert"), 7


def measure(name: str) -> dict[str, object]:
    module, inputs = builder_of(name)(Options())
    rescale_weights(module, inputs)
    row: dict[str, object] = {"network": name, "weights_gb": sum(each.nbytes for each in module.parameters()) / 1e9}
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
        for attempt in ("compile", "cached"):
            started = time.perf_counter()
            compile(module, inputs)
            row[f"{attempt}_s"] = time.perf_counter() - started
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return row | {"peak_gb": int(kilobytes) * 1024 / 1e9}


def time_one(name: str, is_ours: bool) -> list[float]:
    """Time our uncached compile, or PyTorch's export to ONNX and OpenVINO's compile: in a new process, and again."""
    module, inputs = named_module(name)
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then uses its silent stub
    import onnxscript  # noqa: F401  # neither side's imports are counted
    import openvino

    def theirs() -> None:
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, tuple(inputs), path := Path(scratch, "model.onnx"), verbose=False)
            openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    timed = clocked((lambda: compile(module, inputs, cache=False)) if is_ours else theirs)
    return [timed() / 1e3, timed() / 1e3]


def beside_openvino(name: str, pool: Any) -> dict[str, object]:
    turns = [functools.partial(pool.apply, time_one, (name, is_ours)) for is_ours in (True, False)]
    ours, theirs = np.array(in_turns(turns, ROUNDS))
    row: dict[str, object] = {"network": name}
    for number, which in enumerate(("first", "second")):
        ratio = time_ratio(ours[:, number], theirs[:, number])
        row |= {f"{which}_s": np.median(ours[:, number]), f"{which}_openvino_s": np.median(theirs[:, number])}
        row |= {f"{which}_ratio": ratio.median, f"{which}_low": ratio.low, f"{which}_high": ratio.high}
    return row


def measure_depth(operators: int) -> dict[str, object]:
    """Time the compiling of a chain of small dense layers and activations."""
    layers = (layer for _ in range(operators // 2) for layer in (torch.nn.Linear(32, 32), torch.nn.Tanh()))
    module, started = torch.nn.Sequential(*layers), time.perf_counter()
    compile(module, torch.randn(4, 32), cache=False)
    return {"operators": operators, "compile_s": time.perf_counter() - started}


def main(arguments: argparse.Namespace) -> None:
    names, lengths = (OTHERS[:1], (4,)) if arguments.tiny else ((*NETWORKS, *OTHERS), (500, 5000))
    # The tiny run stays in this process, since a fresh one spends seconds on its imports.
    with ThreadPool(1) if arguments.tiny else multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.map(measure, models(arguments, names), chunksize=1)
        depths = [] if arguments.models else pool.map(measure_depth, lengths, chunksize=1)
        raced = [] if arguments.tiny or not find_spec("openvino") else models(arguments, RACED)
        races = [beside_openvino(name, pool) for name in raced]
    if races:
        publish(arguments, "compiling_beside_openvino", pd.DataFrame(races))
    publish(arguments, "compiling", pd.DataFrame(rows))
    if depths:
        publish(arguments, "compiling_depth", pd.DataFrame(depths))
