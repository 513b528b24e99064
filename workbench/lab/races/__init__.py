"""Checks, then times: whole programs, single kernels, and the kernels inside a program."""
