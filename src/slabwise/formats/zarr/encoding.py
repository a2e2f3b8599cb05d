"""How we encode chunks, and the metadata that tells readers so."""

from __future__ import annotations

import json
import math
import zlib
from typing import Any

import numpy as np

from slabwise.formats.metadata.record import Json
from slabwise.formats.zarr.documents import ARRAY_DOCUMENT
from slabwise.geometry.regions import Shape
from slabwise.geometry.space import Fill
from slabwise.geometry.warning import ignoring_warnings
from slabwise.graph.node import Values
from slabwise.runtime.buffers import is_all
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
        self._type_fields = _type_fields(self.fill_value, zarr_format)
        self._may_skip = self._type_fields.pop("is_exact")
        if fill_value is Fill.NULL and zarr_format == 2:
            # A missing chunk then has no defined values, so every chunk is written.
            self._type_fields["fill_value"], self._may_skip = None, False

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


def _type_fields(fill_value: Values, zarr_format: int) -> Json:
    """The fields that name the data type, and `is_exact`: whether every reader gets this fill."""
    dtype = fill_value.dtype
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        return {**_ask_zarr(fill_value, zarr_format), "is_exact": True}
    fill, is_exact = fill_value.item(), True
    if dtype.kind == "f" and not math.isfinite(fill):
        fill = "NaN" if math.isnan(fill) else "Infinity" if fill > 0 else "-Infinity"
        is_exact = np.array(float(fill), dtype).tobytes() == fill_value.tobytes()
        if not is_exact and zarr_format == 3:
            fill = f"0x{fill_value.tobytes()[::-1].hex()}"
    fields = {"fill_value": fill, "is_exact": is_exact}
    if zarr_format == 2:
        return {**fields, "dtype": dtype.str, "filters": None}
    return {**fields, "data_type": dtype.name, "codecs": [_LITTLE_ENDIAN]}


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
