"""The time and peak memory of `workbench.compile`, from the torch module, in a fresh process on Linux."""

import argparse
import multiprocessing
import os
import re
import tempfile
import time
from multiprocessing.pool import ThreadPool
from pathlib import Path
from unittest import mock

import pandas as pd
import torch

from benchmarks.common import models, publish
from benchmarks.networks import NETWORKS
from workbench.frontend.api import compile
from workbench.frontend.models.networks import Options, builder_of, rescale_weights

OTHERS = ("multilayer_perceptron", "resnet18", "deeplabv3", "mobilenetv3_ssdlite")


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
    publish(arguments, "compiling", pd.DataFrame(rows))
    if depths:
        publish(arguments, "compiling_depth", pd.DataFrame(depths))
