"""The CPU's route: lays a graph out in flat storage, and serves each node with a kernel family."""

from workbench.compiler.backends.cpu import backend, integer_families  # noqa: F401  # importing a back end or a family registers it
