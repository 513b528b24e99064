"""A research workbench on Apache TVM. The names in `__all__` are its public interface; see docs/python.md."""

import importlib
import sys
from typing import Any

if sys.platform == "win32":
    raise ImportError("The TVM Workbench does not support Windows: it needs fork and POSIX file locks. Use WSL 2.")

# Imported on first use: TVM and PyTorch take seconds, which a bad parameter or `--help` should not wait for.
_HOMES = {
    "compile": "api.compiling",
    "decoder": "api.decoding",
    "passes": "api.listing",
    "load": "programs.varying",
    "profile": "api.profiling",
    "race": "api.racing",
    "race_sizes": "api.racing",
    "kernel": "api.kernel",
    "plot": "views.any_table",
    "Strategy": "search.strategy",
    "minimize": "api.minimizing",
    "read_log": "logs.reader",
    "Run": "session.run",
    "form": "api.form",
    "BayesianSearch": "search.strategies",
    "RandomSearch": "search.strategies",
    "CheckError": "errors",
    "InputError": "errors",
    "RunError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(importlib.import_module(f"workbench.{_HOMES[name]}"), name)
