"""Builds a folder or a file under a hidden name, and puts it in its place in one step."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator

_AT_CURRENT_FOLDER = -100
_RENAME_EXCHANGE = 2


def hidden_beside(target: str) -> str:
    # Staying on the target's file system is what makes the final rename possible.
    parent = os.path.dirname(target)
    while not os.path.exists(parent):
        parent = os.path.dirname(parent)
    return os.path.join(parent, f".{os.path.basename(target)[:50]}.{os.urandom(4).hex()}.partial")


class StagedFolder:
    def __init__(self, target: str) -> None:
        self.target, self.path = target, hidden_beside(target)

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
            aside = f"{self.path}.old"
            os.rename(self.target, aside)
            try:
                os.rename(self.path, self.target)
            except BaseException:
                os.rename(aside, self.target)
                raise
            self.path = aside
        self.discard()

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _flush(self) -> None:
        for folder, _, names in os.walk(self.path):
            for name in names:
                _flush(os.path.join(folder, name))


def replace_file(path: str, target: str) -> None:
    if os.path.exists(target):
        _flush(path)
        with contextlib.suppress(OSError):
            shutil.copymode(target, path)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    os.replace(path, target)


def _flush(path: str) -> None:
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
