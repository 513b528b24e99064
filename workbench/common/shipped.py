"""Finds the notebooks and parameter files: inside an installed package, or beside it in a checkout."""

import sys
from pathlib import Path

# What `workbench get-emulators` fetches.
EMULATORS, ARM_ROOT = (Path(sys.prefix, "share", "tvm-workbench", name) for name in ("qemu", "aarch64"))

_PACKAGE = Path(__file__).parents[1]
ROOT = _PACKAGE if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent


def notebook_path(name: str) -> Path:
    return ROOT / "notebooks" / f"{name}.ipynb"


def records_folder() -> Path:
    return ROOT / "parameters" / "records"
