"""Makes the tiles of a pyramid's coarser levels while those of the first are being written.

Each tile is halved as it comes, and waits until its three neighbours have come too. So no level is
read back, which for JPEG would cost a decoding and add its losses again.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator

import numpy as np

from slabwise.geometry.grids import Grid, cell_region, regular_grid
from slabwise.geometry.regions import Shape, box_of, shape_of
from slabwise.graph.node import Run, Values
from slabwise.graph.nodes.binning import Binned
from slabwise.graph.nodes.sources import blank
from slabwise.storage.scratch.folders import ScratchFolder
from slabwise.storage.scratch.ragged import Item, RaggedStore


class Levels:
    """The levels of one image. They halve its rows, at `axis`, and its columns, after those."""

    def __init__(
        self,
        shape: Shape,
        dtype: np.dtype[np.generic],
        tile: Shape,
        axis: int,
        count: int,
        method: str,
    ) -> None:
        factors = tuple(2 if i in (axis, axis + 1) else 1 for i in range(len(shape)))
        self.shapes, self._steps = [shape], list[Binned]()
        for _ in range(count - 1):
            self.shapes.append(tuple(-(-n // f) for n, f in zip(shape, factors)))
            self._steps.append(Binned(blank(shape, dtype), factors, self.shapes[-1], method))
            shape = self.shapes[-1]
        self.grids: list[Grid] = [regular_grid(own, tile) for own in self.shapes]
        quarter = tuple(edge // factor for edge, factor in zip(tile, factors))
        self._quarters = [regular_grid(own, quarter) for own in self.shapes]
        self._axis, self._factors = axis, factors
        self._waiting: dict[tuple[int, Shape], dict[Shape, Item]] = {}
        self._store, self._lock = RaggedStore(0, ScratchFolder), threading.Lock()

    def hold_up_to(self, size_bytes: int) -> None:
        """Beyond that, the quarters that wait go to scratch space."""
        self._store.room_bytes = size_bytes

    def completed_by(
        self, cell: Shape, tile: Values, run: Run
    ) -> Iterator[tuple[int, Shape, Values]]:
        """Takes a tile of the first level, and gives it and each coarser one that it completes."""
        yield 0, cell, tile
        for level, step in enumerate(self._steps, 1):
            quarter = step.fill(cell_region(self._quarters[level], cell), [tile], None, run)
            parent = tuple(i // factor for i, factor in zip(cell, self._factors))
            region, item = cell_region(self.grids[level], parent), self._store.put(quarter.ravel())
            with self._lock:
                parts = self._waiting.setdefault((level, parent), {})
                parts[cell] = item
                if len(parts) < self._children(level, parent):
                    return
                del self._waiting[level, parent]
            tile = np.empty(shape_of(region), tile.dtype)
            for child, item in parts.items():
                place = cell_region(self._quarters[level], child)
                box = box_of(tuple(own.shifted(-outer.first) for own, outer in zip(place, region)))
                tile[box] = self._store.get(item).reshape(shape_of(place))
                self._store.remove(item)
            yield level, (cell := parent), tile

    def _children(self, level: int, parent: Shape) -> int:
        below = self.grids[level - 1]
        rows, columns = (
            min(len(below[i]) - 2 * parent[i], 2) for i in (self._axis, self._axis + 1)
        )
        return rows * columns
