"""The ATen operators that are written in Relax. Importing this registers their rules."""

from workbench.frontend.importers.core import layers, movement, pointwise, reductions, symbols  # noqa: F401
