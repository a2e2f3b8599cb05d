"""Keeps a selection of a VCF Zarr consistent.

Some fields hold positions along another dimension, as `variant_contig` does along the contigs.
`region_index` describes the variant chunks, and so fits no subset.
"""

from __future__ import annotations

import contextlib
import functools
import zipfile
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from slabwise.array.core import Array
from slabwise.array.elementwise import apply
from slabwise.array.expression import Expression
from slabwise.array.routines.indexing import getitem
from slabwise.engine.computing import compute_nodes
from slabwise.engine.fingerprints.fingerprint import fingerprint
from slabwise.formats.states import Survey
from slabwise.formats.zarr.writing.vcf import INDEXED, index_rows
from slabwise.geometry.indices import IntArray
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Values
from slabwise.storage.cache_folder import Folder, Unstorable, default_folder, mark_used, storing
from slabwise.storage.stamps import digest

CONTIGS, CONTIG_NUMBERS = "contigs", "variant_contig"
_NUMBERED_IN = {
    CONTIGS: (CONTIG_NUMBERS, "window_contig"),
    "alleles": ("call_genotype", "call_LAA"),
    "cohorts": ("sample_cohort",),
}
"""For a dimension, the fields whose values are positions along it."""
_BATCH_ROWS = 2**17
_NPZ_HEADER_BYTES = 2**10


def refers_to(key: str, dimension: str) -> bool:
    """Whether the values of a field are positions along that dimension."""
    return key.rpartition("/")[2] in _NUMBERED_IN.get(dimension, ())


def check_numbers(key: str, numbers: Array, dimension: str, kept: IntArray) -> None:
    """Raises unless each of the numbers means the same once only `kept` is left of a dimension."""
    are_first = kept.ndim == 1 and np.array_equal(kept, np.arange(len(kept)))
    if not are_first or (numbers.size and int(numbers.max()) >= len(kept)):
        raise ValueError(
            f"cannot select these {dimension}, because {key!r} refers to them by number; keep the "
            f"first {dimension} in their order, and leave out whatever refers to a later one"
        )


def renumbered(contigs: Expression, kept: IntArray, length: int) -> Expression:
    """The new number of each variant's contig, or -1 if that is not among those `kept`."""
    if len(set(kept.tolist())) < len(kept):
        raise ValueError("a contig is selected twice, but a variant can lie on only one")
    # The last entry is for the number -1, which means "missing".
    table = np.full(length + 1, -1, np.promote_types(contigs.dtype, np.int8))
    table[kept] = np.arange(len(kept))
    numbers = apply("renumber", functools.partial(np.take, table), [contigs])
    return replace(numbers, meta=contigs.meta)


def can_rebuild(arrays: Mapping[str, Expression]) -> bool:
    return all(key in arrays and arrays[key].ndim == 1 for key in INDEXED[:2])


def region_index(
    arrays: Mapping[str, Expression], edge: int, dtype: np.dtype[np.generic]
) -> Values:
    """Computes the `region_index` of a VCF Zarr whose chunks hold `edge` variants."""
    columns = [arrays[key] for key in INDEXED if key in arrays]
    step = -(-_BATCH_ROWS // edge) * edge
    rows = [np.empty((0, 6), np.int64)]
    for start in range(0, columns[0].shape[0], step):
        parts = [getitem(column, slice(start, start + step)).node for column in columns]
        rows.append(index_rows(compute_nodes(parts), start, edge))
    index = np.concatenate(rows)
    return index.astype(dtype) if (index.astype(dtype) == index).all() else index


def cached_index(arrays: Mapping[str, Expression], edge: int) -> Values:
    """The index of a store that has none. It is built once, and then found in the default cache."""
    build = functools.partial(region_index, arrays, edge, np.dtype(np.int64))
    if arrays[INDEXED[0]].shape[0] < tuning.fewest_cached_variants:
        return build()
    survey = Survey()
    names, versions, unknown = zip(*(fingerprint(own.node, survey) for own in arrays.values()))
    if any(unknown):
        return build()
    folder, name = Folder(default_folder(), None, False), digest("region index", names, edge)
    with folder.making(path := folder.path(name, digest(versions))):
        # An npz file has a checksum, so a damaged one is built again.
        with contextlib.suppress(OSError, zipfile.BadZipFile), open(path, "rb") as file:
            mark_used(path)
            return np.asarray(np.lib.npyio.NpzFile(file)["index"])
        index = build()
        try:
            folder.discard(name)
            size = index.nbytes + _NPZ_HEADER_BYTES
            with folder.adding(path, size) as draft, storing(), open(draft, "wb") as written:
                np.savez(written, index=index)
        except Unstorable as problem:
            folder.warn_once("an index of variants", problem)
        return index
