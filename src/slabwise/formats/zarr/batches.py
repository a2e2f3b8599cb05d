"""Writes a Zarr array in batches of whole files, for saves that resume or run on a cluster."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from slabwise.formats.writer import Batch, BatchWriter, ManifestEntry
from slabwise.formats.zarr.chunk_files import ChunkFiles, Layout
from slabwise.formats.zarr.display import DisplayLimits
from slabwise.formats.zarr.drops import Drop
from slabwise.geometry.grids import touched_cells
from slabwise.geometry.regions import Box, Shape, region_of
from slabwise.graph.node import Run, Values
from slabwise.runtime.threads import for_each
from slabwise.storage.staging import naming_failures
from slabwise.storage.stores import join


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

    def open(self, box: Box) -> Batch:
        return _Batch(self, box)

    def keep_only(self, entries: Sequence[ManifestEntry]) -> list[ManifestEntry]:
        store, kept, grid = self.drop.store, [], self.layout.file_grid
        sizes, needed = store.sizes(self.key), set()
        for entry in entries:
            cells = touched_cells(grid, region_of(self._stored(entry.box)))
            keys = map(self.layout.key, itertools.product(*(p.to_array().tolist() for p in cells)))
            found = [key for key in keys if key in sizes]
            if (len(found), sum(sizes[key] for key in found)) == entry[1:3]:
                kept.append(entry)
                needed.update(found)
        unknown = sizes.keys() - needed
        others = (join(self.key, key) for key in unknown if not key.startswith(".slabwise-"))
        for_each(store.remove, others, store.concurrency)
        return kept


class _Batch(Batch):
    def __init__(self, owner: ZarrBatches, box: Box) -> None:
        self._owner, self._box, self._sizes = owner, box, list[int]()
        self._limits = owner.new_limits() if owner.new_limits else None
        self._cleanup = contextlib.ExitStack()
        with naming_failures(owner.layout.path):
            self._folder = self._cleanup.enter_context(owner.drop.private_folder())
        self._files = ChunkFiles(owner.layout, self._folder, self._finished)

    def _finished(self, path: str) -> None:
        name = os.path.relpath(path, self._folder).replace(os.sep, "/")
        with naming_failures(self._owner.layout.path):
            self._sizes.append(os.path.getsize(path))
            self._owner.drop.put(path, join(self._owner.key, name))

    def write(self, box: Box, values: Values, run: Run) -> None:
        box, values = self._owner._stored(box), values.transpose(self._owner._order)
        if self._limits:
            self._limits.see(box, values)
        self._files.write(box, values, run)

    def commit(self) -> ManifestEntry:
        note = self._limits and self._limits.note(self._owner._stored(self._box))
        bounds = [[part.start, part.stop] for part in self._box]
        return ManifestEntry(bounds, len(self._sizes), sum(self._sizes), note)

    def close(self) -> None:
        self._cleanup.close()
