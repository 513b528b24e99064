"""Keeps compiled programs, so that compiling the same model again only loads it."""

import contextlib
import functools
import hashlib
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from workbench.common import host
from workbench.common.errors import InputError, RunError
from workbench.common.files import DRAFT, cache_folder, replacing_folder
from workbench.common.folders import checksum
from workbench.runtime.program import Program

MAX_BYTES = 4 * 1024**3
ABANDONED_SECONDS = 24 * 3600  # a draft this old was left by a process that was killed


@functools.cache
def _versions() -> str:
    """Identify the libraries, and this package by its source, since an edit does not change its version number."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return repr(host.versions()) + hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _entry(key: Iterable[str | np.ndarray]) -> Path:
    digest = hashlib.sha256()
    for item in (_versions(), *key):
        array = np.frombuffer(item.encode(), np.uint8) if isinstance(item, str) else np.ascontiguousarray(item)
        digest.update(f"{array.dtype}{array.shape}".encode())
        digest.update(array.data)
    return cache_folder() / digest.hexdigest()[:32]


def cached_files(key: Iterable[str | np.ndarray], write: Callable[[], None], paths: Sequence[Path]) -> None:
    """Copy the files with this key to `paths`, or have `write` make them there and store them."""
    entry = _entry(key)
    with contextlib.suppress(OSError, StopIteration):  # absent or damaged
        for path in paths:
            stored = next(each for each in entry.glob(f"*.{path.name}") if each.name == f"{checksum(each)}.{path.name}")
            shutil.copyfile(stored, path)
        with contextlib.suppress(OSError):
            entry.touch()
        return
    write()
    with contextlib.suppress(OSError):
        with replacing_folder(entry) as draft:
            for path in paths:
                shutil.copyfile(path, draft / f"{checksum(path)}.{path.name}")
        _evict()


def cached(key: Iterable[str | np.ndarray], make: Callable[[], Program], inputs: Sequence[np.ndarray]) -> Program:
    """Load the program with this key, or make and store it. An entry that does not take `inputs` is replaced."""
    entry = _entry(key)
    with contextlib.suppress(InputError, OSError):  # absent or damaged
        program = Program.load(entry)
        if inputs:
            program.checked(inputs)
        with contextlib.suppress(OSError):  # a cache that cannot be written still serves
            entry.touch()
        return program
    program = make()
    with contextlib.suppress(OSError, InputError, RunError):  # a full disk, or no linker, costs only the next compile
        with replacing_folder(entry) as draft:  # other processes see all of it or none
            program.write(draft)
        _evict()
    return program


def _evict() -> None:
    for draft in cache_folder().glob(f".*{DRAFT}"):
        if draft.stat().st_mtime < time.time() - ABANDONED_SECONDS:
            shutil.rmtree(draft, ignore_errors=True)
    total = 0
    for entry in sorted(cache_folder().glob("[0-9a-f]" * 32), key=lambda entry: -entry.stat().st_mtime):
        total += sum(path.stat().st_size for path in entry.iterdir())
        if total > MAX_BYTES:
            shutil.rmtree(entry, ignore_errors=True)
