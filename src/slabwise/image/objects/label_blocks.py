"""A labelled array as the runs of its blocks, and the node that draws any region from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.geometry.grids import Grid, NaturalGrid, overlaps
from slabwise.geometry.indices import Indices, IntArray, is_contiguous
from slabwise.geometry.regions import Region, Shape, crop, shape_of, size_of
from slabwise.graph.node import Node, Run, Values
from slabwise.kernels.cpu.objects import runs
from slabwise.kernels.cpu.objects.runs import NO_VALUES, Ints, Runs
from slabwise.kernels.cpu.strides import flat_rows
from slabwise.runtime.buffers import allocate
from slabwise.storage.scratch.folders import ScratchFolder
from slabwise.storage.scratch.ragged import Item, RaggedStore, item_length

LABEL = np.dtype(np.int32)


class Block(NamedTuple):
    shape: Shape
    starts: Item
    firsts: Item
    lasts: Item
    labels: Item
    """Of each run: at first the block's own, and in the end the whole array's."""
    begun: Item
    """How many of the block's components begin before each of its segments."""
    values: Item | None = None

    def rows(self, parts: Sequence[Indices]) -> IntArray:
        """The numbers of the rows at some positions on all axes but the last."""
        numbers = np.zeros((), np.int64)
        for part, length in zip(parts, self.shape):
            numbers = np.add.outer(numbers * length, part.to_array())
        return numbers.reshape(-1)

    def load(self, store: RaggedStore, first_row: int, last_row: int) -> tuple[Runs, Ints]:
        starts = store.get(self.starts, first_row, last_row + 2)
        span = int(starts[0]), int(starts[-1])
        firsts, lasts, labels = (
            store.get(item, *span) for item in (self.firsts, self.lasts, self.labels)
        )
        values = NO_VALUES if self.values is None else store.get(self.values, *span)
        return Runs(starts - starts[0], firsts, lasts, values), labels


class Painted(Node):
    """Draws labels from the runs of those `blocks` that have foreground."""

    streams = True

    def __init__(
        self,
        store: RaggedStore,
        grid: Grid,
        blocks: dict[Shape, Block],
        count: int,
        is_stored: bool,
    ) -> None:
        """`count` is the highest label. `is_stored` says whether the blocks follow a store."""
        super().__init__(tuple(cuts.length for cuts in grid), LABEL)
        self._store, self._grid, self._blocks, self.count = store, grid, blocks, count
        self._runs = sum(item_length(block.labels) for block in blocks.values())
        self._is_stored = is_stored

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        # Runs that are in memory can be drawn in any order.
        return (*self._grid[:-1], None) if self._is_stored else (None,) * len(self.shape)

    def describe(self) -> str:
        return "draw the labels"

    def working_bytes(self, region: Region, run: Run) -> int:
        width = region[-1].last + 1 - region[-1].first
        return size_of(region[:-1]) * (24 + 4 * width) + 12 * run.tile_size

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), LABEL)
        is_zeroed = run.is_zeroed(out, self._runs)
        for cell, in_region, in_block in overlaps(self._grid, region):
            run.check()
            if block := self._blocks.get(cell):
                _paint(self._store, block, in_block, crop(out, in_region), run)
            elif not is_zeroed:
                crop(out, in_region)[...] = 0
        return out


def drawn(block: Block, part: Region, run: Run) -> Values:
    """A part of a block whose arrays are in memory."""
    out = allocate(shape_of(part), LABEL)
    _paint(RaggedStore(0, ScratchFolder), block, part, out, run)
    return out


def _paint(store: RaggedStore, block: Block, part: Region, place: Values, run: Run) -> None:
    columns = part[-1]
    size = columns.last + 1 - columns.first
    direct = flat_rows(place, place.ndim - 1) if is_contiguous(columns) else None
    target = place if direct else allocate((*place.shape[:-1], size), LABEL)
    flat: Any = direct or flat_rows(target, place.ndim - 1)
    clears = not run.is_zeroed(target)
    rows, start = block.rows(part[:-1]), 0
    # Runs that are in scratch space are fetched a few rows at a time.
    is_held = isinstance(block.firsts, np.ndarray) and isinstance(block.labels, np.ndarray)
    span = len(rows) + rows[-1] if is_held else max(run.tile_size // block.shape[-1], 1)
    while start < len(rows):
        stop = int(np.searchsorted(rows, rows[start] + span))
        loaded = block._replace(values=None).load(store, rows[start], rows[stop - 1])
        runs.paint(
            *loaded,
            rows[start:stop] - rows[start],
            columns.first,
            size,
            flat[0],
            flat[1][start:stop],
            clears,
        )
        start = stop
    if not direct:
        place[...] = target[..., columns.shifted(-columns.first).as_index()]
