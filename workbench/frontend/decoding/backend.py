"""The CPU's back end, with what a decoder adds: its weights come from memory for every token."""

from workbench.common.precisions import INT8
from workbench.compiler import passes, pipelines
from workbench.compiler.backends.cpu.backend import CpuBackend
from workbench.compiler.choices import STRASSEN
from workbench.compiler.pass_manager import GraphPass, StepPass


class FloatBackend(CpuBackend):
    passes = (
        *(each for each in pipelines.CPU if each.name != STRASSEN),  # its weights could not serve a single token too
        StepPass("streaming", "Reads a single row's weights in long streams", passes.streaming.run),
    )


class GroupedBackend(CpuBackend):
    passes = (
        GraphPass("grouped_weights", "Stores rounded weights in 8 bits", passes.grouped_weights.run),
        *FloatBackend.passes,
    )


BACKENDS = {"float32": FloatBackend(), INT8: GroupedBackend()}
