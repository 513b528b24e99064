"""Writes an exported program into the user's folder."""

from collections.abc import Callable
from pathlib import Path

from workbench.common.files import replacing_files
from workbench.errors import InputError
from workbench.runtime.library import FILES
from workbench.runtime.manifest import EXAMPLE, MANIFEST, VARYING_FILES, WEIGHTS


def write_export(folder: Path, write: Callable[[Path], None]) -> Path:
    """`write` puts the program's files into an empty folder."""
    try:
        visible = [] if not folder.is_dir() else [each for each in folder.iterdir() if each.name[0] != "."]
        if folder.is_file() or (visible and not (folder / MANIFEST).exists()):
            raise InputError(f"{folder} exists and is not an exported program; choose a new or empty folder")
        with replacing_files(folder, [*FILES, *VARYING_FILES, WEIGHTS, EXAMPLE, MANIFEST]) as draft:
            write(draft)
    except OSError as error:
        raise InputError(f"cannot export to {folder}: {error.strerror or error}") from error
    return folder
