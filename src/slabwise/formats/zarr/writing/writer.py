"""Writes Zarr arrays, version 3 or 2.

Everything is built in a hidden folder, with the metadata last: an unfinished save is not an array
to any reader.
"""

from __future__ import annotations

import math
from typing import Any

from slabwise.formats.metadata.record import Json
from slabwise.formats.updating import UpdateLog
from slabwise.formats.writer import SaveRequest, Writer, edges
from slabwise.formats.zarr.attributes import to_attributes
from slabwise.formats.zarr.documents import (
    ARRAY_DOCUMENT,
    Entry,
    array_documents,
    check_documents,
    write_json,
)
from slabwise.formats.zarr.reading.growth import LOG
from slabwise.formats.zarr.reading.opening import open_zarr
from slabwise.formats.zarr.reading.reader import ZarrReader
from slabwise.formats.zarr.reading.spec import check_layout
from slabwise.formats.zarr.writing.batches import ZarrBatches
from slabwise.formats.zarr.writing.chunk_files import ChunkFiles, Layout
from slabwise.formats.zarr.writing.encoding import Encoding
from slabwise.formats.zarr.writing.transactions import Transaction
from slabwise.geometry import layouts
from slabwise.geometry.grids import cell_count
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.text import counted
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.regions import Box, Shape, resized
from slabwise.graph.node import Run, Values
from slabwise.graph.reader import Reader
from slabwise.runtime.buffers import contiguous, item_bytes
from slabwise.storage.staging import MARKER, naming_failures
from slabwise.storage.stores import Store


class _DraftReader(ZarrReader):
    """Reads a level of an unfinished pyramid, whose metadata an object store gets only last."""

    _may_lack_document = True


class ZarrWriter(Writer):
    """Writes one array: on its own, in a group, or as a level of a pyramid."""

    def __init__(self, transaction: Transaction, request: SaveRequest) -> None:
        self._request, self._transaction = request, transaction
        self.path, self._format = transaction.path, transaction.zarr_format
        self._encoding = Encoding(
            request.dtype, request.meta.fill_value, request.compression, self._format
        )
        self.chunks, self.shards = _layout(request, self._format)
        self.file_shape = self.shards or self.chunks
        self.encoding_bytes = 2 * math.prod(self.chunks) * item_bytes(request.dtype)
        self._attrs = to_attributes(request.meta, self._format)
        check_documents(self._documents(), self.path)
        self.layout = Layout(
            self.path, self._format, request.shape, self.chunks, self.shards, self._encoding
        )

    @property
    def leaves_out_zeros(self) -> bool:
        return self._encoding.leaves_out_zeros

    def stored_bytes(self, chunk: Values) -> int:
        chunk = contiguous(chunk, self._encoding.dtype)
        return 0 if self._encoding.is_empty(chunk) else sum(map(len, self._encoding.encode(chunk)))

    def describe(self) -> str:
        shards = f" in shards of {self.shards}" if self.shards else ""
        files = counted(cell_count(self.layout.file_grid) + (1 if self._format == 3 else 2), "file")
        return (
            f"Zarr v{self._format}, chunks of {self.chunks}{shards}, "
            f"compression {self._encoding.compression}, at most {files}"
        )

    def begin(self) -> None:
        self._transaction.begin()
        self._files = ChunkFiles(self.layout, self._transaction.staged, self._transaction.key)

    def write(self, box: Box, values: Values, run: Run) -> None:
        self._files.write(box, values, run)

    def in_batches(self) -> ZarrBatches | None:
        transaction, stage = self._transaction, self._transaction.batch_stager()
        return stage and ZarrBatches(self.layout, transaction.staged.draft, transaction.key, stage)

    def state_folder(self) -> str | None:
        return self._transaction.state_folder()

    def record(self) -> tuple[Store, str, Any]:
        return self._transaction.staged.draft, MARKER, self.bare_document()

    def bare_document(self) -> Json:
        return self._encoding.document(self._request.shape, self.chunks, self.shards)

    def _documents(self) -> dict[str, Json]:
        return array_documents(self.bare_document(), self._attrs, self._request.meta.names)

    def commit(self) -> None:
        with naming_failures(self.path):
            if (axis := self._request.growing_axis) is not None:
                log = UpdateLog.begin(self._request.shape, True, axis)
                self._transaction.documents().put(LOG, log.encode())
            for name, document in self._documents().items():
                write_json(self._transaction.documents(), name, document)
        self._transaction.commit()

    def written(self) -> Reader:
        """The values, after `commit`, even while the group that they are in is still a draft."""
        document = self._documents()[ARRAY_DOCUMENT[self._format]]
        document.pop("attributes", None)
        staged, key = self._transaction.staged, self._transaction.key
        staged.wait()
        return _DraftReader(Entry(staged.draft, key, self._format, True, document, {}))

    def abort(self) -> None:
        self._transaction.abort()

    def reopen(self) -> tuple[Reader, Meta]:
        return open_zarr(*self._transaction.saved(), 0)


def _layout(request: SaveRequest, zarr_format: int) -> tuple[Shape, Shape | None]:
    shape, itemsize = request.shape, item_bytes(request.dtype)
    # zarr 3.1 cannot read shards of records.
    can_shard = zarr_format == 3 and bool(shape) and not request.dtype.names
    is_sharded = can_shard and request.shards is not False
    shards = None
    if request.shards is not None and not isinstance(request.shards, bool):
        if zarr_format == 2:
            raise ValueError(
                f"Zarr version 2 has no shards; leave out {spelled('shards')} or "
                f"{spelled('zarr_format')}"
            )
        shards = edges("shards", request.shards, shape)
    chunk_bytes = layouts.SHARDED_CHUNK_BYTES if is_sharded else layouts.FILE_CHUNK_BYTES
    meta = layouts.as_first_read(request.meta) if request.has_first_layout else request.meta
    chunks = request.usual_chunks(chunk_bytes, meta)
    if request.chunks is not None:
        chunks = edges("chunks", request.chunks, shape)
    elif shards is not None:
        chunks = tuple(map(layouts.dividing_edge, shards, chunks))
    if shards is None and is_sharded:
        if (axis := request.growing_axis) is not None:
            # An append would have to copy all that its last shard holds.
            shape = resized(shape, axis, chunks[axis])
        shards = layouts.choose_shards(shape, chunks, itemsize)
    check_layout(chunks, shards, request.dtype)
    return chunks, shards or None
