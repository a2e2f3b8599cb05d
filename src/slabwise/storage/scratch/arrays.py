"""An array in scratch space, which is written in one order and can be read in another.

Its blocks are compressed, and appended to files as they come. Their places are kept in memory.
"""

from __future__ import annotations

import math
import os
import pickle
import secrets
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.geometry.grids import Grid, cell_region, overlaps
from slabwise.geometry.regions import Box, Region, Shape, crop, shape_of
from slabwise.graph.node import Run, Values
from slabwise.graph.reader import Reader
from slabwise.runtime.buffers import allocate
from slabwise.runtime.counters import count
from slabwise.storage import compressors
from slabwise.storage.files import Damaged
from slabwise.storage.scratch.folders import ScratchFolder, naming_scratch_failures
from slabwise.storage.stores import FolderStore

Place = tuple[Shape, int, int, int]
"""A block, and the number of its file, its start there and its length."""


class ScratchArray(Reader):
    """A temporary array on disk. It can be planned with at once, and written after `create`."""

    is_counted = False

    def __init__(self, dtype: np.dtype[Any], blocks: Grid) -> None:
        super().__init__("the spill", dtype, blocks)
        self._salt = secrets.randbits(31) << 32

    def create(self, folder: ScratchFolder | str) -> None:
        """A plain path is for a save that resumes. Its files must then outlast a power cut."""
        self._folder, self._flushes = folder, isinstance(folder, str)
        self._store, self.paths = FolderStore(os.fspath(folder)), (os.fspath(folder),)
        self._places = np.zeros((*map(len, self.grid), 3), np.int64)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Threads on other machines may have the same numbers.
        self.__dict__.update(state, _salt=secrets.randbits(31) << 32)

    def append(self, region: Region, values: Sequence[Values], run: Run) -> list[Place]:
        """Writes whole blocks, from any process. They can be read once their places are noted."""
        with naming_scratch_failures(f"the spill {self._store.path}"):
            return list(self._append(region, values[0], run))

    def note(self, region: Region, places: Sequence[Place], run: Run) -> None:
        for block, *place in places:
            self._places[block] = place

    def has(self, places: Sequence[Place]) -> bool:
        """Whether the blocks that an interrupted run wrote are still there."""
        ends = {self._store.locate(str(n)): start + length for _, n, start, length in places}
        return all(os.path.exists(p) and os.path.getsize(p) >= end for p, end in ends.items())

    def _append(self, region: Region, values: Values, run: Run) -> Iterator[Place]:
        # A file for each thread, since the system lets only one at a time append to a file.
        number = self._salt + threading.get_native_id()
        with open(self._store.locate(str(number)), "ab") as file:
            start = file.tell()
            for block, in_region, in_block in overlaps(self.grid, region):
                run.check()
                piece = allocate(shape_of(in_block), self.dtype)
                piece[...] = crop(values, in_region)
                data = (pickle.dumps if self.dtype.hasobject else compressors.encode_quickly)(piece)
                yield block, number, start, len(data)
                start += file.write(data)
                count(bytes_spilled=len(data))
            if self._flushes:
                file.flush()
                os.fsync(file.fileno())

    def read(self, chunk: Shape, part: Box | None = None) -> Values:
        number, start, length = map(int, self._places[chunk])
        shape = shape_of(cell_region(self.grid, chunk))
        try:
            if (data := self._store.read(str(number), length, start)) is None:
                raise Damaged("it was removed")
            if self.is_counted:
                count(chunks_read=1, bytes_read=length)
            if self.dtype.hasobject:
                return np.asarray(pickle.loads(data.data))
            decoded = compressors.decode("blosc", data, math.prod(shape) * self.dtype.itemsize)
        except Damaged as error:
            raise OSError(f"{self._store.path} was damaged while in use: {error}") from None
        return decoded.view(self.dtype).reshape(shape)
