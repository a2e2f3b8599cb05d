"""Arrays of any lengths, kept in memory while there is room, and then in scratch space."""

from __future__ import annotations

import math
import mmap
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from slabwise.geometry.grids import Grid
from slabwise.geometry.regions import Shape
from slabwise.graph.node import Values
from slabwise.runtime.counters import count
from slabwise.storage.files import Damaged, read_exactly
from slabwise.storage.scratch.folders import ScratchFolder, naming_scratch_failures


class _Filed(NamedTuple):
    start: int
    length: int
    dtype: np.dtype[Any]


Item = Values | _Filed
"""What `RaggedStore.put` returns: the array itself, or its place in the file."""


def item_length(item: Item) -> int:
    return item.size if isinstance(item, np.ndarray) else item.length


class RaggedStore:
    """Keeps one-dimensional arrays in memory up to `room_bytes`, and the rest in a scratch file.

    The file goes when the store does. A pickled copy can `get` for as long as the original lives.
    """

    def __init__(self, room_bytes: int, new_folder: Callable[[], ScratchFolder]) -> None:
        self.room_bytes, self.held_bytes = room_bytes, 0
        self._new_folder, self._lock = new_folder, threading.Lock()
        self._path, self._size = "", 0
        self._free: dict[int, list[int]] = {}
        """By their sizes, the places in the file that can be used again."""

    def __getstate__(self) -> dict[str, Any]:
        return {"_path": self._path}

    def put(self, values: Values) -> Item:
        """Takes over a contiguous, one-dimensional array."""
        with self._lock:
            if self.held_bytes + values.nbytes <= self.room_bytes or not values.size:
                self.held_bytes += values.nbytes
                return values if values.base is None else values.copy()
            if not self._path:
                self._folder = self._new_folder()
                with naming_scratch_failures():
                    open(path := os.path.join(self._folder, "ragged"), "xb").close()
                self._path = path
            if free := self._free.get(values.nbytes):
                start = free.pop()
            else:
                start, self._size = self._size, self._size + values.nbytes
        self.replace(item := _Filed(start, len(values), values.dtype), values)
        return item

    def remove(self, item: Item) -> None:
        with self._lock:
            if isinstance(item, np.ndarray):
                self.held_bytes -= item.nbytes
            else:
                self._free.setdefault(item.length * item.dtype.itemsize, []).append(item.start)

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


@dataclass
class Tiles:
    """What a `Map` pass gives."""

    grid: Grid
    store: RaggedStore
    items: dict[Shape, tuple[Item, ...]] = field(default_factory=dict)
    """The results of the tiles that have one, by their cells."""
    summaries: dict[Shape, Any] = field(default_factory=dict)
    """Of the last round's tiles, except those that gave None."""

    def load(self, cell: Shape, count: int | None = None) -> tuple[Values, ...]:
        """A tile's arrays, or the first `count` of them."""
        return tuple(map(self.store.get, self.items[cell][:count]))


class PagedArray(NamedTuple):
    """Zeros for random access, which the system pages to scratch space if they are many."""

    values: Values
    mapping: mmap.mmap | None

    @classmethod
    def zeros(cls, shape: Shape, dtype: DTypeLike, room_bytes: int) -> PagedArray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size <= room_bytes:
            return cls(np.zeros(shape, dtype), None)
        folder = ScratchFolder()
        with naming_scratch_failures(), open(os.path.join(folder, "paged"), "x+b") as file:
            # Writing to a mapping on a full disk would kill the process, so the room is taken now.
            for start in range(0, size, 2**20):
                file.write(bytes(min(2**20, size - start)))
            file.flush()
            memory = mmap.mmap(file.fileno(), size)
        return cls(np.frombuffer(memory, dtype).reshape(shape), memory)

    def release(self) -> None:
        """Takes the pages that were used out of this process's memory. Their values stay."""
        if self.mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            self.mapping.madvise(mmap.MADV_DONTNEED)
