"""Relax's operators in terms of the graph's nodes, a file for each family."""

from workbench.compiler.graph.rules import elementwise, images, movement, products, reductions  # noqa: F401  # they register their rules
