"""Lays a graph out over flat storage, and turns it into calls of kernels. CPUs and GPUs share it."""
