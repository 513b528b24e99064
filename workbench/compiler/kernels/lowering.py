"""Moved to `ir`."""

from workbench.compiler.ir import before_packing  # noqa: F401
