"""Kernels for any GPU, and their OpenCL form."""
