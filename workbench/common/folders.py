"""Writes into a user's folder. A hidden listing names the files that we wrote, and only those are replaced or removed.

Each line of a listing is a name with the CRC-32s that the file may have, and a name's last line counts. A file with
another checksum has been changed by the user, and is theirs. A name without checksums is ours whatever it holds.
"""

import contextlib
import fcntl
import functools
import json
import os
import shutil
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from workbench.common.errors import InputError
from workbench.common.files import DRAFT, OPEN_FOLDERS, append_line, draft_name, replace_file
from workbench.common.migrations import infer_listing

Listing = dict[str, list[int]]
_LISTING_LOCK = threading.Lock()  # a study may write its files from several threads


def checksum(path: Path) -> int:
    """Return a file's CRC-32. The file is read in pieces, because it may be as large as the weights."""
    with path.open("rb") as file:
        return functools.reduce(lambda total, piece: zlib.crc32(piece, total), iter(lambda: file.read(2**20), b""), 0)


def listing_name(kind: str) -> str:
    return f".workbench-{kind}"


class Folder:
    """The files of one `kind` of output, such as an export, a site or a run, in a folder that may hold others."""

    def __init__(self, path: Path, kind: str) -> None:
        self.path, self._kind = Path(os.path.realpath(path)), kind
        self._listing = self.path / listing_name(kind)
        self._ready = self.path / f"{self._listing.name}.ready"  # a whole replacement, whose files are moving in
        self._is_saved = False

    @functools.cached_property
    def listed(self) -> Listing:
        return _read(self._listing) or infer_listing(self.path, self._kind)

    def owns(self, name: str) -> bool:
        """Return whether we wrote this file, and it has not changed since."""
        if name not in self.listed or not self._is_inside(name) or not (self.path / name).is_file():
            return False
        # What lies inside an open run is its working state, which it rebuilds when it is damaged.
        is_working = not OPEN_FOLDERS.keys().isdisjoint(self.path.parents)
        return is_working or not self.listed[name] or checksum(self.path / name) in self.listed[name]

    def require_ours_or_empty(self, what: str) -> None:
        if self.path.is_file() or not (self.listed or self._ready.exists() or not any(self.path.glob("[!.]*"))):
            raise InputError(f"{self.path} exists and is not {what}; choose a new or empty folder")

    def require_free(self, names: Iterable[str]) -> None:
        """Raise InputError if writing one of these files would overwrite one of the user's."""
        for name in names:
            path = self.path / name
            if not self._is_inside(name):
                problem = f"is reached through a link, or lies outside {self.path}"
            elif blocking := [each for each in path.parents if each.is_file()]:
                path, problem = blocking[0], "is a file, where a folder is needed"
            elif path.exists() and not self.owns(name):
                how = "has changed since the workbench wrote it" if name in self.listed else "is not the workbench's"
                problem = f"{how}, and would be overwritten"
            else:
                continue
            raise InputError(f"{path} {problem}; move or delete it, or choose another folder")

    def write(self, files: Mapping[str, str | bytes]) -> None:
        """Write these files. Each is listed first, so that a crash cannot leave one of ours unlisted."""
        self.require_free(files)
        for name, each in files.items():
            path, content = self.path / name, each.encode() if isinstance(each, str) else each
            self._list(name, [zlib.crc32(content), *([checksum(path)] if path.exists() else [])])
            replace_file(path, content)

    def _claim(self, name: str) -> None:
        """List a file that is about to be written, and that may then grow or be edited."""
        self.require_free([name])
        self.adopt(name)

    def adopt(self, name: str) -> None:
        """List a file as ours, whatever it holds."""
        if self.listed.get(name) != [] or not self._is_saved:
            self._list(name, [])

    def accept_edits(self, name: str) -> None:
        """Let this process replace a file of ours that the user has changed."""
        if self.listed.get(name) and (self.path / name).is_file():
            self.listed[name] = [checksum(self.path / name)]

    def remove(self, names: Iterable[str]) -> None:
        """Remove those of these files that are ours, and the folders that this leaves empty."""
        for name in filter(self.owns, list(names)):
            (self.path / name).unlink()
            for parent in Path(name).parents[:-1]:
                with contextlib.suppress(OSError):
                    (self.path / parent).rmdir()

    def open(self) -> None:
        """Until `close`, `write_atomically` claims what it writes here. The caller holds a lock on the folder."""
        self.finish_replacing()
        self._refresh()
        for name in filter(self._is_inside, self.listed):
            for draft in (self.path / name).parent.glob(f".*{DRAFT}"):  # left by a write that was killed
                if draft.name.startswith(f".{Path(name).name}.") and draft.is_file():
                    draft.unlink()
        OPEN_FOLDERS[self.path] = self._claim

    def close(self) -> None:
        if OPEN_FOLDERS.get(self.path) == self._claim:
            del OPEN_FOLDERS[self.path]

    def __enter__(self) -> "Folder":
        self.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def replacing(self) -> Iterator[Path]:
        """Yield an empty folder, whose files then take the place of ours: all of them, or none.

        One rename marks the draft as ready. Before it nothing has changed, and after it anyone can finish the move.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with self._locked():
            self._move_in()
            self._refresh()
            for left in self.path.glob(f".draft{DRAFT}"):  # by a write that was killed
                shutil.rmtree(left, ignore_errors=True)
            draft = draft_name(self.path / "draft")
            try:
                draft.mkdir()
                yield draft
                files = sorted(path for path in draft.rglob("*") if path.is_file())
                new = {path.relative_to(draft).as_posix(): [checksum(path)] for path in files}
                self.require_free(new)
                (draft / self._listing.name).write_text(_text(new))
                if self.listed and not _read(self._listing):  # what it was derived from is about to be replaced
                    replace_file(self._listing, _text(self.listed))
                draft.rename(self._ready)
                self._move_in()
            finally:
                self._move_in()  # Ctrl-C may have stopped it halfway
                shutil.rmtree(draft, ignore_errors=True)

    def finish_replacing(self) -> None:
        """Complete a replacement that was killed while its files moved. A reader calls this first."""
        if self._ready.exists():
            with self._locked():
                self._move_in()

    def _move_in(self) -> None:
        if self._ready.is_symlink() or not self._ready.is_dir():
            return
        self._refresh()
        if new := _read(self._ready / self._listing.name):
            ready = Folder(self._ready, self._kind)
            waiting = [name for name in new if ready._is_inside(name) and (self._ready / name).is_file()]
            for name in sorted(waiting, key=lambda name: "/" not in name):  # an index after its pages
                self.require_free([name])
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (self._ready / name).replace(self.path / name)
            self.remove(_read(self._listing).keys() - new.keys())
            (self._ready / self._listing.name).replace(self._listing)
        shutil.rmtree(self._ready)
        self._refresh()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # NFS does not lock folders
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            with contextlib.suppress(OSError):  # closing is not enough while a forked child has the descriptor
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def _is_inside(self, name: str) -> bool:
        path = self.path / name
        return "\0" not in name and self.path in path.parents and os.path.realpath(path) == str(path)

    def _list(self, name: str, checksums: list[int]) -> None:
        with _LISTING_LOCK:
            was_saved, self._is_saved = self._is_saved, False  # a write that fails may leave half a line
            if was_saved:
                append_line(self._listing, json.dumps([name, checksums]))
            else:
                replace_file(self._listing, _text(self.listed | {name: checksums}))
            self.listed[name], self._is_saved = checksums, True

    def _refresh(self) -> None:
        self.__dict__.pop("listed", None)
        self._is_saved = False


def _read(path: Path) -> Listing:
    listing: Listing = {}
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with contextlib.suppress(ValueError, TypeError):  # a damaged line claims nothing
            name, checksums = json.loads(line)
            listing[str(name)] = list(checksums)
    return listing


def _text(listing: Listing) -> str:
    return "".join(json.dumps(item) + "\n" for item in listing.items())
