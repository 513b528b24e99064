"""Tuning records: the files that hold them, and how they are applied to a plan."""
