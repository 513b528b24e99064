"""For a model whose weights outgrow the caches: a product with one row reads them in long streams."""

from dataclasses import replace

from workbench.compiler.layout.steps import Steps
from workbench.compiler.options import Options
from workbench.schedules.cpu.gemm import Gemm
from workbench.schedules.cpu.gemv import Gemv
from workbench.targets import Cpu

AVX512_LANES = 16


def run(steps: Steps, options: Options) -> None:
    cpu = Cpu.of(options.target)
    # As measured: Zen 4, with AVX-512, reads one stream fastest, and Zen 2 reads four 1.4 times as fast as one.
    # Zen 5 reads floats 1.1 times as fast in four, and 8-bit weights no faster.
    usual = 1 if cpu.lanes >= AVX512_LANES else 4
    streams = {"dense": 4 if options.target.attrs.get("mcpu") == "znver5" else usual, "grouped_dense": usual}
    for number, step in enumerate(steps.calls):
        kernel = step.kernel
        if isinstance(kernel, Gemm) and kernel.family in streams and kernel.depth and not kernel.rows:
            streamed = Gemv(kernel.operands, kernel, streams[kernel.family], cpu.threads > 1)
            steps.calls[number] = replace(step, kernel=streamed)
