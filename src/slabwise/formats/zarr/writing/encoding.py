"""How we encode chunks, and the metadata that tells readers so."""

from __future__ import annotations

import itertools
import json
import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from slabwise.formats.metadata.record import Json
from slabwise.formats.zarr.documents import ARRAY_DOCUMENT
from slabwise.geometry.grids import Grid, cell_array, cells_in, overlaps, regular_grid
from slabwise.geometry.messages.warning import ignoring_warnings
from slabwise.geometry.metadata.space import Fill
from slabwise.geometry.regions import Region, Shape, crop
from slabwise.graph.bulk import chunks_at_once, repays_bulk
from slabwise.graph.node import Run, Values
from slabwise.kernels.cpu.chunks.encoding import Blosc, encode_chunks, settings_for
from slabwise.kernels.cpu.chunks.placing import Placement, can_place
from slabwise.runtime.buffers import allocate, is_all
from slabwise.storage.compressors import (
    BLOSC_BLOCK_BYTES,
    DEFLATE_LEVEL,
    checksum,
    deflate,
    encode_blosc,
    encode_strings,
)

COMPRESSIONS = ("auto", "zstd", "lz4", "gzip", "none")
_BLOSC_LEVELS = {"zstd": 1, "lz4": 5}
_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC32C = {"name": "crc32c"}

Encoded = dict[Shape, list[Any]]
"""For each of some chunks, its stored form in pieces. An empty chunk has none."""


class Encoding:
    """Compresses the chunks of a Zarr array that is being saved, and describes that in metadata."""

    def __init__(
        self, dtype: np.dtype[Any], fill_value: Any, compression: str | None, zarr_format: int
    ) -> None:
        compression = compression or "none"
        if compression not in COMPRESSIONS:
            raise ValueError(
                f"compression must be one of {', '.join(COMPRESSIONS)}, not {compression!r}"
            )
        self.compression = "zstd" if compression == "auto" else compression
        self.zarr_format = zarr_format
        self.dtype = dtype if dtype.hasobject else dtype.newbyteorder("<")
        self.fill_value = np.zeros((), self.dtype)
        if fill_value is not None and fill_value is not Fill.NULL:
            self.fill_value[...] = fill_value
        # Measured on microscopy data: bit shuffling is smaller and faster for floats and masks.
        self._shuffle = 2 if dtype.kind in "bf" else 1
        self._type_fields, self._may_skip = _type_fields(self.fill_value, zarr_format)
        if fill_value is Fill.NULL and zarr_format == 2:
            # A missing chunk then has no defined values, so every chunk is written.
            self._type_fields["fill_value"], self._may_skip = None, False

    @property
    def leaves_out_zeros(self) -> bool:
        return self.is_empty(np.zeros(1, self.dtype))

    def is_empty(self, chunk: Values) -> bool:
        """Whether a contiguous chunk is all fill value."""
        values = chunk.reshape(-1)
        if self.dtype.hasobject:
            return self._may_skip and bool((values == self.fill_value).all())
        return self._may_skip and is_all(values, self.fill_value)

    def encode(self, chunk: Values) -> list[Any]:
        """The stored form of a contiguous chunk, in pieces."""
        values = encode_strings(chunk.reshape(-1)) if self.dtype.hasobject else chunk.reshape(-1)
        data: Any = values.view(np.uint8)
        if self.compression in _BLOSC_LEVELS:
            typed = data.view(f"u{self._typesize}")
            level = _BLOSC_LEVELS[self.compression]
            data = encode_blosc(typed, self.compression, level, self._shuffle)
        elif self.compression == "gzip":
            data = deflate(data, 16 + zlib.MAX_WBITS)
        return [data, checksum(data)] if self.zarr_format == 3 else [data]

    def encode_many(
        self, shape: Shape, chunks: Shape, region: Region, values: Values, run: Run
    ) -> Iterator[Encoded]:
        """The stored forms of the chunks that make up a region of an array of `shape`."""
        grid, size = regular_grid(shape, chunks), math.prod(chunks) * self.dtype.itemsize
        count, settings = chunks_at_once(2 * size, run), None
        is_plain = self.compression in _BLOSC_LEVELS and values.dtype == self.dtype
        if is_plain and count and shape and can_place(self.dtype) and repays_bulk(run.size, chunks):
            level = _BLOSC_LEVELS[self.compression]
            blosc = Blosc(self.compression, level, self._shuffle, BLOSC_BLOCK_BYTES)
            settings = settings_for(blosc, self.zarr_format == 3, self._may_skip)
        if settings is None:
            yield from self._encode_each(grid, chunks, region, values, run)
            return
        placement = Placement(region, values, chunks, tuple(range(len(shape))), self.dtype)
        wanted, whole_cells = cells_in(grid, region), np.floor_divide(shape, chunks)
        while cells := list(itertools.islice(wanted, count)):
            run.check()
            where = cell_array(cells), whole_cells, placement
            data, lengths = encode_chunks(settings, self.compression, self.fill_value, size, *where)
            ends, stored = itertools.accumulate(lengths), data.data
            yield {
                cell: [stored[end - n : end]] if n else []
                for cell, n, end in zip(cells, lengths, ends)
            }

    def _encode_each(
        self, grid: Grid, chunks: Shape, region: Region, values: Values, run: Run
    ) -> Iterator[Encoded]:
        buffer = allocate(chunks, self.dtype)
        for cell, in_region, _ in overlaps(grid, region):
            run.check()
            chunk = crop(values, in_region)
            if (chunk.shape, chunk.dtype) != (chunks, self.dtype) or not chunk.flags.c_contiguous:
                if chunk.shape != chunks:
                    buffer[...] = self.fill_value
                crop(buffer, tuple(map(slice, chunk.shape)))[...] = chunk
                chunk = buffer
            yield {cell: [] if self.is_empty(chunk) else self.encode(chunk)}

    @property
    def _typesize(self) -> int:
        return 1 if self.dtype.hasobject else math.gcd(self.dtype.itemsize, 8)

    def document(self, shape: Shape, chunks: Shape, shards: Shape | None) -> Json:
        """The array's metadata, without attributes and axis names."""
        fields = {"zarr_format": self.zarr_format, "shape": list(shape), **self._type_fields}
        if self.zarr_format == 2:
            layout = {"chunks": list(chunks), "order": "C", "dimension_separator": "/"}
            return {**fields, **layout, "compressor": self._v2_compressor()}
        codecs = [*fields["codecs"], *self._v3_compressors(), _CRC32C]
        if shards is not None:
            settings = {
                "chunk_shape": list(chunks),
                "codecs": codecs,
                "index_codecs": [_LITTLE_ENDIAN, _CRC32C],
                "index_location": "end",
            }
            codecs = [{"name": "sharding_indexed", "configuration": settings}]
        return {
            **fields,
            "node_type": "array",
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": list(shards or chunks)},
            },
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "codecs": codecs,
        }

    def _blosc_settings(self) -> Json:
        level = _BLOSC_LEVELS[self.compression]
        return {"cname": self.compression, "clevel": level, "blocksize": BLOSC_BLOCK_BYTES}

    def _v2_compressor(self) -> Json | None:
        if self.compression in _BLOSC_LEVELS:
            return {"id": "blosc", **self._blosc_settings(), "shuffle": self._shuffle}
        return {"id": "gzip", "level": DEFLATE_LEVEL} if self.compression == "gzip" else None

    def _v3_compressors(self) -> list[Json]:
        if self.compression in _BLOSC_LEVELS:
            shuffling = {"shuffle": _SHUFFLES[self._shuffle], "typesize": self._typesize}
            return [{"name": "blosc", "configuration": {**self._blosc_settings(), **shuffling}}]
        gzip = {"name": "gzip", "configuration": {"level": DEFLATE_LEVEL}}
        return [gzip] if self.compression == "gzip" else []


