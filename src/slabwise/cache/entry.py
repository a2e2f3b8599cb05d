"""One cached array. Whatever is missing from the folder when it is read is fetched again."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from slabwise.array.expression import Expression
from slabwise.cache.blocks import Block, largest_bytes, mappings, write_block
from slabwise.cache.description import Description
from slabwise.cache.earlier import EarlierItems
from slabwise.engine.computing import compute_nodes
from slabwise.geometry.grids import cell_box, overlaps, regular_grid
from slabwise.geometry.regions import (
    Box,
    Shape,
    box_of,
    box_shape,
    crop,
    region_of,
    slab_shape,
    whole,
)
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Node, Values
from slabwise.graph.nodes.sources import Source, readers_of
from slabwise.graph.nodes.view import part_of
from slabwise.graph.reader import Reader
from slabwise.runtime.buffers import allocate
from slabwise.runtime.options import setting
from slabwise.runtime.progress import quietly
from slabwise.runtime.threads import for_each
from slabwise.storage.cache_folder import ANY_RECORD, MARK, Folder, Unstorable, mark_used
from slabwise.storage.files import Damaged, File

LARGE_BYTES = 2**30
"""Training and warming fetch an array of up to this size at once, as they will need all of it."""
_RETRY_AFTER_S = 60.0
_SLAB_BYTES = 2**22

Opener = Callable[[bool], AbstractContextManager[Node]]
"""Gives the values as a node, told whether all are wanted. It is called only on a miss."""


def fits_in_memory(file: File) -> bool:
    return bool(file.size <= tuning.held_file_share * setting("memory"))


@contextlib.contextmanager
def streams_held(node: Node, is_for_all: bool) -> Iterator[Node]:
    """An `Opener` that holds streams' files in memory, as an expression may read one twice."""
    with contextlib.ExitStack() as stack:
        streams = [reader for reader in readers_of([node]) if reader.stream_order]
        for file in [file for reader in streams for file in getattr(reader, "files", ())][:4]:
            if is_for_all and fits_in_memory(file):
                stack.enter_context(file.held())
        yield node


class Entry:
    """One array in the cache on disk. It reads cached values, and fetches the missing ones."""

    def __init__(self, folder: Folder, about: Description, opener: Opener, whole_bytes: int):
        """An array of more than `whole_bytes` is cached in pieces, if it can be."""
        self.folder, self.about, self.opener = folder, about, opener
        self.is_whole = about.pieces in (None, about.shape) or about.nbytes <= min(
            whole_bytes, folder.max_bytes // 2
        )
        self._grid = regular_grid(about.shape, about.pieces or (1,) * len(about.shape))
        self._whole_item = about.version + MARK
        self._whole_path = folder.path(about.name, self._whole_item)
        self._earlier = EarlierItems(folder, about)
        self._failed_at = -_RETRY_AFTER_S
        self._has_tidied = False

    def as_expression(self) -> Expression:
        return Expression(Source(CachedReader(self)), self.about.meta)

    def fetch(self, with_pieces: bool = False) -> None:
        """Stores an entry that is kept whole. One in pieces is stored only if `with_pieces`."""
        if not self.about.nbytes or self._whole() is not None or self.is_whole or not with_pieces:
            return
        cells = itertools.product(*(range(len(partition)) for partition in self._grid))
        with quietly():
            for_each(self._piece, cells, max(self.about.concurrency, setting("workers")))

    def stored_bytes(self) -> int:
        """The room that the whole entry takes in the cache, or will take once it is fetched."""
        with contextlib.suppress(OSError):
            return os.path.getsize(self._whole_path)
        return self.about.nbytes

    def demote(self) -> None:
        """Makes it the first to be evicted."""
        mark_used(self._whole_path, is_needed=False)

    def read(self, box: Box) -> Values:
        """The result may be a read-only view of the mapped file."""
        block = self._whole()
        if block is not None and block.values is not None:
            return crop(block.values, box)
        self.read_into(box, out := allocate(box_shape(box), self.about.dtype))
        return out

    def read_into(self, box: Box, out: Values) -> None:
        try:
            self._read_into(box, out)
        except Damaged:
            self.folder.discard(self.about.name, but=(ANY_RECORD,))
            self._read_source(box, out)

    def _read_into(self, box: Box, out: Values) -> None:
        if (block := self._whole()) is not None:
            block.read_into(box, out)
        elif self.is_whole:
            self._read_source(box, out)
        else:
            for cell, in_box, in_cell in overlaps(self._grid, region_of(box)):
                if (block := self._piece(cell)) is not None:
                    block.read_into(box_of(in_cell), crop(out, in_box))
                else:
                    part = cell_box(self._grid, cell, box_of(in_cell))
                    self._read_source(part, crop(out, in_box))

    def _read_source(self, box: Box, out: Values) -> None:
        with self.opener(False) as node, quietly():
            out[...] = compute_nodes([part_of(node, box)])[0]

    def _whole(self) -> Block | None:
        about = self.about
        block = mappings.use(self._whole_path, about.shape, about.dtype)
        if block is not None:
            return block
        box = box_of(whole(about.shape))
        block = self._earlier.take(self._whole_item, box, self.opener)
        return self._fetched(self._whole_path, box) if block is None and self.is_whole else block

    def _piece(self, cell: Shape) -> Block | None:
        box = cell_box(self._grid, cell)
        item = self._whole_item + "".join(f".{part.start}-{part.stop}" for part in box)
        path = self.folder.path(self.about.name, item)
        with quietly():
            return (
                mappings.use(path, box_shape(box), self.about.dtype)
                or self._earlier.take(item, box, self.opener)
                or self._fetched(path, box)
            )

    def _fetched(self, path: str, box: Box) -> Block | None:
        """Fetches a box into the block at `path`, or returns None if the cache cannot take it."""
        about, folder, shape = self.about, self.folder, box_shape(box)
        if time.monotonic() < self._failed_at + _RETRY_AFTER_S:
            return None
        with folder.making(path):
            if (block := mappings.use(path, shape, about.dtype)) is not None:
                return block
            if not self._has_tidied:
                self._has_tidied = True
                current = about.version if about.is_source else self._whole_item
                folder.discard(about.name, but=(current, ANY_RECORD))
            try:
                size = largest_bytes(shape, about.dtype, folder.compresses)
                with folder.adding(path, size) as draft, self.opener(self.is_whole) as node:
                    write_block(draft, part_of(node, box), folder.compresses)
            except Unstorable as problem:
                self._failed_at = time.monotonic()
                folder.warn_once(about.label, problem)
            return mappings.use(path, shape, about.dtype)


class CachedReader(Reader):
    """Reads an entry as the source of an expression."""

    reads_parts = True

    def __init__(self, entry: Entry) -> None:
        about = entry.about
        slab = slab_shape(about.shape, _SLAB_BYTES // about.dtype.itemsize)
        edges = slab if entry.is_whole or not about.pieces else about.pieces
        super().__init__(about.label, about.dtype, regular_grid(about.shape, edges))
        self.entry, self.paths, self.format = entry, about.paths, f"{about.format}, cached"
        self.fingerprint = about.name, about.version
        self.concurrency = 1 if entry.is_whole else about.concurrency

    def read(self, chunk: Shape, part: Box | None = None) -> Values:
        with quietly():
            return self.entry.read(cell_box(self.grid, chunk, part))


def entry_behind(node: Node) -> Entry | None:
    reader = node.reader if isinstance(node, Source) else None
    return reader.entry if isinstance(reader, CachedReader) else None
