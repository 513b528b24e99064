"""Turns each product of a single row into a `Gemv`, which is faster when the weights do not fit in the caches."""

from dataclasses import replace

from workbench.compiler.kernels.cpu.gemm import Gemm
from workbench.compiler.kernels.cpu.gemv import Gemv
from workbench.compiler.layout.steps import Steps
from workbench.compiler.options import Options
from workbench.compiler.targets.cpu import Cpu


def run(steps: Steps, options: Options) -> None:
    cpu = Cpu.of(options.target)
    streams = dict(zip(("dense", "grouped_dense"), cpu.streams, strict=True))
    for number, step in enumerate(steps.calls):
        kernel = step.kernel
        if isinstance(kernel, Gemm) and kernel.family in streams and kernel.depth and not kernel.rows:
            streamed = Gemv(kernel.operands, kernel, streams[kernel.family], cpu.threads > 1)
            steps.calls[number] = replace(step, kernel=streamed)
