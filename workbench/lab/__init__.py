"""Runs, checks, times and tunes programs and kernels, on any device."""
