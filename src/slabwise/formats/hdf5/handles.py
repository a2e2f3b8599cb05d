"""Opens HDF5 files for as short a time as possible, since an open one cannot be added to."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

from slabwise.formats.hdf5.links import BrokenLink, follow
from slabwise.runtime.process_local import ProcessLocal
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


class SharedDataset:
    """Open while any pass or read of this process is using it."""

    def __init__(self, file: File, key: str) -> None:
        self._file, self._key = file, key
        self._state = ProcessLocal(_State)

    @contextlib.contextmanager
    def using(self) -> Iterator[Any]:
        state = self._state.get()
        with state.lock:
            if not state.users:
                with self._file.holding_a_lock(), contextlib.ExitStack() as stack:
                    root = stack.enter_context(opened(self._file))
                    try:
                        state.dataset = follow(root, self._key, self._file.name)
                    except BrokenLink as error:
                        raise FileNotFoundError(str(error)) from None
                    if state.dataset is None:
                        raise removed(f"{self._file.name}/{self._key}")
                    state.stack = stack.pop_all()
            state.users += 1
        try:
            yield state.dataset
        finally:
            with state.lock:
                state.users -= 1
                if not state.users:
                    state.dataset = None
                    state.stack.close()


class _State:
    def __init__(self) -> None:
        self.lock, self.stack = threading.Lock(), contextlib.ExitStack()
        self.users = 0
        self.dataset: Any = None
