"""N5. zarr dropped it in version 3, so its blocks are read here. Axes come slowest first."""

from __future__ import annotations

import itertools
import math
import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.bases.store_reader import StoreReader
from slabwise.formats.container import (
    MAX_KEYS_SHOWN,
    Container,
    Contents,
    Opened,
    check_level,
    no_such_key,
    not_a_group,
    only_key,
)
from slabwise.formats.metadata.documents import read_json
from slabwise.formats.metadata.record import Json, broken
from slabwise.geometry.grids import cell_box, regular_grid
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.placing import stated_axis
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.regions import Box, Shape, box_shape, check_shape, crop
from slabwise.runtime.counters import count
from slabwise.storage import compressors
from slabwise.storage.files import Bytes, Damaged
from slabwise.storage.names import MAX_GROUP_DEPTH
from slabwise.storage.searching import Search
from slabwise.storage.stores import Store, join

DOCUMENT = "attributes.json"
_TYPES = (*(f"{k}{n}" for k in ("int", "uint") for n in (8, 16, 32, 64)), "float32", "float64")
_CODECS = {
    "raw": None,
    "gzip": "gzip",
    "bzip2": "bz2",
    "xz": "xz",
    "blosc": "blosc",
    "zstd": "zstd",
}
_STRUCTURE = {
    *("dimensions", "blockSize", "dataType", "compression", "compressionType", "n5", "axes"),
    *("resolution", "pixelResolution", "units", "offset", "transform", "downsamplingFactors"),
}
_LZ4_BLOCK = struct.Struct("<8sBiii")
_LZ4_STORED = 0x10


def _attributes(store: Store, key: str) -> Json:
    return read_json(store, join(key, DOCUMENT)) or {}


def _is_array(attrs: Json) -> bool:
    return "dimensions" in attrs and "dataType" in attrs


def _levels(store: Store, key: str) -> list[str]:
    """The arrays s0, s1 and so on of a multiscale group."""
    keys = (join(key, f"s{number}") for number in range(64))
    return list(itertools.takewhile(lambda level: _is_array(_attributes(store, level)), keys))


def _walk(search: Search, key: str, depth: int = 0) -> Iterator[tuple[str, Json]]:
    yield key, (attrs := _attributes(search.store, key))
    if not _is_array(attrs):
        if depth > MAX_GROUP_DEPTH:
            raise ValueError(f"groups nest more than {MAX_GROUP_DEPTH} deep in {search.store.path}")
        for name in search.members(key):
            yield from _walk(search, join(key, name), depth + 1)


def _items(store: Store, key: str) -> list[str]:
    """The multiscale groups, and the arrays that are not their levels."""
    found: dict[str, None] = {}
    for inner, attrs in _walk(Search(store), key):
        if _is_array(attrs):
            parent = inner.rpartition("/")[0]
            found[parent if inner in _levels(store, parent) else inner] = None
        if len(found) > MAX_KEYS_SHOWN:
            break
    return list(found)


def _exists(store: Store, key: str) -> bool:
    parent, _, name = key.rpartition("/")
    return not key or (_exists(store, parent) and name in store.folders(parent))


def open_n5(store: Store, key: str, level: int) -> Opened:
    if not _is_array(_attributes(store, key)) and not _levels(store, key):
        if not _exists(store, key):
            raise no_such_key(store.path, key, _items(store, ""))
        names = [item.removeprefix(join(key, "")) for item in _items(store, key)]
        key = join(key, only_key(store.locate(key), names))
    levels = [key] if _is_array(_attributes(store, key)) else _levels(store, key)
    check_level(store.locate(key), level, len(levels))
    return _open_array(store, levels[level])


def _open_array(store: Store, key: str) -> Opened:
    attrs = _attributes(store, key)
    parent = _attributes(store, key.rpartition("/")[0]) if key else {}
    try:
        reader = N5Reader(store, key, attrs)
        return reader, _meta_of(attrs, parent, key, reader)
    except KeyError as error:
        raise broken(store.locate(key), f"it lacks the field {error}") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise broken(store.locate(key), error) from None


