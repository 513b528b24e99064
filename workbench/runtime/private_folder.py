"""A temporary folder that is safe to hold across a fork."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path


class PrivateFolder:
    """A temporary folder that only the process that made it removes. A forked child would remove tempfile's."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="workbench-"))
        weakref.finalize(self, self._remove, self.path, os.getpid())

    @staticmethod
    def _remove(path: Path, owner: int) -> None:
        if os.getpid() == owner:
            shutil.rmtree(path, ignore_errors=True)
