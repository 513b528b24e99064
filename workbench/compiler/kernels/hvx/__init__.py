"""Kernels for Hexagon's vector unit. Notebooks use these names as `hvx.NAME`."""

from workbench.compiler.kernels.hvx.elementwise import (
    ARCHITECTURES,
    CACHE_LINE,
    OPERATORS,
    PIPELINE,
    PREFETCH,
    VECTOR_BYTES,
    Operator,
    hexagon_target,
    operands,
    vtcm_bytes,
    with_prefetch,
    workload,
)

__all__ = [
    "ARCHITECTURES",
    "CACHE_LINE",
    "OPERATORS",
    "PIPELINE",
    "PREFETCH",
    "VECTOR_BYTES",
    "Operator",
    "hexagon_target",
    "operands",
    "vtcm_bytes",
    "with_prefetch",
    "workload",
]
