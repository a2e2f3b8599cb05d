"""Scratch files of blocks on any grid, written in one order and read in another.

Blocks are compressed, and appended as they come. Their places are kept in memory.
"""

from __future__ import annotations

import math
import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.geometry.grids import Grid, cell_region, overlaps, subdivided
from slabwise.geometry.regions import Box, Region, Shape, crop, shape_of
from slabwise.geometry.remedies import spelled
from slabwise.graph.node import Run, Values
from slabwise.graph.reader import Reader
from slabwise.runtime.buffers import allocate, item_bytes
from slabwise.runtime.counters import count
from slabwise.storage import compressors
from slabwise.storage.files import Damaged
from slabwise.storage.stores import FolderStore

Place = tuple[Shape, int, int, int]
"""A block, and its file, start and length."""


class BlockFile(Reader):
    _salt = 0

    def __init__(self, dtype: np.dtype[Any], grid: Grid, block_bytes: int) -> None:
        """Cells of `grid` that are larger than `block_bytes` are cut further."""
        super().__init__("the spill", dtype, subdivided(grid, block_bytes // item_bytes(dtype)))

    def create(self, folder: str) -> None:
        os.mkdir(folder)
        self.path, self._store = folder, FolderStore(folder)
        self._places = np.zeros((*map(len, self.grid), 3), np.int64)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Threads on other machines may have the same numbers.
        self.__dict__.update(state, _salt=secrets.randbits(31) << 32)

    def write(self, region: Region, values: Values, run: Run) -> None:
        for place in self.append(region, [values], run):
            self.note(region, place, run)

    def append(self, region: Region, values: Sequence[Values], run: Run) -> list[Place]:
        """Any process may. The blocks can be read once their places are noted."""
        try:
            return list(self._append(region, values[0], run))
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot write the spill {self.path}: {error.strerror}; choose a folder with more "
                f"room with {spelled('scratch')}, or raise {spelled('memory')}",
            ) from None

    def note(self, region: Region, place: Place, run: Run) -> None:
        self._places[place[0]] = place[1:]

    def _append(self, region: Region, values: Values, run: Run) -> Iterator[Place]:
        # A file for each thread, since the system lets only one at a time append to a file.
        number = self._salt + threading.get_native_id()
        with open(self._store.locate(str(number)), "ab") as file:
            start = file.tell()
            for block, in_region, in_block in overlaps(self.grid, region):
                run.check()
                piece = allocate(shape_of(in_block), self.dtype)
                piece[...] = crop(values, in_region)
                data = compressors.encode_quickly(piece)
                yield block, number, start, len(data)
                start += file.write(data)
                count(bytes_spilled=len(data))

    def read(self, chunk: Shape, part: Box | None = None) -> Values:
        number, start, length = map(int, self._places[chunk])
        shape = shape_of(cell_region(self.grid, chunk))
        try:
            data = self._store.read(str(number), length, start)
            if data is None:
                raise Damaged("it was removed")
            decoded = compressors.decode("blosc", data, math.prod(shape) * self.dtype.itemsize)
        except Damaged as error:
            raise OSError(f"the spill {self.path} was damaged while in use: {error}") from None
        return decoded.view(self.dtype).reshape(shape)
