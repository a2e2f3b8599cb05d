"""A mask that lies in a ragged store as bits, tile by tile."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from slabwise.geometry.grids import NaturalGrid, cell_region, overlaps
from slabwise.geometry.regions import Region, Shape, select, shape_of, size_of, whole
from slabwise.graph.node import Node, Run, Values
from slabwise.runtime.buffers import allocate
from slabwise.storage.scratch.ragged import Tiles


def pack(flags: Values) -> Values:
    """Each row starts on a byte of its own, so that some rows can be unpacked without the rest."""
    return np.packbits(flags, axis=-1).reshape(-1)


def unpack(bits: Values, shape: Shape, part: Region | None = None) -> Values:
    """A part of the flags that had `shape`, or all of them."""
    *rows, columns = part or whole(shape)
    first, stop = columns.first // 8, columns.last // 8 + 1
    index = [*(indices.as_index() for indices in rows), slice(first, stop)]
    flags = np.unpackbits(select(bits.reshape(*shape[:-1], -1), index), axis=-1).view(bool)
    return flags[..., columns.shifted(-8 * first).as_index()]


class BitTiles(Node):
    """The mask whose bits are the first array of each tile's result."""

    def __init__(self, tiles: Tiles) -> None:
        super().__init__(tuple(cuts.length for cuts in tiles.grid), np.dtype(bool))
        self._tiles = tiles

    def describe(self) -> str:
        return "unpack a mask"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        return self._tiles.grid

    def working_bytes(self, region: Region, run: Run) -> int:
        return 2 * size_of(region)

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        grid, store, items = self._tiles.grid, self._tiles.store, self._tiles.items
        for cell, box, part in overlaps(grid, region):
            run.check()
            out[box] = unpack(store.get(items[cell][0]), shape_of(cell_region(grid, cell)), part)
        return out
