"""What an array's metadata says about its chunks, checked against our limits.

Only the common cases are interpreted here, which spares them a fifth of a second to import zarr.
Any other data type or codec goes to `ForeignDecoder`; any other layout raises `UnusualLayout`.
"""

from __future__ import annotations

import itertools
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.metadata.record import Json, broken
from slabwise.formats.zarr.documents import Entry
from slabwise.formats.zarr.reading.bounding import can_inflate
from slabwise.formats.zarr.reading.decoding import (
    Decoder,
    Decompression,
    ForeignDecoder,
    PlainDecoder,
    ShardDecoder,
)
from slabwise.formats.zarr.reading.shards import Sharding
from slabwise.geometry.regions import Shape, check_shape
from slabwise.storage.compressors import DECODERS, check_chunk

MAX_CHUNKS_PER_SHARD = 2**24
SEPARATORS = (".", "/")
_V2_NUMBER = re.compile(r"[|<>](b1|[iu][1248]|f[248])")
_V3_NUMBER = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
_V3_FIELDS = {
    *("zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding"),
    *("fill_value", "codecs", "dimension_names", "storage_transformers"),
}
_OTHER_BYTES_CODECS = ("lzma", "shuffle", "crc32", "adler32", "fletcher32", "jenkins_lookup3")
_SPECIAL_FLOATS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


class UnusualLayout(Exception):
    """Only zarr itself knows where this array's chunks are."""


@dataclass(frozen=True)
class ArraySpec:
    """Where an array's chunks lie, and how to decode them."""

    shape: Shape
    chunks: Shape
    sharding: Sharding | None
    key_prefix: tuple[str, ...]
    key_separators: tuple[str, ...]
    """Those that the metadata allows. Version 2 need not say which it is."""
    decompress: Decompression
    """What it gives goes to `decoder`."""
    decoder: Decoder
    codec_names: tuple[str, ...]

    @property
    def shards(self) -> Shape | None:
        return self.sharding.shape if self.sharding else None


def chunk_key(prefix: tuple[str, ...], separator: str, cell: Shape) -> str:
    return separator.join([*prefix, *map(str, cell)]) or "0"


def parse_spec(entry: Entry) -> ArraySpec:
    path = entry.store.locate(entry.document_key)
    try:
        spec = (_parse_v3 if entry.zarr_format == 3 else _parse_v2)(entry.document)
        check_layout(spec.chunks, spec.shards, spec.decoder.dtype)
    except KeyError as error:
        raise broken(path, f"it lacks the field {error}") from None
    except (TypeError, AttributeError, IndexError, OverflowError) as error:
        raise broken(path, f"a field has the wrong type or range ({error})") from None
    except ValueError as error:
        raise ValueError(f"cannot use the metadata in {path}: {error}") from None
    return spec


def check_layout(chunks: Shape, shards: Shape | None, dtype: np.dtype[Any]) -> None:
    check_chunk(chunks, dtype, "the array")
    if shards is None:
        return
    if any(shard % chunk for shard, chunk in zip(shards, chunks)):
        raise ValueError(f"shards of {shards} are not a whole number of chunks of {chunks}")
    count = math.prod(shards) // math.prod(chunks)
    if count > MAX_CHUNKS_PER_SHARD:
        raise ValueError(
            f"a shard holds {count:,} chunks, and the limit is {MAX_CHUNKS_PER_SHARD:,}"
        )


def _lengths(field: str, value: Any, rank: int | None = None) -> Shape:
    least = 0 if rank is None else 1
    if not isinstance(value, list) or not all(type(n) is int and n >= least for n in value):
        raise ValueError(f"{field} must be a list of whole numbers from {least} up: {value!r:.80}")
    if rank is not None and len(value) != rank:
        raise ValueError(f"{field} has {len(value)} entries, but the shape has {rank}")
    check_shape(tuple(value))
    return tuple(value)


def _chunk_edges(field: str, value: Any, shape: Shape) -> Shape:
    """An empty array may state edges of 0."""
    if 0 in shape and isinstance(value, list):
        value = [edge or 1 for edge in value]
    return _lengths(field, value, len(shape))