def _meta_of(attrs: Json, parent: Json, key: str, reader: N5Reader) -> Meta:
    """N5 has no standard for this. These are the fields of BigDataViewer, Fiji and Neuroglancer."""

    def listed(value: Any, default: Any = None) -> list[Any]:
        is_per_axis = isinstance(value, list) and len(value) == rank
        is_flat = is_per_axis and not any(isinstance(item, list) for item in value)
        return value[::-1] if is_flat else [default] * rank

    fields, rank = parent | attrs, len(reader.shape)
    pixels = fields.get("pixelResolution")
    pixels = pixels if isinstance(pixels, dict) else {"dimensions": pixels}
    spacing = listed(fields.get("resolution") or pixels.get("dimensions"))
    units, origin = listed(fields.get("units"), pixels.get("unit")), listed(fields.get("offset"), 0)
    names, factors = listed(fields.get("axes")), listed(_factors(attrs, parent, key))
    if isinstance(transform := attrs.get("transform"), dict) and "scale" in transform:
        # This one is slowest axis first, and for the level itself.
        spacing, units, names = (listed(transform.get(n))[::-1] for n in ("scale", "units", "axes"))
        origin, factors = listed(transform.get("translate"), 0)[::-1], [1] * rank
    elif "resolution" in attrs:
        factors = [1] * rank
    elif not all(factors):
        if re.fullmatch("s[1-9][0-9]*", key.rpartition("/")[2]) and "pixelResolution" not in attrs:
            if any(spacing):
                warn(
                    f"{reader.name} is a level without downsamplingFactors, so its group's "
                    "resolution is not applied; give spacing= and units=",
                    unless_given="spacing",
                )
            spacing = units = [None] * rank
        factors = [1] * rank
    if not all(isinstance(name, str) and name for name in names):
        names = [*"zyx"[-rank:]] if rank in (2, 3) and all(spacing) else [None] * rank
    axes = [
        stated_axis(name, (step or 1) * factor, unit, start + (step or 1) * (factor - 1) / 2)
        for name, step, factor, unit, start in zip(names, spacing, factors, units, origin)
    ]
    # Those in a form that we do not know stay attributes, and the user is told of them.
    unfit = [] if any(spacing) else ["resolution", "pixelResolution", "transform"]
    if not isinstance(transform, dict) and listed(attrs.get("offset")) == [None] * rank:
        unfit.append("offset")
    own = {name: value for name, value in attrs.items() if name not in _STRUCTURE or name in unfit}
    return Meta(tuple(axes), attrs=own)


def _factors(attrs: Json, parent: Json, key: str) -> Any:
    """A level's own, or its entry in the list that its group has for all levels."""
    if "downsamplingFactors" in attrs:
        return attrs["downsamplingFactors"]
    levels = parent.get("downsamplingFactors") or parent.get("scales")
    by_name = {f"s{i}": each for i, each in enumerate(levels if isinstance(levels, list) else ())}
    return by_name.get(key.rpartition("/")[2])


