"""Opens HDF5 files for as short a time as possible, since an open one cannot be added to."""

from __future__ import annotations

import contextlib
import os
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
            handle = h5py.File(file.path, "r") if file.concurrency == 1 else None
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
