"""Builds a folder or a file under a hidden name, and puts it in its place in one step."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterator

_AT_CURRENT_FOLDER = -100
_RENAME_EXCHANGE = 2


HIDDEN = re.compile(
    r"(\.(.*)\.[0-9a-f]{8})\.(lock|(?:[0-9a-f]{8}|resume)\.partial(?:\.old)?)", re.S
)
"""Its groups are what all hidden files of one target start with, that one's name, and the rest."""
RESUMABLE = "resume.partial"
MARKER = ".slabwise-unfinished"
"""In a draft. It is empty, or the record of a save that can be resumed."""


def stems(target: str) -> Iterator[str]:
    """How the paths of a target's hidden files begin, in each folder above it that exists.

    New ones go in the nearest, since the final rename must stay on one file system. Older ones may
    be further up, from before the folders between were made.
    """
    folder = target
    while folder != (folder := os.path.dirname(folder)):
        if os.path.exists(folder):
            route = zlib.crc32(os.fsencode(os.path.relpath(target, folder)))
            yield os.path.join(folder, f".{os.path.basename(target)[:50]}.{route:08x}")


def hidden_beside(target: str) -> str:
    return f"{next(stems(target))}.{os.urandom(4).hex()}.partial"


def resumable_beside(target: str) -> str:
    paths = [f"{stem}.{RESUMABLE}" for stem in stems(target)]
    return next(filter(os.path.exists, paths), paths[0])


class StagedFolder:
    def __init__(self, target: str, path: str | None = None) -> None:
        self.target, self.path = target, path or hidden_beside(target)

    def create(self) -> None:
        os.mkdir(self.path)

    def commit(self, replace: bool) -> None:
        if not (replace and os.path.exists(self.target)):
            os.makedirs(os.path.dirname(self.target), exist_ok=True)
            os.rename(self.path, self.target)
            return
        # The old data is about to go, so the new must outlast a power cut.
        self._flush()
        if not _exchange(self.path, self.target):
            aside = f"{hidden_beside(self.target)}.old"
            os.rename(self.target, aside)
            try:
                os.rename(self.path, self.target)
            except BaseException:
                os.rename(aside, self.target)
                raise
            self.path = aside.removesuffix(".old")
            os.rename(aside, self.path)
        self.discard()

    def discard(self) -> None:
        remove_draft(self.path, ignore_errors=True)

    def _flush(self) -> None:
        for folder, _, names in os.walk(self.path):
            for name in names:
                flush(os.path.join(folder, name))


def remove_draft(folder: str, ignore_errors: bool = False) -> None:
    # Metadata and record go first, so that what a kill leaves of this opens as nothing.
    for name in () if os.path.islink(folder) else ("zarr.json", ".zarray", ".zgroup", MARKER):
        with contextlib.suppress(OSError):
            os.remove(os.path.join(folder, name))
    shutil.rmtree(folder, ignore_errors=ignore_errors)


def replace_file(path: str, target: str) -> None:
    if os.path.exists(target):
        flush(path)
        with contextlib.suppress(OSError):
            shutil.copymode(target, path)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    os.replace(path, target)


@contextlib.contextmanager
def drafted(target: str) -> Iterator[str]:
    """The path at which to write a small file. It becomes `target` if the block succeeds."""
    draft = hidden_beside(target)
    try:
        with naming_failures(target):
            yield draft
            replace_file(draft, target)
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)


def already_there(target: str) -> FileExistsError:
    return FileExistsError(f"{target} exists; pass overwrite=True to replace it")


def flush(path: str) -> None:
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def naming_failures(target: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot save {target}: {error.strerror or error}; nothing was changed there"
        raise (OSError(error.errno, message) if error.errno else OSError(message)) from None


def _exchange(a: str, b: str) -> bool:
    """Swaps two paths atomically, where the system and the file system can."""
    if sys.platform == "linux":
        import ctypes

        with contextlib.suppress(AttributeError, OSError):
            here, rename = _AT_CURRENT_FOLDER, ctypes.CDLL(None).renameat2
            return not rename(here, os.fsencode(a), here, os.fsencode(b), _RENAME_EXCHANGE)
    return False
