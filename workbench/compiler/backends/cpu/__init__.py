"""The CPU's back end lays a graph out in flat storage, and serves each node with a kernel family."""

from workbench.compiler.backends.cpu import families, grouped_families  # noqa: F401  # importing it registers them
