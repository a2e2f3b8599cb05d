"""A scratch file of raw blocks on any grid, written in one order and read in another."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from slabwise.geometry.grids import Grid, overlaps
from slabwise.geometry.regions import Box, Region, Shape, crop
from slabwise.graph.buffers import allocate
from slabwise.graph.counters import count
from slabwise.graph.node import Run, Values
from slabwise.graph.reader import Reader


class BlockFile(Reader):
    """Blocks follow each other in C order, each contiguous and without padding."""

    def __init__(self, path: str, dtype: np.dtype[Any], grid: Grid) -> None:
        super().__init__("the spill file", dtype, grid)
        self.path = path

    @property
    def decoding_bytes(self) -> int:
        return self.chunk_bytes

    def _place(self, block: Shape) -> tuple[int, Shape]:
        """A block's offset in bytes, and its shape."""
        offset = 0
        shape: Shape = ()
        for axis, (partition, cell) in enumerate(zip(self.grid, block)):
            start, stop = partition.bounds(cell)
            offset += math.prod(shape) * start * math.prod(self.shape[axis + 1 :])
            shape += (stop - start,)
        return offset * self.dtype.itemsize, shape

    def write(self, region: Region, values: Values, run: Run) -> None:
        """Stores a region of whole blocks."""
        with open(self.path, "r+b") as file:
            for block, in_region, _ in overlaps(self.grid, region):
                run.check()
                offset, shape = self._place(block)
                piece = allocate(shape, self.dtype)
                piece[...] = crop(values, in_region)
                file.seek(offset)
                file.write(piece.reshape(-1).view(np.uint8).data)
        count(bytes_spilled=values.nbytes)

    def read(self, chunk: Shape, part: Box | None = None) -> Values:
        offset, shape = self._place(chunk)
        values = allocate(shape, self.dtype)
        with open(self.path, "rb") as file:
            file.seek(offset)
            if file.readinto(values.reshape(-1).view(np.uint8).data) != values.nbytes:
                raise OSError(f"the spill file {self.path} was cut short while it was in use")
        return values
