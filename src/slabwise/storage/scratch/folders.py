"""Temporary folders, which go when nothing needs them any more, or after their process is killed.

All of a process's folders lie in one that is named after its machine and its number, and that it
keeps locked. A process that makes such a folder first removes those of dead processes.
"""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import socket
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from typing import IO, Any

from slabwise.geometry.messages.remedies import spelled
from slabwise.runtime.options import setting
from slabwise.runtime.process_local import ProcessLocal
from slabwise.storage.locks import try_lock

_LOCK = "lock"


def _prefix() -> str:
    """Other machines' folders are never touched, since their locks may not be visible here."""
    return f"slabwise-scratch-{zlib.crc32(socket.gethostname().encode()):08x}-"


def abandoned(parent: str) -> Iterator[str]:
    """The scratch folders in `parent` whose processes ran on this machine, and are gone."""
    for path in glob.glob(
        os.path.join(glob.escape(parent), f"*{_prefix()}[0-9]*-*"), include_hidden=True
    ):
        import psutil

        number = os.path.basename(path).lstrip(".").removeprefix(_prefix()).partition("-")[0]
        if os.path.islink(path) or not number.isdecimal() or psutil.pid_exists(int(number)):
            continue
        # Its process was killed while it made the folder, or while it removed it.
        if os.path.isdir(path) and not os.path.exists(os.path.join(path, _LOCK)):
            yield path
            continue
        # A forked child, or a process in another container, shows only in the lock.
        with contextlib.suppress(OSError), open(os.path.join(path, _LOCK), "r+b") as lock:
            is_free = try_lock(lock.fileno())
            lock.close()
            if is_free:
                yield path


class _ProcessFolder:
    def __init__(self, parent: str, is_hidden: bool) -> None:
        os.makedirs(parent, exist_ok=True)
        for path in abandoned(parent):
            shutil.rmtree(path, ignore_errors=True)
        dot = "." if is_hidden else ""
        self.path = tempfile.mkdtemp(prefix=f"{dot}{_prefix()}{os.getpid()}-", dir=parent)
        lock = open(os.path.join(self.path, _LOCK), "xb")  # noqa: SIM115
        try_lock(lock.fileno())
        weakref.finalize(self, _remove, self.path, os.getpid(), lock)


_process_folders = ProcessLocal(weakref.WeakValueDictionary[str, _ProcessFolder])


class ScratchFolder:
    """A temporary folder, which only the process that made it removes.

    That happens at `remove`, when the last reference dies, or at exit.
    """

    def __init__(self, parent: str | None = None, is_hidden: bool = False) -> None:
        """One that `is_hidden` is the draft of an update, and lies beside the user's data."""
        parent, known = parent or setting("scratch"), _process_folders.get()
        with contextlib.nullcontext() if is_hidden else naming_scratch_failures():
            outer = known.get(parent)
            if outer is None or not os.path.isdir(outer.path):
                outer = known[parent] = _ProcessFolder(parent, is_hidden)
            self.path = tempfile.mkdtemp(dir=outer.path)
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid(), None, outer)

    def __fspath__(self) -> str:
        return self.path

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process is only the path, and owns nothing."""
        return str, (self.path,)

    def __deepcopy__(self, memo: object) -> ScratchFolder:
        return self


def _remove(path: str, owner: int, lock: IO[bytes] | None, outer: object = None) -> None:
    """`outer` is passed only to keep it alive until now."""
    if lock:
        lock.close()
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def naming_scratch_failures(what: str = "to scratch space") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot write {what}: {error.strerror}; choose a folder with more room "
            f"with {spelled('scratch')}, or raise {spelled('memory')}",
        ) from None
