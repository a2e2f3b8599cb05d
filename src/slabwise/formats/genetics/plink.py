"""PLINK 1's .bed, read in place, with the .bim and .fam files beside it.

Without a key it opens as bed-reader reads it. As a group it has VCF Zarr's fields, in which the
reference is the .bim file's second allele.
"""

from __future__ import annotations

import csv
import functools
import io
import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.bases.file_reader import FileReader
from slabwise.formats.bases.images import from_image
from slabwise.formats.bases.raw import RawReader
from slabwise.formats.container import (
    Container,
    Contents,
    Opened,
    check_level,
    no_such_key,
    not_a_group,
)
from slabwise.formats.metadata.record import broken
from slabwise.formats.zarr.writing import vcf
from slabwise.geometry.grids import cell_box, regular_grid
from slabwise.geometry.indices import Indices
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.regions import Box, Region, Shape, box_shape, region_of, select
from slabwise.geometry.tuning import tuning
from slabwise.graph.reader import Reader
from slabwise.runtime.buffers import allocate
from slabwise.storage.files import File
from slabwise.storage.text import decoded

_MAGIC_BYTES = 3
_COLUMNS = 6
_CALLS_PER_BYTE = 4
_SPANNED_CHUNKS = 8
_MEANINGS: dict[str, NDArray[Any]] = {
    "": np.array([2, -127, 1, 0], "i1"),
    "call_genotype": np.array([[1, 1], [-1, -1], [0, 1], [0, 0]], "i1"),
    "call_genotype_mask": np.array([[0, 0], [1, 1], [0, 0], [0, 0]], bool),
    "call_genotype_phased": np.zeros(4, bool),
}
"""By key, the values for the four codes: two first alleles, missing, one of each, two second."""
_FIELDS = {
    "variant_contig": ("variants",),
    "variant_position": ("variants",),
    "variant_length": ("variants",),
    "variant_id": ("variants",),
    "variant_allele": ("variants", "alleles"),
    "contig_id": ("contigs",),
    "sample_id": ("samples",),
    "filter_id": ("filters",),
    vcf.INDEX: ("region_index_values", "region_index_fields"),
}
_SAVED_EDGES = {"variants": 10_000, "samples": 1_000}


def _companions(file: File) -> list[File]:
    stem, suffix = os.path.splitext(file.name.replace("\\", "/").rpartition("/")[2])
    ends = (".BIM", ".FAM") if suffix.isupper() else (".bim", ".fam")
    try:
        return [file.sibling(stem + end) for end in ends]
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error}; {file.name} needs it, so put it there") from None


@functools.lru_cache(maxsize=8)
def _line_count(file: File) -> int:
    with file.open() as raw, io.BufferedReader(raw, 2**20) as lines:
        return sum(not line.isspace() for line in lines)


def _columns(file: File, numbers: list[int]) -> Any:
    import pandas as pd

    text = decoded(file.head(file.size), file.name)
    # Names may hold spaces where tabs separate the columns.
    separator = "\t" if text.partition("\n")[0].count("\t") >= _COLUMNS - 1 else r"\s+"
    try:
        table = pd.read_csv(
            io.StringIO(text),
            sep=separator,
            header=None,
            dtype=str,
            na_filter=False,
            quoting=csv.QUOTE_NONE,
        )
    except ValueError as error:
        raise broken(file.name, error) from None
    if table.shape[1] < _COLUMNS or (table[_COLUMNS - 1] == "").any():
        raise broken(file.name, "each of its lines must have six columns")
    return [
        table[number].str.strip().to_numpy(object).astype(np.dtypes.StringDType())
        for number in numbers
    ]


@functools.lru_cache(maxsize=1)
def _variants(file: File) -> dict[str, NDArray[Any]]:
    import pandas as pd

    contigs, ids, positions, first, second = _columns(file, [0, 1, 3, 4, 5])
    numbers, names = pd.factorize(contigs.astype(object))
    try:
        places = positions.astype(float).astype("i8")
    except ValueError as error:
        raise broken(file.name, f"a position is not a number ({error})") from None
    fields = {
        "variant_contig": numbers.astype("i4"),
        "variant_position": places.astype("i4") if places.max() < 2**31 else places,
        "variant_length": np.strings.str_len(second).astype("i4"),
        "variant_id": ids,
        "variant_allele": np.stack([second, first], 1),
        "contig_id": names.astype(contigs.dtype),
        "filter_id": np.array(["PASS"], contigs.dtype),
    }
    index = vcf.index_rows([fields[key] for key in vcf.INDEXED], 0, _SAVED_EDGES["variants"])
    return {**fields, vcf.INDEX: index.astype(fields[vcf.POSITIONS].dtype)}


