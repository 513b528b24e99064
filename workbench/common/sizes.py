"""Refuses tensors that are too large from their sizes alone, before anything is allocated."""

import contextlib
from pathlib import Path

import psutil

from workbench.common.errors import InputError

MAX_INDEXED = 2**31 - 1  # kernels index with 32 bits
COPIES = 4  # of each tensor, at the least: in the source, the example, the program and a worker
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_bytes() -> int:
    """Return this machine's memory, or its container's limit if that is less."""
    limits = [psutil.virtual_memory().total]
    for path in CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_room(what: str, largest: int, needed_bytes: int, most: int = MAX_INDEXED) -> None:
    """Raise InputError if `what` needs too much memory, or its `largest` tensor has too many elements."""
    if largest > most:
        raise InputError(f"{what} needs a tensor of more than {most:,} elements; choose smaller sizes")
    if needed_bytes > (memory := memory_bytes()):
        raise InputError(
            f"{what} needs at least {needed_bytes / 1e9:,.1f} GB of memory, and this machine has {memory / 1e9:,.1f}; "
            "choose smaller sizes"
        )
