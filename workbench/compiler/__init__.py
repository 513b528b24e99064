"""The CPU pipeline: Relax in, a graph of simple operators, fused strided kernels, Relax out."""
