"""Keeps compiled programs, so that compiling the same model again only loads it."""

import contextlib
import functools
import hashlib
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from workbench import host
from workbench.compiler.program import Program
from workbench.errors import InputError, RunError
from workbench.files import cache_folder

MOST_BYTES = 4 * 1024**3


@functools.cache
def _versions() -> str:
    """The package's own source counts too: its version number does not change with each edit."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return repr(host.versions()) + hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def cached(ingredients: Iterable[str | np.ndarray], make: Callable[[], Program]) -> Program:
    digest = hashlib.sha256()
    for item in (_versions(), *ingredients):
        array = np.frombuffer(item.encode(), np.uint8) if isinstance(item, str) else np.ascontiguousarray(item)
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.data)
    entry = cache_folder() / digest.hexdigest()[:32]
    with contextlib.suppress(InputError, OSError):  # absent or damaged
        program = Program.load(entry)
        entry.touch()
        return program
    program = make()
    with contextlib.suppress(OSError, RunError):  # a full disk, or no linker, costs only the next compile
        shutil.rmtree(entry, ignore_errors=True)
        program.export(entry)
        _evict()
    return program


def _evict() -> None:
    total = 0
    for entry in sorted(cache_folder().glob("[0-9a-f]*"), key=lambda entry: -entry.stat().st_mtime):
        total += sum(path.stat().st_size for path in entry.iterdir())
        if total > MOST_BYTES:
            shutil.rmtree(entry, ignore_errors=True)
