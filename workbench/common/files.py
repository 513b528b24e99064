"""Reading files as text, and atomic writes, which leave either the old contents or the new."""

import contextlib
import os
import re
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

MODEL_SUFFIXES = ".pt2", ".onnx", ".py"
DRAFT = "." + "[0-9a-f]" * 8 + ".tmp"  # how a draft's name ends, for `glob`
# The folders that a run or a search has open, each with the function that lists a file in it, or refuses to.
OPEN_FOLDERS: dict[Path, Callable[[str], None]] = {}


def draft_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tvm-workbench"


def slug(*words: str) -> str:
    """Return a safe file name made of these words."""
    return "-".join(re.sub(r"\W+", "_", Path(word).name, flags=re.ASCII).strip("_")[:40] for word in words if word)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write a file. In an open `Folder` it is also listed, and a user's file of that name raises InputError."""
    spellings = (Path(os.path.normpath(path.absolute())), path.resolve())
    if inside := [(folder, each) for each in spellings for folder in each.parents if folder in OPEN_FOLDERS]:
        folder, file = inside[0]
        OPEN_FOLDERS[folder](file.relative_to(folder).as_posix())
    replace_file(path.resolve(), content)  # a link stays one


def replace_file(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_name(path)
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces `path` once it is filled. For a user's folder, use `Folder.replacing`."""
    path = path.resolve()
    draft, old = draft_name(path), draft_name(path)
    draft.mkdir(parents=True)
    try:
        yield draft
        if path.exists():
            path.rename(old)
        draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)


class PrivateFolder:
    """A temporary folder that only the process that made it removes. A forked child would remove tempfile's."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="workbench-"))
        weakref.finalize(self, self._remove, self.path, os.getpid())

    @staticmethod
    def _remove(path: Path, owner: int) -> None:
        if os.getpid() == owner:
            shutil.rmtree(path, ignore_errors=True)


def append_line(path: Path, line: str) -> None:
    """Append one line, and wait until it is on disk."""
    with path.open("ab") as file:
        file.write(line.encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def whole_lines(path: Path) -> tuple[list[str], str]:
    """Return a file's complete lines, and whatever follows the last newline. A missing file counts as empty."""
    content = path.read_bytes() if path.exists() else b""
    *lines, rest = decoded(content).replace("\r\n", "\n").split("\n")
    return lines, rest


def decoded(content: bytes) -> str:
    """Return the text of a file in UTF-8, in UTF-16 with a byte order mark, or in Windows-1252."""
    from bs4 import UnicodeDammit  # imported late, because an exported program runs without it

    if not content:  # UnicodeDammit would log a warning
        return ""
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup or ""
