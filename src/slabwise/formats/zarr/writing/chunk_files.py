"""Encodes a Zarr array's chunks into the files of a folder.

Chunks are appended to their shard as they are encoded, and a shard gets its index when its last
chunk arrives, so no shard is ever held in memory.
"""

from __future__ import annotations

import operator
import os
import threading
from typing import Any, NamedTuple

import numpy as np

from slabwise.formats.zarr.reading.shards import ABSENT
from slabwise.formats.zarr.reading.spec import chunk_key
from slabwise.formats.zarr.writing.encoding import Encoded, Encoding
from slabwise.formats.zarr.writing.staged_writes import StagedWrite, make_folders
from slabwise.geometry.grids import (
    Grid,
    cell_region,
    regular_grid,
    touched_cells,
)
from slabwise.geometry.regions import Box, Shape, region_of, size_of
from slabwise.graph.node import Run, Values
from slabwise.runtime.counters import count
from slabwise.storage.compressors import checksum
from slabwise.storage.staging import naming_failures
from slabwise.storage.stores import join


class Layout(NamedTuple):
    """How an array's values are cut into files and encoded."""

    path: str
    """For messages."""
    zarr_format: int
    shape: Shape
    chunks: Shape
    shards: Shape | None
    encoding: Encoding
    key_prefix: tuple[str, ...] | None = None
    """These four differ from our own choice only in an array that another program has made."""
    key_separator: str = "/"
    index_at_start: bool = False
    index_has_checksum: bool = True

    @property
    def file_grid(self) -> Grid:
        return regular_grid(self.shape, self.shards or self.chunks)

    def key(self, file: Shape) -> str:
        usual = ("c",) if self.zarr_format == 3 else ()
        prefix = usual if self.key_prefix is None else self.key_prefix
        return chunk_key(prefix, self.key_separator, file)


class _Shard:
    def __init__(self, counts: Shape, missing: int, layout: Layout) -> None:
        self.index = np.full((*counts, 2), ABSENT, "<u8")
        self.missing, self._has_checksum = missing, layout.index_has_checksum
        self.start = sum(map(len, self.encoded_index())) if layout.index_at_start else 0
        self.size = self.start

    def encoded_index(self) -> list[bytes]:
        index = self.index.tobytes()
        return [index, checksum(index)] if self._has_checksum else [index]


class ChunkFiles:
    """Writes boxes of whole chunks, from several threads, and puts each completed file."""

    def __init__(self, layout: Layout, staged: StagedWrite, key: str) -> None:
        """`key` is the array's in the draft."""
        self._layout, self._staged, self._key = layout, staged, key
        self.finished_files = self.finished_bytes = 0
        self._chunk_grid = regular_grid(layout.shape, layout.chunks)
        self._open_shards: dict[Shape, _Shard] = {}
        self._folders: set[str] = set()
        self._lock = threading.Lock()

    def write(self, box: Box, values: Values, run: Run) -> None:
        shape, chunks, encoding = self._layout.shape, self._layout.chunks, self._layout.encoding
        for encoded in encoding.encode_many(shape, chunks, region_of(box), values, run):
            run.check()
            self.write_many(encoded)

    def write_many(self, encoded: Encoded) -> None:
        """Chunks of one shard are written together."""
        if shards := self._layout.shards:
            counts = tuple(map(operator.floordiv, shards, self._layout.chunks))
            by_file: dict[Shape, Encoded] = {}
            for cell, pieces in encoded.items():
                file, within = zip(*map(divmod, cell, counts))
                by_file.setdefault(file, {})[within] = pieces
            for file, own in by_file.items():
                self._add_to_shard(file, counts, own)
        else:
            for cell, pieces in encoded.items():
                if pieces:
                    self._finish(cell, 0, pieces)
        count(chunks_written=sum(map(bool, encoded.values())))

    def _add_to_shard(self, file: Shape, counts: Shape, encoded: Encoded) -> None:
        with self._lock:
            if file not in self._open_shards:
                chunks = touched_cells(self._chunk_grid, cell_region(self._layout.file_grid, file))
                self._open_shards[file] = _Shard(counts, size_of(chunks), self._layout)
            shard = self._open_shards[file]
            start = shard.size
            for within, own in encoded.items():
                if own:
                    length = sum(map(len, own))
                    shard.index[within] = shard.size, length
                    shard.size += length
        if pieces := [piece for own in encoded.values() for piece in own]:
            self._write_at(file, start, pieces)
        with self._lock:
            shard.missing -= len(encoded)
            if shard.missing:
                return
            del self._open_shards[file]
        if shard.size > shard.start:
            self._finish(file, 0 if shard.start else shard.size, shard.encoded_index())

    def _finish(self, file: Shape, start: int, last_pieces: list[Any]) -> None:
        self._staged.put(self._write_at(file, start, last_pieces))
        with self._lock:
            self.finished_files += 1
            self.finished_bytes += start + sum(map(len, last_pieces))

    def _write_at(self, file: Shape, start: int, pieces: list[Any]) -> str:
        """Returns the file's key in the draft."""
        path = self._staged.path_of(key := join(self._key, self._layout.key(file)))
        with naming_failures(self._layout.path):
            if (folder := key.rpartition("/")[0]) not in self._folders:
                make_folders(self._staged.folder, key.split("/")[:-1])
                self._folders.add(folder)
            flags = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)
            with open(os.open(path, flags, 0o666), "wb") as output:
                output.seek(start)
                output.writelines(pieces)
        count(bytes_written=sum(map(len, pieces)))
        return key
