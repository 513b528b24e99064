"""The routes from Relax to kernels. Importing one registers it."""

from workbench.compiler.backends import cpu, gpu  # noqa: F401
