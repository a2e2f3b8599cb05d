"""Turns a chunk's decompressed bytes into values: directly, or by asking zarr."""

from __future__ import annotations

import itertools
import json
import math
import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.compressors import check_size
from slabwise.formats.files import Bytes, Damaged
from slabwise.formats.record import Json
from slabwise.formats.zarr.documents import ARRAY_DOCUMENT
from slabwise.geometry.regions import Shape
from slabwise.graph.reader import native


class PlainDecoder:
    """Numbers laid out with the axes in `stored_order`."""

    def __init__(
        self, chunks: Shape, dtype: np.dtype[Any], stored_order: Shape, fill_value: NDArray[Any]
    ) -> None:
        self.dtype = dtype
        self.fill_value = fill_value
        self.size: int | None = math.prod(chunks) * dtype.itemsize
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

    size: int | None = None
    _SLOTS = 2**16

    def __init__(self, zarr_format: int, document: Json, chunks: Shape) -> None:
        self._zarr_format, self._chunks = zarr_format, chunks
        document = {**document, "shape": [*(n * self._SLOTS for n in chunks[:1]), *chunks[1:]]}
        if zarr_format == 2:
            document |= {"chunks": list(chunks), "dimension_separator": "."}
        else:
            document |= {
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(chunks)}},
                "chunk_key_encoding": {"name": "v2", "configuration": {"separator": "."}},
            }
        self._document = document
        self._opened: tuple[int, Any, dict[str, Any], Iterator[int]] | None = None
        # zarr warns about every codec and data type that its specification lacks.
        with warnings.catch_warnings(action="ignore"):
            try:
                array = self._open()[1]
            except Exception as error:
                raise ValueError(f"zarr cannot read it: {error}") from None
        self.dtype: np.dtype[Any] = array.dtype
        self.fill_value = np.zeros((), native(self.dtype))
        if array.fill_value is not None:
            self.fill_value[()] = array.fill_value

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_opened": None}

    def _open(self) -> tuple[int, Any, dict[str, Any], Iterator[int]]:
        if self._opened is None or self._opened[0] != os.getpid():
            import zarr

            name = ARRAY_DOCUMENT[self._zarr_format]
            stored = {name: _buffer(json.dumps(self._document).encode())}
            array = zarr.open_array(zarr.storage.MemoryStore(stored), mode="r")
            self._opened = os.getpid(), array, stored, itertools.count()
        return self._opened

    def decode(self, data: Bytes) -> NDArray[Any]:
        _, array, stored, calls = self._open()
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


def _buffer(data: bytes) -> Any:
    from zarr.buffer import default_buffer_prototype

    return default_buffer_prototype().buffer.from_bytes(data)


Decoder = PlainDecoder | ForeignDecoder
