"""The route for CUDA, OpenCL, ROCm and Metal."""

from workbench.compiler.backends.gpu.backend import GpuBackend

__all__ = ["GpuBackend"]
