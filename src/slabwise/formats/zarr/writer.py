"""Writes Zarr arrays, version 3 or 2.

Chunks are appended to their shard as they are encoded, and a shard gets its index when its last
chunk arrives, so no shard is ever held in memory. Everything is built in a hidden folder, with
the metadata last: an unfinished save is not an array to any reader.
"""

from __future__ import annotations

import contextlib
import math
import operator
import os
import threading
from typing import Any

import numpy as np

from slabwise.formats.compressors import checksum
from slabwise.formats.staging import naming_failures
from slabwise.formats.stores import FolderStore
from slabwise.formats.writer import SaveRequest, Writer, edges
from slabwise.formats.zarr.attributes import to_attributes
from slabwise.formats.zarr.documents import ARRAY_DOCUMENT, V2_ATTRIBUTES, Entry, write_json
from slabwise.formats.zarr.encoding import Encoding
from slabwise.formats.zarr.opening import open_zarr
from slabwise.formats.zarr.places import Place
from slabwise.formats.zarr.reader import ABSENT, ZarrReader
from slabwise.formats.zarr.spec import check_layout, chunk_key
from slabwise.geometry import layouts
from slabwise.geometry.grids import cell_count, cell_region, overlaps, regular_grid, touched_cells
from slabwise.geometry.regions import Box, Shape, crop, region_of, size_of
from slabwise.geometry.space import Meta
from slabwise.geometry.text import counted
from slabwise.graph.buffers import allocate, item_bytes
from slabwise.graph.counters import count
from slabwise.graph.node import Run, Values
from slabwise.graph.reader import Reader


class _Shard:
    def __init__(self, counts: Shape, missing: int) -> None:
        self.index = np.full((*counts, 2), ABSENT, "<u8")
        self.missing = missing
        self.size = 0


class ZarrWriter(Writer):
    def __init__(self, place: Place, request: SaveRequest) -> None:
        self._request, self._place = request, place
        self.path, self._format = place.path, place.zarr_format
        self._encoding = Encoding(
            request.dtype, request.meta.fill_value, request.compression, self._format
        )
        self.chunks, self.shards = _layout(request, self._format)
        self.encoding_bytes = 2 * math.prod(self.chunks) * item_bytes(request.dtype)
        self._attrs = to_attributes(request.meta, self._format)
        self._chunk_grid = regular_grid(request.shape, self.chunks)
        self._file_grid = regular_grid(request.shape, self.shards or self.chunks)
        self._open_shards: dict[Shape, _Shard] = {}
        self._folders: set[str] = set()
        self._lock = threading.Lock()

    def describe(self) -> str:
        shards = f" in shards of {self.shards}" if self.shards else ""
        files = counted(cell_count(self._file_grid) + (1 if self._format == 3 else 2), "file")
        return (
            f"Zarr v{self._format}, chunks of {self.chunks}{shards}, "
            f"compression {self._encoding.compression}, at most {files}"
        )

    def begin(self) -> None:
        self._place.begin()

    def write(self, box: Box, values: Values, run: Run) -> None:
        encoding = self._encoding
        buffer = allocate(self.chunks, encoding.dtype)
        region = region_of(box)
        for cell, in_region, _ in overlaps(self._chunk_grid, region):
            run.check()
            chunk = crop(values, in_region)
            if not (chunk.shape == self.chunks and chunk.flags.c_contiguous) or (
                chunk.dtype != encoding.dtype
            ):
                if chunk.shape != self.chunks:
                    buffer[...] = encoding.fill_value
                crop(buffer, tuple(map(slice, chunk.shape)))[...] = chunk
                chunk = buffer
            pieces = [] if encoding.is_empty(chunk) else encoding.encode(chunk)
            run.check()
            if self.shards:
                self._add_to_shard(cell, self.shards, pieces)
            elif pieces:
                self._place.finished(self._write_at(cell, 0, pieces))
            count(chunks_written=bool(pieces))

    def _add_to_shard(self, cell: Shape, shards: Shape, pieces: list[Any]) -> None:
        counts = tuple(map(operator.floordiv, shards, self.chunks))
        file, within = zip(*map(divmod, cell, counts))
        length = sum(map(len, pieces))
        with self._lock:
            if file not in self._open_shards:
                chunks = touched_cells(self._chunk_grid, cell_region(self._file_grid, file))
                self._open_shards[file] = _Shard(counts, size_of(chunks))
            shard = self._open_shards[file]
            start = shard.size
            if pieces:
                shard.index[within] = start, length
            shard.size += length
        if pieces:
            self._write_at(file, start, pieces)
        with self._lock:
            shard.missing -= 1
            if shard.missing:
                return
            del self._open_shards[file]
        if shard.size:
            index = shard.index.tobytes()
            self._place.finished(self._write_at(file, shard.size, [index, checksum(index)]))

    def _write_at(self, file: Shape, start: int, pieces: list[Any]) -> str:
        *folders, name = chunk_key(("c",) if self._format == 3 else (), "/", file).split("/")
        folder = self._place.folder
        with naming_failures(self.path):
            for part in folders:
                # One level at a time: a straggler must not bring an aborted save's folder back.
                if (folder := os.path.join(folder, part)) not in self._folders:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(folder)
                    self._folders.add(folder)
            flags = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)
            with open(os.open(path := os.path.join(folder, name), flags, 0o666), "wb") as output:
                output.seek(start)
                output.writelines(pieces)
        count(bytes_written=sum(map(len, pieces)))
        return path

    def commit(self) -> None:
        request, folder = self._request, FolderStore(self._place.folder)
        document = self._encoding.document(request.shape, self.chunks, self.shards)
        with naming_failures(self.path):
            if self._format == 2:
                write_json(folder, V2_ATTRIBUTES, self._attrs)
            else:
                document["attributes"] = self._attrs
                if request.meta.names:
                    document["dimension_names"] = list(request.meta.names)
            write_json(folder, ARRAY_DOCUMENT[self._format], document)
        self._document = {name: v for name, v in document.items() if name != "attributes"}
        self._place.commit()

    def written(self) -> Reader:
        """The values, after `commit`, even while the group that they are in is still a draft."""
        return ZarrReader(Entry(*self._place.draft(), self._format, True, self._document, {}))

    def abort(self) -> None:
        self._place.abort()

    def reopen(self) -> tuple[Reader, Meta]:
        return open_zarr(*self._place.saved(), 0)


def _layout(request: SaveRequest, zarr_format: int) -> tuple[Shape, Shape | None]:
    shape, itemsize = request.shape, item_bytes(request.dtype)
    # zarr 3.1 cannot read shards of records.
    can_shard = zarr_format == 3 and bool(shape) and not request.dtype.names
    is_sharded = can_shard and request.shards is not False
    shards = None
    if request.shards is not None and not isinstance(request.shards, bool):
        if zarr_format == 2:
            raise ValueError("Zarr version 2 has no shards; leave out shards or zarr_format")
        shards = edges("shards", request.shards, shape)
    chunk_bytes = layouts.SHARDED_CHUNK_BYTES if is_sharded else layouts.FILE_CHUNK_BYTES
    names = [axis.name for axis in request.meta.axes]
    chunks = layouts.choose_chunks(
        shape, itemsize, names, request.access, chunk_bytes, request.source_grid
    )
    if request.chunks is not None:
        chunks = edges("chunks", request.chunks, shape)
    elif shards is not None:
        chunks = tuple(map(layouts.dividing_edge, shards, chunks))
    if shards is None and is_sharded:
        shards = layouts.choose_shards(shape, chunks, itemsize)
    check_layout(chunks, shards, request.dtype)
    return chunks, shards or None
