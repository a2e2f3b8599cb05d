"""Lets one save at a time write to a local target. A killed process's lock ends with it."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.warning import warn
from slabwise.storage.files import stamp_of
from slabwise.storage.locations import quoted_for_shell
from slabwise.storage.staging import HIDDEN, RESUMABLE, WHOLE, naming_failures, stems

_READ_AND_WRITE, _SHARE_READING, _OPEN_EXISTING, _SHARING_VIOLATION = 0xC0000000, 1, 3, 32
_TURN_PAUSE_S = 0.002
_MOST_ATTEMPTS = 100

T = TypeVar("T")

_shared: ContextVar[str | None] = ContextVar("shared_lock", default=None)


class WriteLockError(OSError):
    """Another save holds the target's write lock, or its lease."""


@contextlib.contextmanager
def write_lock(target: str, resumes: bool = False) -> Iterator[None]:
    """Holds the target's lock for the block, and warns of what earlier saves have left."""
    if _shared.get() == target:
        yield
        return
    with contextlib.ExitStack() as held:
        left = []
        for number, stem in enumerate(stems(target)):
            was_killed = os.path.exists(f"{stem}.lock")
            if was_killed or not number:
                with naming_failures(target):
                    is_free = held.enter_context(locked(f"{stem}.lock"))
                if not is_free:
                    raise WriteLockError(
                        f"another save is writing to {target}; wait for it, or stop it"
                    )
            if was_killed or (not resumes and os.path.exists(f"{stem}.{RESUMABLE}")):
                left += _drafts(stem)
        if left := [path for path in left if not (resumes and path.endswith(RESUMABLE))]:
            remedy = f"remove it with: slabwise clean {quoted_for_shell(target)}"
            if left[-1].endswith(RESUMABLE):
                remedy = f"pass {spelled('resume')} to go on with it, or {remedy} --resumable"
            warn(f"an unfinished save left {left[-1]}; {remedy}")
        yield


@contextlib.contextmanager
def sharing_lock(target: str) -> Iterator[None]:
    """Lets the saves within the block use a write lock that the caller holds already."""
    token = _shared.set(target)
    try:
        yield
    finally:
        _shared.reset(token)


def _turn_path(target: str) -> str:
    return f"{next(stems(target + '.turn'))}.lock"


@contextlib.contextmanager
def taking_turns(target: str) -> Iterator[None]:
    """Waits until no other update is changing the target, and makes the others wait."""
    path, pause_s = _turn_path(target), _TURN_PAUSE_S
    with contextlib.ExitStack() as held:
        while True:
            with naming_failures(target):
                if held.enter_context(locked(path)):
                    break
            held.close()
            time.sleep(pause_s := min(2 * pause_s, 50 * _TURN_PAUSE_S))
        yield


def await_turn(target: str) -> None:
    """Returns at a moment when no update is changing the target. It needs no right to write."""
    path = _turn_path(target)
    with contextlib.suppress(OSError):
        while True:
            with open(path, "r+b") as file:
                if try_lock(file.fileno()):
                    return
            time.sleep(_TURN_PAUSE_S)


def between_updates(target: str, read: Callable[[], T]) -> T:
    """Calls `read`, and again if it fails while an update changes the file at `target`."""
    for _ in range(_MOST_ATTEMPTS):
        await_turn(target)
        stamp = stamp_of(target)
        try:
            return read()
        except (OSError, ValueError, KeyError, RuntimeError):
            await_turn(target)
            if stamp_of(target) == stamp:
                raise
    return read()


def _drafts(stem: str) -> list[str]:
    """The paths of the unfinished drafts whose names begin with `stem`."""
    folder, start = os.path.split(stem)
    found = (HIDDEN.fullmatch(name) for name in sorted(os.listdir(folder)))
    paths = [os.path.join(folder, m[0]) for m in found if m and m[1] == start and m[3] != "lock"]
    return [path for path in paths if path.removesuffix(WHOLE) + WHOLE not in paths]


@contextlib.contextmanager
def locked(path: str) -> Iterator[bool]:
    """Takes the lock at `path` if it is free, and yields whether it was.

    Releasing it removes its file, which `filelock` would leave behind. On a file system that has no
    locks, every lock counts as free.
    """
    while True:
        with open(path, "a+b") as file:
            if not try_lock(file.fileno()):
                yield False
                return
            # The last holder may have removed the file after we opened it.
            if not _is_at(path, file.fileno()):
                continue
            try:
                yield True
            finally:
                if sys.platform == "win32":
                    file.close()
                with contextlib.suppress(OSError):
                    os.remove(path)
            return


def _is_at(path: str, descriptor: int) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except FileNotFoundError:
        return False


def try_lock(descriptor: int) -> bool:
    """False if another process has locked the file. The lock lasts until the file is closed."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError | PermissionError)
    return True


def open_as_only_writer(path: str) -> io.FileIO:
    """Opens a file to change it, and keeps HDF5's writers out as a reader would.

    Raises `BlockingIOError` if one has it open already.
    """
    if sys.platform == "win32":
        import ctypes
        import msvcrt

        create = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
        create.restype = ctypes.c_ssize_t
        handle = create(path, _READ_AND_WRITE, _SHARE_READING, None, _OPEN_EXISTING, 0, None)
        if handle == -1:
            number = ctypes.get_last_error()
            raise BlockingIOError if number == _SHARING_VIOLATION else ctypes.WinError(number)
        return io.FileIO(msvcrt.open_osfhandle(handle, os.O_RDWR), "r+")
    import fcntl

    file = io.FileIO(path, "r+")
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise
    except OSError:
        pass  # some network file systems have no locks
    return file
