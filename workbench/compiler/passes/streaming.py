"""For a model whose weights outgrow the caches: a product with one row reads them as one stream."""

from dataclasses import replace

from workbench.compiler.layout.steps import Steps
from workbench.compiler.options import Options
from workbench.schedules.cpu.gemm import Gemm
from workbench.schedules.cpu.gemv import Gemv
from workbench.targets import threads_of


def run(steps: Steps, options: Options) -> None:
    for number, step in enumerate(steps.calls):
        kernel = step.kernel
        if (
            isinstance(kernel, Gemm)
            and kernel.family in ("dense", "grouped_dense")
            and kernel.depth
            and not kernel.rows
        ):
            steps.calls[number] = replace(step, kernel=Gemv(kernel.operands, kernel, threads_of(options.target) > 1))
