"""Writes a Zarr array in batches of whole files, for saves that resume or run on a cluster."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from slabwise.formats.writer import Batch, BatchWriter, ManifestEntry
from slabwise.formats.zarr.writing.chunk_files import ChunkFiles, Layout
from slabwise.formats.zarr.writing.display import DisplayLimits
from slabwise.formats.zarr.writing.staged_writes import StagedWrite
from slabwise.geometry.grids import cells_in
from slabwise.geometry.regions import Box, Shape, region_of
from slabwise.graph.node import Run, Values
from slabwise.runtime.threads import for_each
from slabwise.storage.stores import Store, join


@dataclass
class ZarrBatches(BatchWriter):
    """Gives each batch a staged write of its own into the array at `key` of the `draft`."""

    layout: Layout
    draft: Store
    key: str
    stage: Callable[[], StagedWrite]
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
        store, kept, grid = self.draft, [], self.layout.file_grid
        sizes, needed = store.sizes(self.key), set()
        for entry in entries:
            keys = map(self.layout.key, cells_in(grid, region_of(self._stored(entry.box))))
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
        self._owner, self._box, self._staged = owner, box, owner.stage()
        self._limits = owner.new_limits() if owner.new_limits else None
        self._files = ChunkFiles(owner.layout, self._staged, owner.key)

    def write(self, box: Box, values: Values, run: Run) -> None:
        box, values = self._owner._stored(box), values.transpose(self._owner._order)
        if self._limits:
            self._limits.see(box, values)
        self._files.write(box, values, run)

    def commit(self) -> ManifestEntry:
        self._staged.wait()
        note = self._limits and self._limits.note(self._owner._stored(self._box))
        bounds = [[part.start, part.stop] for part in self._box]
        return ManifestEntry(bounds, self._files.finished_files, self._files.finished_bytes, note)

    def close(self) -> None:
        self._staged.close()
