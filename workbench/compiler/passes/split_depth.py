"""Shares a GPU product's depth among blocks, where its rows and columns alone would leave multiprocessors idle."""

from dataclasses import replace

from workbench.compiler.kernels.gpu.gemm import Gemm
from workbench.compiler.layout.steps import Steps
from workbench.compiler.options import Options
from workbench.compiler.targets.gpu import Gpu

MOST_OFFERED = 3


def run(steps: Steps, options: Options) -> None:
    gpu = Gpu.of(options.target)
    for number, step in enumerate(steps.calls):
        if isinstance(kernel := step.kernel, Gemm) and len(counts := kernel.product.ranked_parts(gpu)) > 1:
            offers = {f"{count} parts" if count > 1 else "1 part": count for count in (*counts[:MOST_OFFERED], 1)}
            parts = options.choices.choose("split_depth", kernel.signature, offers, step.layers[:1])
            steps.calls[number] = replace(step, kernel=replace(kernel, parts=parts))
