"""Kernels for Hexagon's vector unit. Notebooks use these names as `hvx.NAME`."""

from workbench.compiler.kernels.hvx.elementwise import (  # noqa: F401
    ARCHITECTURES,
    OPERATORS,
    PIPELINE,
    PREFETCH,
    VECTOR_BYTES,
    Operator,
    hexagon_target,
    operands,
    vtcm_bytes,
    workload,
)
