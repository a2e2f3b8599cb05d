"""Turns a chunk's decompressed bytes into values: directly, or by asking zarr."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.metadata.record import Json
from slabwise.formats.zarr.reading import bounding
from slabwise.formats.zarr.reading.shards import ABSENT, Sharding
from slabwise.geometry.messages.warning import ignoring_warnings
from slabwise.geometry.regions import Shape
from slabwise.graph.reader import native
from slabwise.runtime.process_local import ProcessLocal
from slabwise.storage import compressors
from slabwise.storage.compressors import CHECKSUM_BYTES, AtMost, Size, check_size
from slabwise.storage.files import Bytes, Damaged
from slabwise.storage.stores import span

_FILTER_GROWTH = 16
"""How many times larger a filter can make a chunk, as by storing bytes as complex numbers."""


class Decompression:
    """The compressors and checksums around a decoder's `size` bytes, in the order of decoding."""

    def __init__(self, names: Sequence[str], size: Size) -> None:
        self.names = tuple(names)
        self._steps: list[tuple[str, Size]] = []
        for name in reversed(names):
            self._steps.insert(0, (name, size))
            if name == "crc32c" and isinstance(size, int):
                size += CHECKSUM_BYTES
            else:
                size = compressors.when_encoded(size)
        self.limit = compressors.limit_of(
            compressors.when_encoded(size) if isinstance(size, int) else size
        )
        """The most bytes that a stored chunk can have."""

    def __call__(self, data: Bytes) -> Bytes:
        for name, size in self._steps:
            data = compressors.decode(name, data, size)
        return data


class PlainDecoder:
    """Numbers laid out with the axes in `stored_order`."""

    def __init__(
        self, chunks: Shape, dtype: np.dtype[Any], stored_order: Shape, fill_value: NDArray[Any]
    ) -> None:
        self.dtype = dtype
        self.fill_value, self.stored_order = fill_value, stored_order
        self.size: Size = math.prod(chunks) * dtype.itemsize
        self._stored_shape = tuple(chunks[axis] for axis in stored_order)
        self._restoring_order = tuple(map(stored_order.index, range(len(chunks))))

    def decode(self, data: Bytes) -> NDArray[Any]:
        check_size(len(data), self.size)
        return data.view(self.dtype).reshape(self._stored_shape).transpose(self._restoring_order)


class ForeignDecoder:
    """Lets zarr decode the data types and codecs that we do not know.

    We still find, bound and decompress each chunk ourselves, since zarr crashes on some damaged
    ones. zarr sees an array in memory that is a row of chunk-sized slots, one per call.
    """

    _SLOTS = 2**16

    def __init__(
        self, zarr_format: int, document: Json, chunks: Shape, outer: Sequence[Json] = ()
    ) -> None:
        """`outer` has the codecs that were applied after those of `document`, for `bounding`."""
        import numcodecs

        self._zarr_format, self._chunks, self._outer = zarr_format, chunks, outer
        document = row_of_chunks(document, chunks, self._SLOTS)
        self._opened = ProcessLocal(functools.partial(open_in_memory, document))
        try:
            array = self._opened.get()[0]
            for codec in outer:
                numcodecs.get_codec(codec)
        except Exception as error:
            raise ValueError(f"zarr cannot read it: {error}") from None
        self.dtype: np.dtype[Any] = array.dtype
        self.fill_value = np.zeros((), native(self.dtype))
        if array.fill_value is not None:
            self.fill_value[()] = array.fill_value
        codecs = document["codecs"] if zarr_format == 3 else document["filters"] or [{}]
        last = codecs[-1]
        name = last if isinstance(last, str) else last.get("id") or last.get("name", "")
        # Strings of any length come after their number, for which numcodecs makes room at once.
        self._has_count = name.startswith("vlen-")
        self._inner_size: Size = None
        if not self.dtype.hasobject:
            self._inner_size = AtMost(
                _FILTER_GROWTH * math.prod(chunks) * self.dtype.itemsize + 2**16
            )
        self.size: Size = compressors.when_encoded(self._inner_size) if outer else self._inner_size

    def decode(self, data: Bytes) -> NDArray[Any]:
        data = bounding.undo(self._outer, data, self._inner_size)
        count = int.from_bytes(data[:4].tobytes(), "little")
        if self._has_count and count != math.prod(self._chunks):
            raise Damaged(
                f"it states {count:,} values where {math.prod(self._chunks):,} are expected"
            )
        array, stored, calls = self._opened.get()
        slot = next(calls) % self._SLOTS if self._chunks else 0
        key = ".".join([str(slot)] + ["0"] * (len(self._chunks) - 1))
        stored[key] = _buffer(data.tobytes())
        rows = [slice(slot * n, (slot + 1) * n) for n in self._chunks[:1]]
        try:
            return np.asarray(array[(*rows, ...)], self.dtype)
        except MemoryError:
            raise
        except Exception as error:
            raise Damaged(f"zarr cannot decode it ({error})") from None
        finally:
            if self._chunks:
                del stored[key]


def row_of_chunks(document: Json, chunks: Shape, count: int) -> Json:
    """The metadata of an array with the same codecs, and `count` chunks along its first axis."""
    document = {**document, "shape": [*(n * count for n in chunks[:1]), *chunks[1:]]}
    if document["zarr_format"] == 2:
        return document | {"chunks": list(chunks), "dimension_separator": "."}
    return document | {
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunks)}},
        "chunk_key_encoding": {"name": "v2", "configuration": {"separator": "."}},
    }


def open_in_memory(document: Any) -> tuple[Any, dict[str, Any], Iterator[int]]:
    """A zarr array with this metadata, the empty dict that is its store, and a count of calls."""
    import zarr

    stored: dict[str, Any] = {}
    path = zarr.storage.StorePath(zarr.storage.MemoryStore(stored))
    # zarr warns about every codec and data type that its specification lacks. Its `open_array`
    # would do so on a thread of its own.
    with ignoring_warnings():
        array = zarr.Array(zarr.AsyncArray(copy.deepcopy(document), path))
    return array, stored, itertools.count()


class ShardDecoder:
    """A whole shard, which is itself a chunk of another, or was compressed as a whole."""

    def __init__(self, sharding: Sharding, decompress: Decompression, inner: Decoder) -> None:
        self._sharding, self._decompress, self._inner = sharding, decompress, inner
        self.dtype: np.dtype[Any] = inner.dtype
        self.fill_value: NDArray[Any] = inner.fill_value
        self.size: Size = AtMost(
            sharding.index_bytes + math.prod(sharding.counts) * decompress.limit
        )

    def decode(self, data: Bytes) -> NDArray[Any]:
        def stretch(start: int, length: int) -> Bytes:
            start, length = span(len(data), length, start)
            return data[start : start + length]

        sharding = self._sharding
        index = sharding.parse_index(stretch(sharding.index_start, sharding.index_bytes))
        values = np.full(sharding.shape, self.fill_value, native(self.dtype))
        for cell in np.ndindex(sharding.counts):
            start, length = map(int, index[cell])
            if not start == length == ABSENT:
                box = tuple(slice(i * n, (i + 1) * n) for i, n in zip(cell, sharding.chunks))
                values[box] = self._inner.decode(self._decompress(stretch(start, length)))
        return values


def _buffer(data: bytes) -> Any:
    from zarr.buffer import default_buffer_prototype

    return default_buffer_prototype().buffer.from_bytes(data)


Decoder = PlainDecoder | ForeignDecoder | ShardDecoder
