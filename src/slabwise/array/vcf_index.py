"""Rebuilds VCF Zarr's `region_index`, which describes the variant chunks and so fits no subset."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.indexing import getitem
from slabwise.engine.computing import compute_nodes
from slabwise.graph.node import Values

KEY = "region_index"
DIMENSION = "variants"
_SOURCES = ("variant_contig", "variant_position", "variant_length")
_BATCH_ROWS = 2**17


def can_rebuild(arrays: Mapping[str, Expression]) -> bool:
    return all(key in arrays and arrays[key].ndim == 1 for key in _SOURCES[:2])


def variants_per_chunk(edges: Mapping[str, int]) -> int:
    """The index counts in the calls' chunks. Other arrays' chunks may be multiples of those."""
    calls = [edge for key, edge in edges.items() if key.startswith("call_")]
    return math.gcd(*(calls or edges.values()))


def region_index(
    arrays: Mapping[str, Expression], edge: int, dtype: np.dtype[np.generic]
) -> Values:
    """A row for each run of one contig within one chunk.

    The columns are the chunk, the contig, the least and the greatest position, the furthest end
    of a variant, and the number of variants.
    """
    columns = [arrays[key] for key in _SOURCES if key in arrays]
    step = -(-_BATCH_ROWS // edge) * edge
    rows = [np.empty((0, 6), np.int64)]
    for start in range(0, columns[0].shape[0], step):
        parts = [getitem(column, slice(start, start + step)).node for column in columns]
        contigs, positions, *lengths = (x.astype(np.int64) for x in compute_nodes(parts))
        ends = positions + lengths[0] - 1 if lengths else positions
        chunks = np.arange(start, start + len(contigs)) // edge
        firsts = np.flatnonzero(np.r_[True, (np.diff(chunks) != 0) | (np.diff(contigs) != 0)])
        extremes = [
            np.minimum.reduceat(positions, firsts),
            np.maximum.reduceat(positions, firsts),
            np.maximum.reduceat(ends, firsts),
        ]
        counts = np.diff(firsts, append=len(contigs))
        rows.append(np.column_stack([chunks[firsts], contigs[firsts], *extremes, counts]))
    index = np.concatenate(rows)
    return index.astype(dtype) if (index.astype(dtype) == index).all() else index
