"""Fits a field that is added to a VCF Zarr to the fields that are there.

Readers such as vcztools walk all fields chunk by chunk, with one chunk number for them all.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.writer import SaveRequest, edges
from slabwise.formats.zarr.documents import read_entry
from slabwise.formats.zarr.reading.opening import descendants, open_array
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Shape
from slabwise.graph.reader import Reader
from slabwise.storage.stores import Store, join

VARIANTS, SAMPLES = "variants", "samples"
POSITIONS, INDEX = "variant_position", "region_index"
INDEXED = ("variant_contig", POSITIONS, "variant_length")
"""The fields that the index is made from."""
_LONGEST_OTHER_EDGE = 1024


def variants_per_chunk(edges: Mapping[str, int]) -> int:
    """The index counts in the calls' chunks. Other arrays' chunks may be multiples of those."""
    calls = [edge for key, edge in edges.items() if key.startswith("call_")]
    return math.gcd(*(calls or edges.values()))


def shared_edge(dimension: str, edges: Mapping[str, int]) -> int:
    """The chunks' length for a new field, given each other field's along that dimension."""
    if dimension == VARIANTS:
        return variants_per_chunk(edges)
    return edges.get("call_genotype") or edges.get("sample_id") or min(edges.values())


def field_chunks(names: Sequence[str | None], shape: Shape, wanted: Mapping[Any, int]) -> Shape:
    return tuple(
        wanted.get(dimension) or min(max(length, 1), _LONGEST_OTHER_EDGE)
        for dimension, length in zip(names, shape)
    )


def fitted(request: SaveRequest, store: Store, key: str) -> SaveRequest:
    """`request`, with the chunks that it needs if `key` lies in a VCF Zarr."""
    parent, _, name = key.rpartition("/")
    if not (key and read_entry(store, join(parent, POSITIONS))):
        return request
    names = request.meta.names or (None,) * len(request.shape)
    if None in names:
        warn(
            f"{name!r} has axes without names, so xarray will refuse the whole VCF Zarr; name "
            'them, as in .with_meta(axes=["variants", "samples"])'
        )
    if name in INDEXED and read_entry(store, join(parent, INDEX)):
        warn(
            f"{INDEX} describes the old {name!r}, so queries by region may go wrong; renew it "
            "with sw.open_group(...).isel(variants=slice(None)).save(...)"
        )
    wanted: dict[str | None, int] = {}
    try:
        by_dimension = _fields_by_dimension(store, parent)
    except ValueError as error:
        warn(f"the chunks of {name!r} may not fit its VCF Zarr, so give them yourself: {error}")
        return request
    for dimension, fields in by_dimension.items():
        if dimension in names:
            _warn_of_length(name, dimension, request.shape[names.index(dimension)], fields)
            wanted[dimension] = _edge(dimension, fields)
    if not wanted:
        return request
    chunks = field_chunks(names, request.shape, wanted)
    if request.shards:
        _warn_of_chunks(name, names, edges("shards", request.shards, request.shape), chunks)
        return request
    if request.chunks is not None:
        _warn_of_chunks(name, names, edges("chunks", request.chunks, request.shape), chunks)
        chunks = request.chunks
    # Those readers ask zarr for blocks, which in a sharded array are whole shards.
    return replace(request, chunks=chunks, shards=False)


Fields = dict[str, tuple[Reader, int]]
"""By name, each field's reader and the number of its axis along one dimension."""


def _fields_by_dimension(store: Store, key: str) -> dict[str, Fields]:
    found: dict[str, Fields] = {}
    group = read_entry(store, key)
    for entry in descendants(group) if group else ():
        parent, _, name = entry.key.rpartition("/")
        if entry.is_array and parent == key:
            reader, meta = open_array(entry)
            for number, axis in enumerate(meta.axes):
                if axis.name in (VARIANTS, SAMPLES):
                    found.setdefault(axis.name, {})[name] = reader, number
    return found


def _edge(dimension: str, fields: Fields) -> int:
    own = {name: (reader.chunks or reader.shape)[axis] for name, (reader, axis) in fields.items()}
    return shared_edge(dimension, own)


def _warn_of_length(name: str, dimension: str, length: int, fields: Fields) -> None:
    others = {reader.shape[axis] for other, (reader, axis) in fields.items() if other != name}
    if others - {length}:
        warn(
            f"{name!r} has {length:,} {dimension}, and other fields of the VCF Zarr have "
            f"{max(others - {length}):,}, so they do not line up; select in the whole group with "
            "isel, save that, and add the field there"
        )


def _warn_of_chunks(name: str, names: tuple[str | None, ...], given: Shape, usual: Shape) -> None:
    for dimension, edge, wanted in zip(names, given, usual):
        may_be_multiple = dimension == VARIANTS and not name.startswith("call_")
        fits = edge % wanted == 0 if may_be_multiple else edge == wanted
        if dimension in (VARIANTS, SAMPLES) and not fits:
            warn(
                f"{name!r} gets chunks of {edge:,} {dimension}, and the VCF Zarr's have "
                f"{wanted:,}, so vcztools will refuse or misread it; leave chunks and shards out"
            )


def index_rows(fields: Sequence[NDArray[Any]], start: int, edge: int) -> NDArray[np.int64]:
    """A row for each run of one contig within one chunk. `fields` are those of `INDEXED`.

    The columns are the chunk, the contig, the least and the greatest position, the furthest end
    of a variant, and the number of variants.
    """
    contigs, positions, *lengths = (field.astype(np.int64) for field in fields)
    ends = positions + lengths[0] - 1 if lengths else positions
    chunks = np.arange(start, start + len(contigs)) // edge
    firsts = np.flatnonzero(np.r_[True, (np.diff(chunks) != 0) | (np.diff(contigs) != 0)])
    extremes = [
        np.minimum.reduceat(positions, firsts),
        np.maximum.reduceat(positions, firsts),
        np.maximum.reduceat(ends, firsts),
    ]
    counts = np.diff(firsts, append=len(contigs))
    return np.column_stack([chunks[firsts], contigs[firsts], *extremes, counts])
