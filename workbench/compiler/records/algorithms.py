"""Moved to `database`."""

from workbench.compiler.records.database import AlgorithmRecord, by_choice, read_algorithms, write_algorithms  # noqa
