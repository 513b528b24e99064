"""Notices when a weight changes, since a program holds a packed copy of it.

A tensor's version misses writes through `.data`. So each weight's memory is marked as copy-on-write, with no second
owner. PyTorch takes that mark off before anything can write there, and copies nothing.
"""

import itertools
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from workbench.frontend.torch_internals import is_copy_on_write, mark_copy_on_write, move_storage

# A tensor's address, and a number that stands for the contents of its storage; None if it cannot be watched.
Stamp = tuple[int, int] | None
CHUNK_WORDS = 64

_serials = itertools.count()
_latest = [0]  # the last serial that was given out
_known = weakref.WeakKeyDictionary[Any, tuple[int, int]]()  # each storage's digest and serial


def _mark(tensor: torch.Tensor) -> bool:
    """Return whether it can be marked. A parameter in memory that is not PyTorch's, such as a mapped file, is moved."""
    if tensor.is_shared():  # another process may write into it
        return False
    try:
        mark_copy_on_write(tensor)
    except RuntimeError:
        if not isinstance(tensor, torch.nn.Parameter):
            return False
        move_storage(tensor.untyped_storage())
        mark_copy_on_write(tensor)
    return True


def _digest(storage: Any) -> int:
    """Sum short runs of words first, which is as fast as the memory."""
    content = np.from_dlpack(torch.empty(0, dtype=torch.uint8).set_(storage))
    whole = content.size - content.size % (8 * CHUNK_WORDS)
    sums = torch.from_numpy(content[:whole].view("int64")).view(-1, CHUNK_WORDS).sum(1).numpy()
    return zlib.crc32(content[whole:], zlib.crc32(sums))


def _stamp(tensor: torch.Tensor) -> Stamp:
    storage = tensor.untyped_storage()
    if storage not in _known or not is_copy_on_write(tensor):  # some operators take the mark off only to read
        digest = _digest(storage) if tensor.numel() else 0
        if not (tensor.numel() and _mark(tensor)):
            return None
        if storage not in _known or _known[storage][0] != digest:
            _latest[0] = next(_serials)
            _known[storage] = digest, _latest[0]
    return tensor.const_data_ptr(), _known[storage][1]


class Watch:
    """Stamps the weights of one graph. It takes a fraction of a microsecond for each, while none changes."""

    def __init__(self) -> None:
        self._last: tuple[Any, tuple[Stamp, ...]] = None, ()

    def stamps(self, tensors: Sequence[torch.Tensor]) -> tuple[Stamp, ...]:
        addresses, (seen, stamps) = [each.const_data_ptr() for each in tensors], self._last
        if seen != (addresses, _latest[0]) or not all(map(is_copy_on_write, tensors)):
            stamps = tuple(map(_stamp, tensors))
            self._last = (addresses, _latest[0]), stamps
        return stamps
