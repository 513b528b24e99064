"""Writes an exported program into the user's folder."""

from collections.abc import Callable
from pathlib import Path

from workbench.common.errors import InputError
from workbench.common.folders import Folder


def write_export(folder: Path, write: Callable[[Path], None]) -> Path:
    """`write` puts the program's files into an empty folder."""
    try:
        (export := Folder(folder, "export")).require_ours_or_empty("an exported program")
        with export.replacing() as draft:
            write(draft)
    except OSError as error:
        raise InputError(f"cannot export to {folder}: {error.strerror or error}") from error
    return folder