class _Calls(FileReader):
    """Each byte holds four calls, which one lookup turns into their values."""

    reads_parts = picks_values = has_fixed_layout = True

    def __init__(self, files: list[File], key: str) -> None:
        variants, samples = map(_line_count, files[1:])
        is_by_variant = files[0].head(_MAGIC_BYTES)[-1] == 1
        rows, columns = (variants, samples) if is_by_variant else (samples, variants)
        width = -(-columns // _CALLS_PER_BYTE)
        if files[0].size != (size := _MAGIC_BYTES + rows * width):
            raise OSError(
                f"{files[0].name} is truncated, or does not belong to its .bim and .fam files: it "
                f"has {files[0].size:,} bytes, and {variants:,} variants of {samples:,} samples "
                f"take {size:,}"
            )
        self._packed = RawReader(files[:1], "PLINK", _MAGIC_BYTES, (rows, width), np.dtype("u1"))
        self._meanings = meanings = _MEANINGS[key]
        codes = np.arange(256)[:, None] >> 2 * np.arange(_CALLS_PER_BYTE) & 3
        self._table = meanings[codes].reshape(256, -1).view(f"u{meanings.nbytes}")[:, 0]
        self._step = 1 if bool(key) == is_by_variant else -1
        length = max(tuning.raw_chunk_bytes // (width * meanings.nbytes or 1), 1)
        shape, chunks = (rows, columns)[:: self._step], (length, max(columns, 1))[:: self._step]
        grid = regular_grid(shape + meanings.shape[1:], chunks + meanings.shape[1:])
        super().__init__(files, meanings.dtype, grid, "PLINK")
        self.part_order = (*(0, 1)[:: self._step], *range(2, len(grid)))

    @property
    def decoding_bytes(self) -> int:
        """`take` first makes an index of eight bytes from each byte or code."""
        return 4 * self.chunk_bytes

    def read(self, chunk: Shape, part: Box | None = None) -> NDArray[Any]:
        box = cell_box(self.grid, chunk, part)
        self.fill(region_of(box), out := allocate(box_shape(box), self.dtype))
        return out

    def fill(self, region: Region, out: NDArray[Any]) -> None:
        (rows, columns), count = region[:2][:: self._step], self.chunks[:2][:: self._step][0]
        places = out if self._step > 0 else out.swapaxes(0, 1)
        index = [slice(None), slice(None), *(own.as_index() for own in region[2:])]
        start = 0
        while start < len(rows):
            # The packed rows between the wanted ones may be read too, so they count as well.
            stop = min(start + count, rows.count_below(rows.at(start) + _SPANNED_CHUNKS * count))
            places[start:stop] = select(self._decoded(rows.part(start, stop), columns), index)
            start = stop

    def _decoded(self, rows: Indices, columns: Indices) -> NDArray[Any]:
        first, last = (end // _CALLS_PER_BYTE for end in (columns.first, columns.last))
        packed = self._packed.read_rows(rows, slice(first, last + 1))
        columns = columns.shifted(-first * _CALLS_PER_BYTE)
        if _CALLS_PER_BYTE * len(columns) < columns.last:
            places, shifts = np.divmod(columns.to_array(), _CALLS_PER_BYTE)
            codes = packed.take(places, 1) >> (2 * shifts).astype(np.uint8) & 3
            values: NDArray[Any] = self._meanings.take(codes, 0)
        else:
            words = allocate(packed.shape, self._table.dtype)
            self._table.take(packed, out=words, mode="wrap")
            values = words.view(self.dtype).reshape(len(packed), -1, *self.shape[2:])
            values = values[:, columns.as_index()]
        return values


@dataclass
class _Field:
    values: NDArray[Any]
    files: list[File]
    metadata: Meta
    chunks: Any = None

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.values.shape, self.values.dtype

    def read(self, box: Box) -> NDArray[Any]:
        return self.values[box]


def open_file(file: File, key: str | int | None, level: int) -> Opened:
    check_level(file.name, level)
    key, files = "" if key is None else str(key), [file, *_companions(file)]
    if key in _MEANINGS:
        reader = _Calls(files, key)
        names = ("variants", "samples", "ploidy") if key else ("samples", "variants")
        return reader, Meta(tuple(map(Axis, names[: len(reader.shape)])))
    if key not in _FIELDS:
        raise no_such_key(file.name, key, _keys())
    values = _columns(files[2], [1])[0] if key == "sample_id" else _variants(files[1])[key]
    return from_image(_Field(values, files, Meta(tuple(map(Axis, _FIELDS[key])))), file, "PLINK")


def _keys() -> list[str]:
    return sorted(filter(None, [*_MEANINGS, *_FIELDS]))


class _Fileset(Container):
    format = "PLINK"

    def __init__(self, file: File) -> None:
        self._file, self.name = file, file.name
        self.open("")

    def contents(self) -> Contents:
        return Contents(_keys(), {"": {"vcf_zarr_version": "0.4", "source": "slabwise"}})

    def open(self, key: str) -> Opened:
        return open_file(self._file, key, 0)

    def saved_chunks(self, reader: Reader, meta: Meta) -> Shape:
        """In a VCF Zarr, all fields must have the same chunks along an axis that they share."""
        pairs = zip(meta.axes, reader.shape)
        return tuple(_SAVED_EDGES.get(axis.name or "", max(length, 1)) for axis, length in pairs)


def open_container(file: File, key: str) -> Container:
    if key:
        raise not_a_group(f"{file.name}/{key}")
    return _Fileset(file)
