"""Finds the notebooks and parameter files: inside an installed package, or beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent


def notebook_path(name: str) -> Path:
    return _ROOT / "notebooks" / f"{name}.ipynb"


def parameters_path(notebook: str, name: str) -> Path:
    return _ROOT / "parameters" / notebook / f"{name}.yaml"
