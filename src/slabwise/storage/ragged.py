"""Keeps a prerequisite's arrays: in memory while there is room, and then in scratch space."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from slabwise.graph.node import Values
from slabwise.runtime.counters import count
from slabwise.storage.files import Damaged, read_exactly
from slabwise.storage.scratch import Scratch, naming_scratch_failures


class _Filed(NamedTuple):
    start: int
    length: int
    dtype: np.dtype[Any]


Item = Values | _Filed


class Shelf:
    """Its files go when it does."""

    def __init__(self, room_bytes: int) -> None:
        self._room_bytes, self.held_bytes = room_bytes, 0
        self._scratch, self._lock = Scratch(), threading.Lock()
        self._path, self._size = "", 0

    def __getstate__(self) -> dict[str, Any]:
        """A copy can `get`, for as long as the original lives."""
        return {"_path": self._path}

    def _hold(self, size_bytes: int) -> bool:
        with self._lock:
            fits = self.held_bytes + size_bytes <= self._room_bytes
            self.held_bytes += size_bytes * fits
        return fits

    def put(self, values: Values) -> Item:
        """Takes over a contiguous row."""
        if self._hold(values.nbytes) or not values.size:
            return values if values.base is None else values.copy()
        with self._lock, naming_scratch_failures():
            if not self._path:
                open(path := self._scratch.new_path(), "xb").close()
                self._path = path
            item = _Filed(self._size, len(values), values.dtype)
            self._size += values.nbytes
        self.replace(item, values)
        return item

    def replace(self, item: Item, values: Values) -> None:
        if isinstance(item, np.ndarray):
            item[...] = values
            return
        with naming_scratch_failures(), open(self._path, "r+b") as file:
            file.seek(item.start)
            count(bytes_spilled=file.write(np.ascontiguousarray(values, item.dtype).data))

    def get(self, item: Item, start: int = 0, stop: int | None = None) -> Values:
        if isinstance(item, np.ndarray):
            return item[start:stop]
        size, stop = item.dtype.itemsize, item.length if stop is None else stop
        try:
            with open(self._path, "rb", buffering=0) as file:
                data = read_exactly(file, item.start + start * size, (stop - start) * size)
        except (Damaged, FileNotFoundError) as error:
            raise OSError(
                f"the scratch file {self._path} was damaged while in use: {error}"
            ) from None
        return data.view(item.dtype)

    def workspace(self, shape: tuple[int, ...], dtype: DTypeLike, room_bytes: int) -> Workspace:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size <= room_bytes:
            return Workspace(np.zeros(shape, dtype), None)
        with naming_scratch_failures(), open(path := self._scratch.new_path(), "x+b") as file:
            # Writing to a mapping on a full disk would kill the process, so the room is taken now.
            for start in range(0, size, 2**20):
                file.write(bytes(min(2**20, size - start)))
            file.flush()
            memory = mmap.mmap(file.fileno(), size)
        with contextlib.suppress(OSError):
            os.remove(path)
        return Workspace(np.frombuffer(memory, dtype).reshape(shape), memory)


class Workspace(NamedTuple):
    """Zeros for random access, which the system pages to scratch space if they are many."""

    values: Values
    mapping: mmap.mmap | None

    def release(self) -> None:
        """Takes the pages that were used out of this process's memory. Their values stay."""
        if self.mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            self.mapping.madvise(mmap.MADV_DONTNEED)
