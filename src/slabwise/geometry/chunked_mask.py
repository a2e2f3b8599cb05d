"""A mask over several axes, whose true positions are numbered chunk by chunk.

The chunks follow each other in C order, and so do the true positions within each chunk. For chunks
of two by two, the numbers are:

    . 0 | 3 .
    1 2 | . 4
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry import masks
from slabwise.geometry.grids import Grid, Partition, cell_region, touched_cells
from slabwise.geometry.indices import Indices, IntArray, Stride, listed
from slabwise.geometry.regions import (
    Box,
    Region,
    box_of,
    enclosing_slab,
    overlap,
    shape_of,
    size_of,
    slab_shape,
    tiles,
)

Flags = NDArray[np.bool_]

_MOST_LISTED_CHUNKS = 2**14
"""Only planning asks for more chunks at once, and the slab around those is good enough for it."""


class Cover(NamedTuple):
    """Boxes that hold some of a mask's true positions."""

    boxes: list[tuple[Region, IntArray]]
    """Each box, with the flat numbers of its chunks that are needed."""
    held: Stride
    """The numbers of all true positions in those chunks' parts of the boxes."""


class ChunkedMask:
    """A mask held as bits, which finds the chunks that hold a range of its true positions.

    It is made from `pieces`: boxes that cover the mask once, each with its flags.
    """

    def __init__(self, grid: Grid, pieces: Iterable[tuple[Region, Flags]]) -> None:
        self.grid, self._grid_shape = grid, tuple(map(len, grid))
        *outer, width = (partition.length for partition in grid)
        # Each row starts on a byte of its own, so that any box is a slice of the bytes.
        self._rows = np.zeros((*outer, -(-width // 8)), np.uint8)
        counts = np.zeros(self._grid_shape, np.int64)
        for region, flags in pieces:
            shift = region[-1].first % 8
            padded = np.pad(flags, [(0, 0)] * len(outer) + [(shift, 0)]) if shift else flags
            self._bytes(box_of(region))[...] |= np.packbits(padded, axis=-1, bitorder="little")
            cells = box_of(touched_cells(grid, region))
            counts[cells] += reduced_per_cell(np.add, flags, grid, region)
        self._touched = np.flatnonzero(counts)
        ends = np.cumsum(counts.reshape(-1)[self._touched])
        self.groups = Partition(int(ends[-1]), listed(ends[:-1]))
        """The true positions, cut where they pass from one chunk into the next."""

    def _bytes(self, box: Box) -> masks.Bits:
        return self._rows[box[:-1]][..., box[-1].start // 8 : -(-box[-1].stop // 8)]

    def flags(self, box: Box) -> Flags:
        flags = np.unpackbits(self._bytes(box), axis=-1, bitorder="little").view(bool)
        return flags[..., box[-1].start % 8 :][..., : box[-1].stop - box[-1].start]

    def cover(self, numbers: Indices) -> Cover:
        """Few boxes that hold these true positions, and touch no chunk without a true position."""
        first, last = (self.groups.cuts.count_below(n + 1) for n in (numbers.first, numbers.last))
        held = Stride(self.groups.bounds(first)[0], self.groups.bounds(last)[1])
        chunks = self._touched[first : last + 1]
        if first == last and numbers != held:
            return self._part_of_chunk(chunks, held.first, numbers)
        runs = [chunks]
        if len(chunks) <= _MOST_LISTED_CHUNKS and len(chunks) < size_of(self._cells(chunks)):
            starts_run = (np.diff(chunks) > 1) | (chunks[1:] % self._grid_shape[-1] == 0)
            runs = np.split(chunks, np.flatnonzero(starts_run) + 1)
        return Cover([(self._box(run), run) for run in runs], held)

    def _cells(self, chunks: IntArray) -> Region:
        return enclosing_slab(int(chunks[0]), int(chunks[-1]), self._grid_shape)

    def _box(self, chunks: IntArray) -> Region:
        return tuple(
            Stride(partition.bounds(cells.first)[0], partition.bounds(cells.last)[1])
            for partition, cells in zip(self.grid, self._cells(chunks))
        )

    def _part_of_chunk(self, chunks: IntArray, start: int, numbers: Indices) -> Cover:
        """Lets a small budget work on a large chunk. `start` numbers its first true position."""
        chunk = self._box(chunks)
        # The chunk's bytes, without the bits of its neighbours, are a mask with longer rows.
        own = self._bytes(box_of(chunk))
        shift, width = chunk[-1].first % 8, len(chunk[-1])
        bits = masks.blank_bits(8 * own.size)
        rows = bits[: own.size].reshape(own.shape)
        rows[...] = own
        rows[..., 0] &= 0xFF << shift & 0xFF
        rows[..., -1] &= 0xFF >> -(shift + width) % 8
        positions, shape = masks.from_bits(bits), (*own.shape[:-1], 8 * own.shape[-1])
        first, last = positions.at(numbers.first - start), positions.at(numbers.last - start)
        slab = enclosing_slab(first, last, shape)
        low = int(np.ravel_multi_index([indices.first for indices in slab], shape))
        held = Stride(positions.count_below(low), positions.count_below(low + size_of(slab)))
        columns = Stride(max(slab[-1].first - shift, 0), min(slab[-1].last + 1 - shift, width))
        box = tuple(part.shifted(c.first) for part, c in zip((*slab[:-1], columns), chunk))
        return Cover([(box, chunks)], held.shifted(start))

    def tiles(self, box: Region, chunks: IntArray, size: int) -> Iterator[Region]:
        """The chunks' parts of a box, in the order of the numbers, and cut to `size` positions."""
        for cell in np.transpose(np.unravel_index(chunks, self._grid_shape)).tolist():
            part = overlap(cell_region(self.grid, cell), box)
            for tile in tiles(shape_of(part), slab_shape(shape_of(part), size)):
                yield tuple(i.part(cut.start, cut.stop) for i, cut in zip(part, tile))


def reduced_per_cell(
    ufunc: np.ufunc, values: NDArray[Any], grid: Grid, box: Region
) -> NDArray[Any]:
    """The values of a box, reduced to one for each cell of the grid that the box touches."""
    seen = [partition.seen_through(indices) for partition, indices in zip(grid, box)]
    # The axis that shrinks most goes first, and among equals the last, which is the fastest.
    for axis in sorted(range(len(box)), key=lambda i: (len(seen[i]) / seen[i].length, -i)):
        if len(seen[axis]) < seen[axis].length:
            values = ufunc.reduceat(values, seen[axis].edges()[:-1], axis=axis)
    return values
