"""ATen operators in terms of others, where PyTorch has no decomposition or an unsuitable one."""

from workbench.frontend.importers.decompositions import (  # noqa: F401
    grid_sampling,
    indexing,
    maths,
    ordering,
    resampling,
    selection,
    windows,
)
