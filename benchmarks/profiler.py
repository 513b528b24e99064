"""Whether the profiler's kernel times sum to the whole, and its FLOPs agree with PyTorch's counter."""

import argparse
import time

import pandas as pd
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import workbench
from benchmarks.common import models, publish
from workbench.frontend.models.catalog import load_model
from workbench.frontend.models.sources import TorchSource


def main(arguments: argparse.Namespace) -> None:
    rows = []
    for name in models(arguments, ["dense:8x16x32"] if arguments.tiny else ["resnet50", "mobilenetv2", "bert"]):
        source = load_model(name)
        assert isinstance(source, TorchSource), "PyTorch counts the FLOPs of its own models only"
        # The counter does not see inside the CPU's fused attention.
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            source.module(*map(torch.tensor, source.inputs))
        for threads in [1] if arguments.tiny else [1, 2]:
            program = workbench.compile(source.module, source.inputs, threads=threads, cache=False)
            started = time.perf_counter()
            summary = workbench.profile(program).summary
            row = {"network": name, "threads": threads, "profiling_s": time.perf_counter() - started}
            row |= {key: summary[key] for key in ("kernel_sum_ms", "end_to_end_ms", "kernel_share", "named_share")}
            rows.append(row | {"flops_over_torch": summary["flops"] / counter.get_total_flops()})
    publish(arguments, "profiler", pd.DataFrame(rows))