class N5Reader(StoreReader):
    """Reads the blocks of one N5 dataset, whose `attrs` are given, from any store."""

    has_fixed_layout = True

    def __init__(self, store: Store, key: str, attrs: Json) -> None:
        shape, chunks = tuple(attrs["dimensions"][::-1]), tuple(attrs["blockSize"][::-1])
        is_whole = all(type(n) is int and n >= 0 for n in shape + chunks)
        if not is_whole or 0 in chunks or len(shape) != len(chunks):
            raise ValueError("its dimensions and blockSize must be whole numbers, one per axis")
        if attrs["dataType"] not in _TYPES:
            raise ValueError(f"its dataType {attrs['dataType']!r} is not a number")
        compression = attrs.get("compression") or {"type": attrs.get("compressionType", "raw")}
        if (name := compression["type"]) not in (*_CODECS, "lz4"):
            raise ValueError(f"its compression {name!r} is none of {', '.join(_CODECS)} and lz4")
        check_shape(shape)
        compressors.check_chunk(chunks, dtype := np.dtype(attrs["dataType"]), "it")
        super().__init__(store, key, join(key, DOCUMENT), dtype, regular_grid(shape, chunks))
        self.chunks, self.format = chunks, f"N5, {name}"
        self._codec = "zlib" if compression.get("useZlib") else _CODECS.get(name, name)

    def read(self, chunk: Shape, part: Box | None = None) -> NDArray[Any] | None:
        key = join(self.key, "/".join(map(str, chunk[::-1])))
        try:
            if not (found := self._fetch(key, 2 * self.chunk_bytes + 2**16)):
                return None
            count(chunks_read=1, bytes_read=len(data := found[0]))
            values = self._decoded(data)
        except Damaged as error:
            raise OSError(f"the block {self.store.locate(key)} is damaged: {error}") from None
        wanted = box_shape(cell_box(self.grid, chunk))
        if all(found >= length for found, length in zip(values.shape, wanted)):
            return values
        # An array that was enlarged keeps the short blocks of its old edge.
        padded = np.zeros(self.chunks, self.dtype)
        crop(padded, tuple(map(slice, values.shape)))[...] = values
        return padded

    def _decoded(self, data: Bytes) -> NDArray[Any]:
        rank = len(self.shape)
        if len(data) < 4 + 4 * rank:
            raise Damaged(f"it is truncated at {len(data):,} bytes")
        mode, found_rank, *edges = struct.unpack_from(f">HH{rank}I", data.data)
        shape = tuple(edges[::-1])
        if (mode, found_rank) != (0, rank) or any(map(int.__gt__, shape, self.chunks)):
            raise Damaged("its header is corrupt, or it holds something other than plain values")
        body, size = data[4 + 4 * rank :], math.prod(shape) * self.dtype.itemsize
        if self._codec == "lz4":
            body = _from_lz4_blocks(body, size)
        elif self._codec:
            body = compressors.decode(self._codec, body, size)
        compressors.check_size(len(body), size)
        return body.view(self.dtype.newbyteorder(">")).reshape(shape)


def _from_lz4_blocks(data: Bytes, size: int) -> Bytes:
    """The framing of Java's LZ4BlockOutputStream."""
    pieces, filled = [], 0
    while filled < size:
        if len(data) < _LZ4_BLOCK.size:
            raise Damaged("it is truncated")
        magic, method, stored, length, _ = _LZ4_BLOCK.unpack_from(data.data)
        body, data = data[_LZ4_BLOCK.size :][:stored], data[_LZ4_BLOCK.size + stored :]
        if magic != b"LZ4Block" or len(body) != stored or not 0 < length <= size - filled:
            raise Damaged("it is truncated or corrupt")
        if method & 0xF0 != _LZ4_STORED:
            body = compressors.decode("bare-lz4", body, length)
        pieces.append(body)
        filled += length
    return np.concatenate([np.empty(0, np.uint8), *pieces])


class N5Group(Container):
    """An N5 group, as a container of named arrays."""

    format = "N5"

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key, self.name = store, key, store.locate(key)
        if _is_array(_attributes(store, key)):
            raise not_a_group(self.name)
        if not _exists(store, key):
            raise no_such_key(store.path, key, _items(store, ""))

    def contents(self) -> Contents:
        walked = _walk(Search(self._store), self._key)
        found = {key.removeprefix(self._key).lstrip("/"): attrs for key, attrs in walked}
        groups = {
            key: {name: value for name, value in attrs.items() if name != "n5"}
            for key, attrs in found.items()
            if not _is_array(attrs)
        }
        return Contents([key for key in found if key not in groups], groups)

    def open(self, key: str) -> Opened:
        return _open_array(self._store, join(self._key, key))
