"""Moved to `migrations`."""

from workbench.common.migrations import infer_listing as listing  # noqa: F401
