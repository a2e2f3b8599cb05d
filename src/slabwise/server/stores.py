"""A read-only Zarr store whose chunks are computed when they are asked for."""

from __future__ import annotations

import functools
import json
import math
import re
import secrets
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.array.expression import Expression
from slabwise.engine.prepared import Prepared
from slabwise.formats.metadata.record import Json, as_json
from slabwise.formats.zarr.attributes import to_attributes
from slabwise.formats.zarr.consolidated import summary_of
from slabwise.formats.zarr.documents import array_documents, group_documents
from slabwise.formats.zarr.reading.spec import chunk_key
from slabwise.formats.zarr.writing.encoding import Encoding
from slabwise.geometry.grids import cell_region, regular_grid
from slabwise.geometry.index_map import IndexMap
from slabwise.geometry.regions import Shape, crop
from slabwise.graph.cache import chunk_cache
from slabwise.runtime.budget import Account
from slabwise.runtime.buffers import contiguous, item_bytes
from slabwise.storage.stores import join

_INDEX = re.compile(r"[0-9]{1,19}")


def strict_json(attrs: Mapping[str, Any]) -> Json:
    """The attributes that every client can parse. A NaN would make a browser refuse them all."""

    def refuse(special: str) -> float:
        raise ValueError(special)

    kept = {}
    for name, value in attrs.items():
        try:
            kept[name] = as_json(name, value, refuse)
        except TypeError:
            continue
    return kept


class ServedArray:
    """An expression as a Zarr array of one version. Every chunk exists, also an empty one."""

    def __init__(self, array: Expression, chunks: Shape, zarr_format: int) -> None:
        self._grid, self._chunks = regular_grid(array.shape, chunks), chunks
        self._encoding = Encoding(array.dtype, array.meta.fill_value, "auto", zarr_format)
        self._prepared, self._identity = Prepared(array.node), secrets.token_hex(8)
        self._prefix = ("c",) if zarr_format == 3 else ()
        self.axis_names = array.meta.names
        self.document = self._encoding.document(array.shape, chunks, None)
        meta = replace(array.meta, attrs=strict_json(array.meta.attrs))
        self.attrs = to_attributes(meta, zarr_format)

    def chunk_at(self, key: str) -> Chunk | None:
        parts = key.split("/")[len(self._prefix) :][: len(self._grid)]
        if len(parts) < len(self._grid) or not all(map(_INDEX.fullmatch, parts)):
            return None
        cell = tuple(map(int, parts))
        is_inside = all(index < len(partition) for index, partition in zip(cell, self._grid))
        if not is_inside or chunk_key(self._prefix, "/", cell) != key:
            return None
        version = self._identity, self._prepared.state(), cell
        return Chunk(version, functools.partial(self._encoded, cell, version))

    def _encoded(self, cell: Shape, version: Hashable) -> bytes:
        if (kept := chunk_cache.peek(version)) is not None:
            return bytes(kept)
        encoding = self._encoding
        with Account() as account:
            account.held_bytes = 2 * math.prod(self._chunks) * item_bytes(encoding.dtype)
            values = self._prepared.compute(IndexMap.of_region(cell_region(self._grid, cell)))
            if values.shape != self._chunks:
                padded = np.full(self._chunks, encoding.fill_value, encoding.dtype)
                crop(padded, tuple(map(slice, values.shape)))[...] = values
                values = padded
            data = b"".join(encoding.encode(contiguous(values, encoding.dtype)))
        chunk_cache.put(version, data, len(data))
        return data


class Chunk(NamedTuple):
    """A chunk that a client has asked for."""

    version: Hashable
    """Its key in the chunk cache, which changes when a source is replaced."""
    compute: Callable[[], bytes]


class ServedStore:
    """Arrays and groups by their keys, with consolidated metadata, since HTTP lists nothing."""

    def __init__(
        self,
        arrays: Mapping[str, ServedArray],
        groups: Callable[[], dict[str, Json]],
        zarr_format: int,
    ) -> None:
        """`groups()` gives the attributes of each group, where the outermost has the key "".

        It is called at the first request for them, since an image's may take a sample of voxels.
        """
        self._arrays, self._groups, self._format = arrays, groups, zarr_format

    def chunk_at(self, key: str) -> Chunk | None:
        for match in re.finditer("/", key):
            if array := self._arrays.get(key[: match.start()]):
                return array.chunk_at(key[match.end() :])
        return None

    def document_at(self, key: str) -> bytes | None:
        parent, _, name = key.rpartition("/")
        if array := self._arrays.get(parent):
            document = array_documents(array.document, array.attrs, array.axis_names).get(name)
        elif name == "zarr.json" or name.startswith(".z"):
            document = self._group_documents.get(key)
        else:
            return None
        return None if document is None else json.dumps(document).encode()

    @functools.cached_property
    def _group_documents(self) -> dict[str, Json]:
        groups, documents, described = self._groups(), dict[str, Json](), {}
        for key, attrs in groups.items():
            own = group_documents(self._format, attrs)
            documents |= {join(key, name): document for name, document in own.items()}
            described[key] = list(own.values())[-1], attrs
        for key, array in self._arrays.items():
            *_, document = array_documents(array.document, array.attrs, array.axis_names).values()
            described[key] = document, array.attrs
        name, summary = summary_of(described.pop(""), described)
        return documents | {name: summary}
