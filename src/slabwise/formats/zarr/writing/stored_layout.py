"""How to write more chunks of an array that is stored already, by us or by another program."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import numpy as np

from slabwise.formats.zarr.documents import Entry
from slabwise.formats.zarr.reading.decoding import open_in_memory, row_of_chunks
from slabwise.formats.zarr.reading.spec import ArraySpec
from slabwise.formats.zarr.writing.chunk_files import Layout
from slabwise.formats.zarr.writing.encoding import COMPRESSIONS, Encoding
from slabwise.geometry.messages.warning import ignoring_warnings
from slabwise.geometry.metadata.space import Fill
from slabwise.geometry.regions import Shape
from slabwise.graph.node import Values
from slabwise.graph.reader import native

_CODING_FIELDS = {2: ("dtype", "filters", "order", "compressor"), 3: ("data_type", "codecs")}


class _ForeignEncoding(Encoding):
    """Lets zarr encode each chunk, with codecs or settings that are not ours."""

    def __init__(self, entry: Entry, spec: ArraySpec) -> None:
        self.compression, self.zarr_format = "as stored", entry.zarr_format
        self.dtype = native(spec.decoder.dtype)
        self.fill_value = np.asarray(spec.decoder.fill_value, self.dtype)
        self._may_skip = entry.document.get("fill_value") is not None
        document = entry.document
        if spec.sharding:
            document = document | {"codecs": document["codecs"][0]["configuration"]["codecs"]}
        self._document = row_of_chunks(document, spec.chunks, 1)

    def encode(self, chunk: Values) -> list[Any]:
        array, stored, _ = open_in_memory(self._document)
        with ignoring_warnings():
            array[...] = chunk
        return [value.to_bytes() for value in stored.values()]


def _own_encoding(entry: Entry, spec: ArraySpec) -> Encoding | None:
    dtype, version = native(spec.decoder.dtype), entry.zarr_format
    fill = Fill.NULL if entry.document.get("fill_value") is None else spec.decoder.fill_value
    for compression in COMPRESSIONS[1:]:
        with contextlib.suppress(TypeError):
            encoding = Encoding(dtype, fill, compression, version)
            own = encoding.document(spec.shape, spec.chunks, spec.shards)
            if all(own[field] == entry.document.get(field) for field in _CODING_FIELDS[version]):
                return encoding
    return None


def has_own_document(entry: Entry, spec: ArraySpec) -> bool:
    """Whether we wrote its metadata last. Other programs put the fields in another order."""
    if not (encoding := _own_encoding(entry, spec)):
        return False
    fields = list(encoding.document(spec.shape, spec.chunks, spec.shards))
    return list(entry.document)[: len(fields)] == fields


def _separator(entry: Entry, spec: ArraySpec) -> str:
    """Version 2 need not state it, and then the files tell."""
    if len(spec.key_separators) == 1:
        return spec.key_separators[0]
    with os.scandir(entry.path) as files:
        first = next((file for file in files if file.name[0].isdecimal()), None)
    return "/" if first and first.is_dir() else "."


def stored_layout(entry: Entry, spec: ArraySpec, shape: Shape) -> Layout:
    """The layout that the array has once its shape is `shape`."""
    encoding = _own_encoding(entry, spec) or _ForeignEncoding(entry, spec)
    layout = Layout(entry.path, entry.zarr_format, shape, spec.chunks, spec.shards, encoding)
    if sharding := spec.sharding:
        layout = layout._replace(
            index_at_start=sharding.index_at_start, index_has_checksum=sharding.index_has_checksum
        )
    return layout._replace(key_prefix=spec.key_prefix, key_separator=_separator(entry, spec))
