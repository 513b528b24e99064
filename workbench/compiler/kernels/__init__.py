"""Kernels with their schedules and search spaces: a folder for each kind of target."""
