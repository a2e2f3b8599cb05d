"""Builds a folder or a file under a hidden name, and puts it in its place in one step."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

from slabwise.geometry.messages.remedies import spelled
from slabwise.storage.names import check_path

_AT_CURRENT_FOLDER = -100
_RENAME_EXCHANGE = 2
_RENAME_PAUSES_S = (0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)

HIDDEN = re.compile(
    r"(\.(.*)\.[0-9a-f]{8})\.(lock|(?:[0-9a-f]{8}|resume)\.partial(?:\.old|\.whole)?)", re.S
)
"""Matches the name of a draft or a lock.

Its groups are the prefix that all hidden files of one target share, the target's name, and the
ending.
"""
RESUMABLE = "resume.partial"
WHOLE = ".whole"
"""The ending of an empty file beside a draft that is complete, and only failed to be renamed."""
MARKER = ".slabwise-unfinished"
"""The file that marks a draft as unfinished. For a resumable save, it holds the checkpoint."""


def stems(target: str) -> Iterator[str]:
    """Yields the prefix of a target's hidden files, for each existing folder above the target.

    New files go in the nearest folder, since the final rename must stay on one file system. Older
    ones may be further up, if the folders between were made later.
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


def rename(source: str, destination: str) -> None:
    """`os.replace`, tried again for a few seconds, since a virus scanner may hold a new file."""
    for pause in _RENAME_PAUSES_S:
        try:
            return os.replace(source, destination)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EBUSY):
                raise
        time.sleep(pause)
    return os.replace(source, destination)


class Staged:
    """The draft at `path`, which is to become `target`."""

    def __init__(self, target: str, path: str | None = None) -> None:
        check_path(target)
        self.target, self.path = target, path or hidden_beside(target)
        self._is_kept = False

    @contextlib.contextmanager
    def keeping_on_failure(self) -> Iterator[None]:
        """Keeps the complete draft if putting it in place fails, since it may have taken hours."""
        try:
            yield
        except OSError as error:
            self._is_kept = True
            # One that can be resumed is kept for that reason, and the next run writes to it again.
            if not self.path.endswith(RESUMABLE):
                with contextlib.suppress(OSError):
                    open(self.path + WHOLE, "wb").close()
            outcome = f"the result is whole in {self.path}, so rename that yourself"
            raise _failure(f"cannot save {self.target}", error, outcome) from None


class StagedFile(Staged):
    """A file that is written under a hidden name. `commit` renames it to its target."""

    def commit(self) -> None:
        if os.path.exists(self.target):
            with naming_failures(self.target):
                flush(self.path)
            with contextlib.suppress(OSError):
                shutil.copymode(self.target, self.path)
        with self.keeping_on_failure():
            os.makedirs(os.path.dirname(self.target), exist_ok=True)
            rename(self.path, self.target)

    def discard(self) -> None:
        if not self._is_kept:
            with contextlib.suppress(OSError):
                os.remove(self.path)


class StagedFolder(Staged):
    """A folder that is written under a hidden name. `commit` swaps it with any older target."""

    def create(self) -> None:
        os.mkdir(self.path)

    def commit(self, replace: bool) -> None:
        if not (replace and os.path.exists(self.target)):
            with self.keeping_on_failure():
                os.makedirs(os.path.dirname(self.target), exist_ok=True)
                rename(self.path, self.target)
            return
        # The old data is about to go, so the new must outlast a power cut.
        with naming_failures(self.target):
            self._flush()
        if not _exchange(self.path, self.target):
            self._replace_in_two_steps()
        self.discard()

    def _replace_in_two_steps(self) -> None:
        """Leaves the old data at `path`, as an exchange does."""
        aside = f"{hidden_beside(self.target)}.old"
        with self.keeping_on_failure():
            rename(self.target, aside)
            try:
                rename(self.path, self.target)
            except BaseException:
                with _explaining_failures("it cannot be renamed", f"the old one is in {aside}"):
                    rename(aside, self.target)
                raise
        # Under the name .old, a half removed array could pass for a whole one.
        self.path = aside
        with contextlib.suppress(OSError):
            rename(aside, aside.removesuffix(".old"))
            self.path = aside.removesuffix(".old")

    def discard(self) -> None:
        if not self._is_kept:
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


@contextlib.contextmanager
def drafted(target: str) -> Iterator[str]:
    """The path at which to write a small file. It becomes `target` if the block succeeds."""
    staged = StagedFile(target)
    try:
        with naming_failures(target):
            yield staged.path
        staged.commit()
    finally:
        staged.discard()


def already_there(target: str, loss: str = "") -> FileExistsError:
    return FileExistsError(f"{target} exists; pass {spelled('overwrite')} to replace it{loss}")


def flush(path: str) -> None:
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


def naming_failures(
    target: str, outcome: str = "nothing was changed there"
) -> AbstractContextManager[None]:
    return _explaining_failures(f"cannot save {target}", outcome)


def naming_late_failures(target: str) -> AbstractContextManager[None]:
    """Explains a failure to update the groups above a target that is already saved."""
    return _explaining_failures(
        f"{target} is saved, but the group above it cannot be updated",
        "other programs may not list it until you save it again",
    )


@contextlib.contextmanager
def _explaining_failures(problem: str, outcome: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _failure(problem, error, outcome) from None


def _failure(problem: str, cause: OSError, outcome: str) -> OSError:
    message = f"{problem}: {cause.strerror or cause}; {outcome}"
    return OSError(cause.errno, message) if cause.errno else OSError(message)


def _exchange(a: str, b: str) -> bool:
    """Swaps two paths atomically, where the system and the file system can."""
    if sys.platform == "linux":
        import ctypes

        with contextlib.suppress(AttributeError, OSError):
            here, swap = _AT_CURRENT_FOLDER, ctypes.CDLL(None).renameat2
            return not swap(here, os.fsencode(a), here, os.fsencode(b), _RENAME_EXCHANGE)
    return False
