"""Keeps run folders small. Identical weights are one file with several names, so any copy of a folder is whole."""

import contextlib
import filecmp
import os
import shutil
from pathlib import Path

from workbench.common.folders import Folder
from workbench.reports.runs.record import LOCK, NOTEBOOK, OUTPUTS, RECORD, REPORT

WEIGHTS = "weights.bin"
MIN_SHARED_BYTES = 64 * 1024


def share_weights(folder: Path) -> None:
    """Links each of a run's packed weights to the same bytes in a run beside it, or elsewhere in its outputs/."""
    root = next((each for each in folder.parents[:2] if each.name == OUTPUTS.name), folder.parent)
    patterns = [
        f"{depth}/{inside}/{WEIGHTS}"
        for depth in ("*", "*/*")[: 1 + (root.name == OUTPUTS.name)]
        for inside in ("library", "libraries/*")
    ]
    for ours in (*folder.glob(f"library/{WEIGHTS}"), *folder.glob(f"libraries/*/{WEIGHTS}")):
        if ours.stat().st_size < MIN_SHARED_BYTES or not _is_exported(ours):
            continue
        for other in (path for pattern in patterns for path in root.glob(pattern)):
            with contextlib.suppress(OSError):  # the file system may have no links, or the other run may go
                if not ours.samefile(other) and filecmp.cmp(ours, other, shallow=False) and _is_exported(other):
                    (link := ours.with_name(".link.tmp")).unlink(missing_ok=True)
                    link.hardlink_to(other)
                    link.replace(ours)
                    break


def _is_exported(weights: Path) -> bool:
    """Only our own files are shared: another tool may write into its own in place."""
    return WEIGHTS in Folder(weights.parent, "export").listed and not weights.is_symlink()


def copy_results(source: Path, destination: Path) -> None:
    """All of a run but its record and report."""

    def copy(file: str, to: str) -> None:
        with contextlib.suppress(OSError):
            if Path(file).name == WEIGHTS:  # it is only ever replaced, never written in place
                return os.link(file, to)
        shutil.copy2(file, to)

    skipped = [LOCK, RECORD, REPORT, NOTEBOOK]
    shutil.copytree(
        source, destination, ignore=lambda at, _: skipped * (Path(at) == source), copy_function=copy, dirs_exist_ok=True
    )