def _type_fields(fill_value: Values, zarr_format: int) -> tuple[Json, bool]:
    """The fields for the data type and the fill value, and whether every reader gets this fill."""
    dtype = fill_value.dtype
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        return _ask_zarr(fill_value, zarr_format), True
    fill, is_exact = fill_value.item(), True
    if dtype.kind == "f" and not math.isfinite(fill):
        fill = "NaN" if math.isnan(fill) else "Infinity" if fill > 0 else "-Infinity"
        is_exact = np.array(float(fill), dtype).tobytes() == fill_value.tobytes()
        if not is_exact and zarr_format == 3:
            fill = f"0x{fill_value.tobytes()[::-1].hex()}"
    if zarr_format == 2:
        return {"fill_value": fill, "dtype": dtype.str, "filters": None}, is_exact
    return {"fill_value": fill, "data_type": dtype.name, "codecs": [_LITTLE_ENDIAN]}, is_exact


def _ask_zarr(fill_value: Values, zarr_format: int) -> Json:
    import zarr

    stored: dict[str, Any] = {}
    settings: Json = {"compressors": None, "zarr_format": zarr_format, "fill_value": fill_value[()]}
    try:
        with ignoring_warnings():
            zarr.create_array(stored, shape=(1,), dtype=fill_value.dtype, **settings)
    except (TypeError, ValueError):
        raise TypeError(
            f"Zarr cannot store the dtype {fill_value.dtype}; convert it with .astype(...)"
        ) from None
    document = json.loads(stored[ARRAY_DOCUMENT[zarr_format]].to_bytes())
    wanted = ("dtype", "filters") if zarr_format == 2 else ("data_type", "codecs")
    return {field: document[field] for field in (*wanted, "fill_value")}
