"""Writes a Zarr array in batches of whole files, for saves that resume or run on a cluster."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from slabwise.formats.staging import naming_failures
from slabwise.formats.stores import join
from slabwise.formats.writer import BatchWriter, Receipt, Write
from slabwise.formats.zarr.chunk_files import ChunkFiles, Layout
from slabwise.formats.zarr.display import DisplayLimits
from slabwise.formats.zarr.drops import Drop
from slabwise.geometry.grids import touched_cells
from slabwise.geometry.regions import Box, Shape, region_of
from slabwise.graph.node import Run, Values
from slabwise.graph.waiting import for_each


@dataclass
class ZarrBatches(BatchWriter):
    layout: Layout
    drop: Drop
    key: str
    order: Sequence[int] | None = None
    """For each stored axis, the expression's."""
    new_limits: Callable[[], DisplayLimits] | None = None

    @property
    def _order(self) -> list[int]:
        return list(self.order or range(len(self.layout.shape)))

    @property
    def file_shape(self) -> Shape:
        edges = self.layout.shards or self.layout.chunks
        return tuple(edges[self._order.index(axis)] for axis in range(len(edges)))

    def _stored(self, box: Box) -> Box:
        return tuple(box[axis] for axis in self._order)

    def write(self, box: Box, produce: Callable[[Write], None]) -> Receipt:
        limits, sizes = self.new_limits() if self.new_limits else None, list[int]()

        def finished(path: str) -> None:
            name = os.path.relpath(path, folder).replace(os.sep, "/")
            with naming_failures(self.layout.path):
                sizes.append(os.path.getsize(path))
                self.drop.put(path, join(self.key, name))

        def write(part: Box, values: Values, run: Run) -> None:
            part, values = self._stored(part), values.transpose(self._order)
            if limits:
                limits.see(part, values)
            files.write(part, values, run)

        with naming_failures(self.layout.path):
            private = self.drop.private_folder()
        with private as folder:
            files = ChunkFiles(self.layout, folder, finished)
            produce(write)
        note = limits and limits.note(self._stored(box))
        return Receipt([[part.start, part.stop] for part in box], len(sizes), sum(sizes), note)

    def keep_only(self, receipts: Sequence[Receipt]) -> list[Receipt]:
        store, kept, grid = self.drop.store, [], self.layout.file_grid
        sizes, needed = store.sizes(self.key), set()
        for receipt in receipts:
            cells = touched_cells(grid, region_of(self._stored(receipt.box)))
            keys = map(self.layout.key, itertools.product(*(p.to_array().tolist() for p in cells)))
            found = [key for key in keys if key in sizes]
            if (len(found), sum(sizes[key] for key in found)) == receipt[1:3]:
                kept.append(receipt)
                needed.update(found)
        unknown = sizes.keys() - needed
        others = (join(self.key, key) for key in unknown if not key.startswith(".slabwise-"))
        for_each(store.remove, others, store.concurrency)
        return kept
