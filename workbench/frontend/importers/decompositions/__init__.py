"""ATen operators in terms of others, where PyTorch has no decomposition or an unsuitable one."""

from workbench.frontend.importers.decompositions import indexing, maths, ordering, resampling, selection, windows  # noqa: F401
