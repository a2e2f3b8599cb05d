"""A labelled array as the runs of its blocks, and the node that draws any region from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from slabwise.geometry.grids import Grid, NaturalGrid, overlaps
from slabwise.geometry.indices import Indices, IntArray, is_contiguous
from slabwise.geometry.regions import Region, Shape, crop, shape_of, size_of
from slabwise.graph.node import Node, Run, Values, natural_grid
from slabwise.graph.prepared import Findings
from slabwise.graph.sources import readers_of
from slabwise.kernels.cpu import runs
from slabwise.kernels.cpu.runs import NO_VALUES, Ints, Runs
from slabwise.kernels.cpu.strides import flat_rows
from slabwise.runtime.buffers import allocate
from slabwise.storage.ragged import Item, Shelf

LABEL = np.dtype(np.int32)


class Block(NamedTuple):
    shape: Shape
    starts: Item
    firsts: Item
    lasts: Item
    values: Item | None
    labels: Item
    """Of each run: at first the block's own, and in the end the whole array's."""
    begun: Item
    """How many of the block's components begin before each of its segments."""

    def rows(self, parts: Sequence[Indices]) -> IntArray:
        """The numbers of the rows at some positions on all axes but the last."""
        numbers = np.zeros((), np.int64)
        for part, length in zip(parts, self.shape):
            numbers = np.add.outer(numbers * length, part.to_array())
        return numbers.reshape(-1)

    def load(self, shelf: Shelf, first_row: int, last_row: int) -> tuple[Runs, Ints]:
        starts = shelf.get(self.starts, first_row, last_row + 2)
        span = int(starts[0]), int(starts[-1])
        firsts, lasts, labels = (
            shelf.get(item, *span) for item in (self.firsts, self.lasts, self.labels)
        )
        values = NO_VALUES if self.values is None else shelf.get(self.values, *span)
        return Runs(starts - starts[0], firsts, lasts, values), labels


@dataclass
class Components:
    shelf: Shelf
    grid: Grid
    blocks: dict[Shape, Block] = field(default_factory=dict)
    """Only those with foreground."""
    count: int = 0
    runs: int = 0


class Painted(Node):
    def __init__(self, source: Node, findings: Findings) -> None:
        super().__init__(source.shape, LABEL)
        self._findings = findings
        # Blocks follow the chunks of a store. Runs that are in memory can be drawn in any order.
        is_stored = bool(readers_of([source]))
        self._likely_blocks = natural_grid([source]) if is_stored else (None,) * len(self.shape)

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        return *self._likely_blocks[:-1], None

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
        components: Components = self._findings.value
        is_zeroed = run.is_zeroed(out, components.runs)
        for cell, in_region, in_block in overlaps(components.grid, region):
            run.check()
            if block := components.blocks.get(cell):
                _paint(components.shelf, block, in_block, crop(out, in_region), run)
            elif not is_zeroed:
                crop(out, in_region)[...] = 0
        return out


def _paint(shelf: Shelf, block: Block, part: Region, place: Values, run: Run) -> None:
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
        loaded = block._replace(values=None).load(shelf, rows[start], rows[stop - 1])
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
