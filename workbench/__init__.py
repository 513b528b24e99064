"""A research workbench on Apache TVM. The names in `__all__` are its public interface; see docs/python.md."""

import importlib
import sys
from typing import Any

if sys.platform == "win32":
    raise ImportError("The TVM Workbench does not support Windows: it needs fork and POSIX file locks. Use WSL 2.")

# Imported on first use: TVM and PyTorch take seconds, which a bad parameter or `--help` should not wait for.
_HOMES = {
    "compile": "frontend.api",
    "tune": "lab.tuning.api",
    "choose_precision": "lab.precision.api",
    "decoder": "frontend.decoding.api",
    "passes": "compiler.planning",
    "load": "frontend.loading",
    "profile": "lab.profiling.api",
    "race": "lab.races.api",
    "race_sizes": "lab.races.api",
    "kernel": "lab.own_kernels.api",
    "plot": "reports.plots.kernel_plots",
    "Strategy": "lab.search.strategy",
    "minimize": "lab.search.minimizing",
    "importance": "lab.search.importance",
    "read_log": "reports.logs.reader",
    "Run": "reports.session.run",
    "form": "studies.form",
    "BayesianSearch": "lab.search.built_in",
    "RandomSearch": "lab.search.built_in",
    "CheckError": "common.errors",
    "InputError": "common.errors",
    "RunError": "common.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    return getattr(importlib.import_module(f"workbench.{_HOMES[name]}"), name)
