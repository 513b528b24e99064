"""Builds, checks and times programs, always in worker processes."""
