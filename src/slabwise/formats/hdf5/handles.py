"""Opens HDF5 files for as short a time as possible, since an open one cannot be added to."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from slabwise.formats.hdf5.links import BrokenLink, follow
from slabwise.storage.files import File, removed


@contextlib.contextmanager
def opened(file: File) -> Iterator[Any]:
    """The file as it is now, even if that is not how `file` first saw it."""
    import h5py

    with contextlib.ExitStack() as stack:
        try:
            handle = open_local(file.path) if file.concurrency == 1 else None
            if (
                handle
                and handle.mode == "r"
                and handle.id.get_filesize() < os.path.getsize(file.path)
            ):
                # This process had it open already, and HDF5 shares what it cached back then.
                handle.close()
                handle, file = None, File(file.path)
            handle = handle or h5py.File(stack.enter_context(file.buffered()), "r")
        except (FileNotFoundError, PermissionError):
            raise
        except OSError as error:
            raise unreadable(file.name, error) from None
        with handle:
            yield handle


def open_local(path: str) -> Any:
    """Opens a file for reading, also on a network file system that refuses every lock."""
    import h5py

    try:
        return h5py.File(path, "r")
    except OSError as error:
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


@contextlib.contextmanager
def opened_dataset(file: File, key: str) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        with file.holding_a_lock():
            root = stack.enter_context(opened(file))
            try:
                dataset = follow(root, key, file.name)
            except BrokenLink as error:
                raise FileNotFoundError(str(error)) from None
        if dataset is None:
            raise removed(f"{file.name}/{key}")
        yield dataset