def _separator(value: Any) -> str:
    if value not in SEPARATORS:
        raise ValueError(f"the chunk key separator must be '.' or '/', not {value!r}")
    return str(value)


def _refuse_pickle(value: Any) -> None:
    """Unpickling runs code, so no store gets to ask for it, at any depth."""
    if isinstance(value, dict):
        if value.get("id") == "pickle" or value.get("name") == "numcodecs.pickle":
            raise ValueError("it uses the pickle codec, which would run code from the store")
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            _refuse_pickle(item)


def _parse_v2(document: Json) -> ArraySpec:
    if document["zarr_format"] != 2:
        raise ValueError(f"zarr_format is {document['zarr_format']!r} where 2 is expected")
    shape = _lengths("shape", document["shape"])
    chunks = _chunk_edges("chunks", document["chunks"], shape)
    compressor = document["compressor"]
    codecs = [*(document.get("filters") or ()), *([compressor] if compressor else [])]
    _refuse_pickle(codecs)
    names = [str(codec["id"]) for codec in codecs]
    compressors = []
    # numcodecs can put a checksum at the start, which version 3's codec of that name never does.
    while codecs and codecs[-1]["id"] in DECODERS and codecs[-1]["id"] != "crc32c":
        compressors.append(codecs.pop()["id"])
    dtype, order = document["dtype"], document["order"]
    if isinstance(dtype, str) and dtype[1:2] in ("S", "U") and document["fill_value"] == 0:
        # Early zarr wrote 0 for an empty string, which today's zarr refuses.
        document = {**document, "fill_value": None}
    decoder: Decoder
    if not codecs and isinstance(dtype, str) and _V2_NUMBER.fullmatch(dtype):
        axes = {"C": range(len(shape)), "F": range(len(shape))[::-1]}.get(order)
        if axes is None:
            raise ValueError(f"order must be 'C' or 'F', not {order!r}")
        fill = _number(document["fill_value"], np.dtype(dtype).newbyteorder("="))
        decoder = PlainDecoder(chunks, np.dtype(dtype), tuple(axes), fill)
    else:
        inner, outer = _split_before_inflating(codecs)
        document = {**document, "filters": inner or None, "compressor": None}
        decoder = ForeignDecoder(2, document, chunks, outer)
    stated = document.get("dimension_separator")
    separators = (_separator(stated),) if stated else SEPARATORS
    decompress = Decompression(compressors, decoder.size)
    return ArraySpec(shape, chunks, None, (), separators, decompress, decoder, tuple(names))


def _split_before_inflating(codecs: list[Json]) -> tuple[list[Json], list[Json]]:
    inner = list(itertools.takewhile(lambda codec: not can_inflate(codec), codecs))
    return inner, codecs[len(inner) :]


def _named(value: Any) -> tuple[str, Json]:
    return (
        (value, {}) if isinstance(value, str) else (value["name"], value.get("configuration") or {})
    )


def _parse_v3(document: Json) -> ArraySpec:
    shape = _lengths("shape", document["shape"])
    _refuse_pickle(document["codecs"])
    grid, grid_settings = _named(document["chunk_grid"])
    encoding, key_settings = _named(document["chunk_key_encoding"])
    unknown = [document[field] for field in document.keys() - _V3_FIELDS]
    if (
        grid != "regular"
        or encoding not in ("default", "v2")
        or document.get("storage_transformers")
        or not all(isinstance(v, dict) and v.get("must_understand") is False for v in unknown)
    ):
        raise UnusualLayout
    chunks = _chunk_edges("chunk_shape", grid_settings["chunk_shape"], shape)
    codecs = list(document["codecs"])
    if sharding := _sharding(chunks, codecs):
        chunks, codecs = sharding.chunks, list(_named(codecs[0])[1]["codecs"])
    names = [str(_named(codec)[0]) for codec in codecs]
    decompress, decoder = _v3_decoding(document, chunks, codecs)
    prefix, default = (("c",), "/") if encoding == "default" else ((), ".")
    separators = (_separator(key_settings.get("separator", default)),)
    shown = tuple(name for name in names if name != "bytes")
    return ArraySpec(shape, chunks, sharding, prefix, separators, decompress, decoder, shown)


