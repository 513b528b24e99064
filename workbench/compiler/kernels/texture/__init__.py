"""Kernels that keep their tensors in texels, for Adreno GPUs."""
