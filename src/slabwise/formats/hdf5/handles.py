"""Opens HDF5 files for as short a time as possible, since an open one cannot be added to."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Hashable, Iterator
from typing import Any

from slabwise.formats.hdf5.links import BrokenLink, follow
from slabwise.storage.files import File, removed
from slabwise.storage.locks import await_turn

_HEAD_BYTES = 128


@contextlib.contextmanager
def opened(file: File, is_private: bool = False) -> Iterator[Any]:
    """The file as it is now, even if that is not how `file` first saw it.

    A handle that `is_private` shares nothing with the others that this process has open.
    """
    import h5py

    with contextlib.ExitStack() as stack:
        try:
            is_local = file.concurrency == 1
            handle = open_local(file.path) if is_local and not is_private else None
            if handle and handle.mode == "r" and not handle.swmr_mode and _is_stale(handle, file):
                handle.close()
                handle = None
            if handle is None:
                source = open(file.path, "rb") if is_local else file.buffered()  # noqa: SIM115
                handle = h5py.File(stack.enter_context(source), "r")
        except (FileNotFoundError, PermissionError):
            raise
        except OSError as error:
            raise unreadable(file.name, error) from None
        with handle:
            yield handle


def _is_stale(handle: Any, file: File) -> bool:
    """If this process had the file open already, HDF5 shares what it cached back then."""
    return bool(handle.id.get_filesize() != os.path.getsize(file.path))


def open_local(path: str) -> Any:
    """Opens a file for reading, also while its writer is in SWMR mode, or without any locks."""
    import h5py

    try:
        return h5py.File(path, "r")
    except OSError as error:
        if "swmr" in str(error).lower():
            with contextlib.suppress(OSError):
                return h5py.File(path, "r", swmr=True)
        # HDF5 also refuses a lock on a file that this process has open without one.
        is_about_locks = "unable to lock" in str(error) or "file locking" in str(error)
        if isinstance(error, BlockingIOError | PermissionError) or not is_about_locks:
            raise
        # On Windows a lock can only fail because another program holds it.
        if sys.platform == "win32" and "unable to lock" in str(error):
            raise BlockingIOError(str(error)) from None
    return h5py.File(path, "r", locking=False)


def unreadable(name: str, error: Exception) -> OSError:
    if isinstance(error, BlockingIOError) or "already open" in str(error):
        return OSError(f"{name} is open for writing in another program; close it there first")
    if str(error).startswith("cannot read"):
        return OSError(str(error))
    return OSError(f"{name} is damaged: it is truncated or corrupt ({error})")


class OpenDataset:
    """A dataset, and the state of its file's structure that HDF5 has cached for it."""

    def __init__(self, file: File, root: Any, dataset: Any, stamp: Hashable, head: bytes) -> None:
        self.dataset, self._file, self._stamp, self._head = dataset, file, stamp, head
        self._may_be_edited = file.concurrency == 1 and not root.swmr_mode

    def is_outdated(self) -> bool:
        """Whether an `Edit` was applied, after which old addresses can lead to other chunks.

        The first thing that it changes is the superblock, which says where the content ends.
        """
        if not self._may_be_edited or (stamp := self._file.current_stamp()) == self._stamp:
            return False
        if _head(self._file) != self._head:
            return True
        self._stamp = stamp
        return False


def _head(file: File) -> bytes:
    with contextlib.suppress(OSError), open(file.path, "rb", buffering=0) as stream:
        return stream.read(_HEAD_BYTES)
    return b""


@contextlib.contextmanager
def opened_dataset(file: File, key: str, is_private: bool = False) -> Iterator[OpenDataset]:
    stamp, head = None, b""
    if file.concurrency == 1:
        await_turn(file.path)
        stamp, head = file.current_stamp(), _head(file)
    with contextlib.ExitStack() as stack:
        with file.holding_a_lock():
            root = stack.enter_context(opened(file, is_private))
            try:
                dataset = follow(root, key, file.name)
            except BrokenLink as error:
                raise FileNotFoundError(str(error)) from None
        if dataset is None:
            raise removed(f"{file.name}/{key}")
        yield OpenDataset(file, root, dataset, stamp, head)