def _v3_decoding(document: Json, chunks: Shape, codecs: list[Any]) -> tuple[Decompression, Decoder]:
    codecs, compressors, outer = list(codecs), [], list[Json]()
    while codecs and (name := _v3_compressor(_named(codecs[-1])[0])):
        compressors.append(name)
        codecs.pop()
    decoder: Decoder | None = _plain_v3(document, chunks, codecs)
    if sharding := _sharding(chunks, codecs):
        inner = _v3_decoding(document, sharding.chunks, _named(codecs[0])[1]["codecs"])
        check_layout(sharding.chunks, chunks, inner[1].dtype)
        decoder = ShardDecoder(sharding, *inner)
    elif decoder is None:
        while codecs and (codec := _bytes_codec(*_named(codecs[-1]))):
            outer.insert(0, codec)
            codecs.pop()
        decoder = ForeignDecoder(3, {**document, "codecs": codecs}, chunks, outer)
    return Decompression(compressors, decoder.size), decoder


def _bytes_codec(name: str, settings: Json) -> Json | None:
    """A codec from bytes to bytes, as numcodecs would have it."""
    short = name.removeprefix("numcodecs.")
    if name == short and short in DECODERS:
        return {"id": short}
    return {**settings, "id": short} if short in (*DECODERS, *_OTHER_BYTES_CODECS) else None


def _v3_compressor(name: str) -> str | None:
    short = name.removeprefix("numcodecs.")
    return short if short in DECODERS and name != "numcodecs.crc32c" else None


def _sharding(shape: Shape, codecs: list[Any]) -> Sharding | None:
    if [_named(codec)[0] for codec in codecs] != ["sharding_indexed"]:
        return None
    settings = _named(codecs[0])[1]
    (first, byte_order), *rest = map(_named, settings["index_codecs"])
    location, extras = settings.get("index_location", "end"), [name for name, _ in rest]
    is_little = first == "bytes" and byte_order.get("endian", "little") == "little"
    if is_little and extras in ([], ["crc32c"]) and location in ("start", "end"):
        chunks = _lengths("chunk_shape", settings["chunk_shape"], len(shape))
        return Sharding(shape, chunks, location == "start", bool(extras))
    return None


def _plain_v3(document: Json, chunks: Shape, codecs: list[Any]) -> PlainDecoder | None:
    *transposes, (serializer, settings) = map(_named, codecs)
    name = document["data_type"]
    if not (isinstance(name, str) and _V3_NUMBER.fullmatch(name) and serializer == "bytes"):
        return None
    axes = list(range(len(chunks)))
    for codec, transpose in transposes:
        order = transpose.get("order")
        if codec != "transpose" or not isinstance(order, list) or sorted(order) != sorted(axes):
            return None
        axes = [axes[i] for i in order]
    endian = settings.get("endian") or "little"
    if endian not in ("little", "big"):
        raise ValueError(f"endian must be 'little' or 'big', not {endian!r}")
    stored = np.dtype(name).newbyteorder("<" if endian == "little" else ">")
    return PlainDecoder(
        chunks, stored, tuple(axes), _number(document["fill_value"], np.dtype(name))
    )


def _number(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A fill value, as an array without axes because that keeps a NaN's payload."""
    if dtype.kind == "f" and isinstance(value, str) and value.startswith("0x"):
        return np.array(int(value, 16), f"u{dtype.itemsize}").view(dtype)
    if dtype.kind == "f" and isinstance(value, str):
        value = _SPECIAL_FLOATS.get(value, value)
    if value is None:
        value = 0
    if isinstance(value, int | float) and (dtype.kind == "f" or float(value).is_integer()):
        with np.errstate(over="ignore"):
            return np.array(value if dtype.kind == "f" else int(value), dtype)
    raise ValueError(f"the fill value {value!r:.80} is not a {dtype}")
