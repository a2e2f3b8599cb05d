"""Reads a TIFF series in strips or tiles. tifffile finds and decodes them; we fetch them."""

from __future__ import annotations

import contextlib
import math
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.bases.file_reader import FileReader
from slabwise.formats.bases.shared import Shared
from slabwise.formats.tiff import pictures
from slabwise.geometry.grids import Grid, cell_box, overlaps, regular_grid
from slabwise.geometry.regions import Box, Shape, box_of, box_shape, crop, even_edge, region_of
from slabwise.geometry.tuning import tuning
from slabwise.graph.reader import native
from slabwise.runtime.buffers import allocate
from slabwise.runtime.counters import count
from slabwise.storage.compressors import check_chunk
from slabwise.storage.files import Damaged, File, naming_damage, read_exactly


class _Coding:
    """How pages are cut and compressed. Their axes are samples, depth, rows, columns, samples."""

    def __init__(self, file: File, keyframe: Any) -> None:
        self._file, self._offset = file, keyframe.offset
        self._decode = keyframe.decode
        self.shape: Shape = tuple(keyframe.shaped)
        self.dtype = np.dtype(keyframe.parent.byteorder + keyframe.dtype.char)
        self.is_plain, self.fill_value = keyframe.is_final, keyframe.nodata
        self.jpeg_header, self._compression = keyframe.jpegheader, int(keyframe.compression)
        _, _, rows, columns, samples = self.shape
        if keyframe.is_tiled:
            self.segment = (1, keyframe.tiledepth, keyframe.tilelength, keyframe.tilewidth, samples)
        else:
            self.segment = (1, 1, min(keyframe.rowsperstrip or rows, rows), columns, samples)
        check_chunk(self.segment if not self.is_plain else (columns,), self.dtype, file.name)
        self.grid: Grid = regular_grid(self.shape, self.segment)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_decode": None}

    def chunk(self) -> Shape:
        _, depth, rows, columns, samples = self.segment
        if columns < self.shape[3] and not self.is_plain:
            return self.segment
        rows, columns = 1 if self.is_plain else rows, self.shape[3]
        wanted = tuning.tiff_chunk_bytes // (depth * rows * columns * samples * self.dtype.itemsize)
        return 1, depth, rows * even_edge(-(-self.shape[2] // rows), wanted), columns, samples

    def decode(self, data: bytes, number: int, tables: bytes | None) -> NDArray[Any]:
        if self._decode is None:
            import tifffile

            with self._file.buffered() as handle, tifffile.TiffFile(handle, is_ome=False) as tiff:
                tiff.filehandle.seek(self._offset)
                self._decode = tifffile.TiffPage(tiff, 0).decode
        try:
            if self._compression in pictures.INTO_A_BUFFER:
                return pictures.decode_bounded(self._compression, data, self.segment, self.dtype)
            if self._compression in pictures.JPEG + pictures.JPEG_2000:
                head = self.jpeg_header or data
                pictures.check_stated_size(self._compression, head, self.segment)
            segment = self._decode(data, number, jpegtables=tables, jpegheader=self.jpeg_header)[0]
        except (ValueError, RuntimeError, IndexError, struct.error) as error:
            raise Damaged(f"its strip or tile {number} cannot be decoded ({error})") from None
        return np.asarray(segment)[None]


@dataclass(slots=True)
class Page:
    """Where the strips or tiles of one page lie in its file, and how to decode them."""

    file: File
    coding: _Coding
    offsets: NDArray[np.int64]
    sizes: NDArray[np.int64]
    tables: bytes | None = field(repr=False)
    is_plain: bool
    """Whether its values are one run of the file. The first page does not tell for the others."""

    def read(self, box: Box) -> NDArray[Any]:
        coding, shape = self.coding, box_shape(box)
        with naming_damage(self.file.name):
            if self.is_plain and shape[:2] == (1, 1):
                return self._plain_rows(box)
            counts = tuple(map(len, coding.grid))
            wanted = list(overlaps(coding.grid, region_of(box)))
            numbers = np.ravel_multi_index(np.transpose([o.cell for o in wanted]), counts).tolist()
            out = allocate(shape, coding.dtype.newbyteorder("="))
            for (_, in_box, in_segment), number, data in zip(wanted, numbers, self._fetch(numbers)):
                if not data:
                    crop(out, in_box)[...] = coding.fill_value
                    continue
                values = crop(coding.decode(data, number, self.tables), box_of(in_segment))
                if values.shape != box_shape(in_box):
                    raise Damaged(f"its strip or tile {number} is truncated")
                if len(wanted) == 1:
                    return values
                crop(out, in_box)[...] = values
        return out

    def read_tile(self, cell: Shape, descriptor: int) -> NDArray[Any] | None:
        """As `read`, for one tile of a file that is open already. None if the tile is absent."""
        number = 0
        for i, partition in zip(cell, self.coding.grid):
            number = number * len(partition) + i
        start, size = int(self.offsets[number]), int(self.sizes[number])
        if not (start and size):
            return None
        count(bytes_read=size)
        with naming_damage(self.file.name):
            if len(data := os.pread(descriptor, size, start)) < size:
                raise Damaged(f"its strip or tile {number} is truncated")
            return self.coding.decode(data, number, self.tables)

    def _plain_rows(self, box: Box) -> NDArray[Any]:
        shape, dtype = self.coding.shape, self.coding.dtype
        first = np.ravel_multi_index([*(part.start for part in box[:3]), 0, 0], shape)
        rows = (*box_shape(box)[:3], *shape[3:])
        start = int(self.offsets[0]) + int(first) * dtype.itemsize
        data = self.file.read(start, math.prod(rows) * dtype.itemsize)
        count(bytes_read=len(data))
        return crop(data.view(dtype).reshape(rows), (*[slice(None)] * 3, *box[3:]))

    def _fetch(self, numbers: list[int]) -> list[bytes]:
        starts, sizes = self.offsets[numbers].tolist(), self.sizes[numbers].tolist()
        spans = [(start, size if start else 0) for start, size in zip(starts, sizes)]
        total, first = sum(size for _, size in spans), min(starts)
        count(bytes_read=total)
        with self.file.open() as handle:
            if (span := max(map(sum, spans)) - first) > 2 * total:
                return [read_exactly(handle, *where).tobytes() for where in spans]
            data = read_exactly(handle, first, span)
        return [data[start - first :][:size].tobytes() for start, size in spans]


def pages_of(frames: Sequence[Any], files: Sequence[File]) -> list[Page]:
    codings: dict[int, _Coding] = {}
    tables: dict[bytes | None, bytes | None] = {}
    pages = []
    for frame, file in zip(frames, files):
        if (kind := frame.keyframe.hash) not in codings:
            codings[kind] = _Coding(file, frame.keyframe)
        coding = codings[kind]
        offsets, sizes = (np.array(v, np.int64) for v in (frame.dataoffsets, frame.databytecounts))
        with naming_damage(file.name):
            if coding.is_plain and not offsets[:1].all():
                raise Damaged("it is truncated, or a page lacks its values")
            is_plain = coding.is_plain and (
                len(offsets) == 1 or np.array_equal(np.diff(offsets), sizes[:-1])
            )
            needed = 1 if is_plain else math.prod(map(len, coding.grid))
            if len(offsets) != len(sizes) or len(offsets) < needed:
                raise Damaged("it is truncated, or a page lacks some of its strips or tiles")
            file.require(int((offsets + sizes).max()))
        jpeg = tables.setdefault(frame.jpegtables, frame.jpegtables)
        pages.append(Page(file, coding, offsets, sizes, jpeg, is_plain))
    return pages


class PageReader(FileReader):
    """Reads the pages of a TIFF series as one array, whose chunks are their strips or tiles."""

    def __init__(self, files: list[File], format: str, shape: Shape, pages: list[Page]) -> None:
        coding, dtype = pages[0].coding, native(pages[0].coding.dtype)
        for page in pages:
            if page.coding.shape != coding.shape or native(page.coding.dtype) != dtype:
                raise ValueError(f"{page.file.name} differs in shape or dtype from {files[0].name}")
        # The axes that are longer than 1 are those that count the pages, then those of a page.
        long = [axis for axis, length in enumerate(shape) if length > 1]
        self._slots = [slot for slot, length in enumerate(coding.shape) if length > 1]
        split = len(long) - len(self._slots)
        self._counting, self._inner = long[:split], long[split:]
        self._counts = [shape[axis] for axis in self._counting]
        fits = [shape[axis] for axis in self._inner] == [coding.shape[i] for i in self._slots]
        if not fits or math.prod(self._counts) != len(pages):
            raise OSError(
                f"{files[0].name} is damaged or truncated: its {len(pages):,} pages do not make "
                f"up the shape {shape} that it declares"
            )
        chunks, edges = [1] * len(shape), coding.chunk()
        for axis, slot in zip(self._inner, self._slots):
            chunks[axis] = edges[slot]
        check_chunk(tuple(chunks), coding.dtype, files[0].name)
        super().__init__(files, coding.dtype, regular_grid(shape, tuple(chunks)), format)
        self._pages = pages
        is_one_local_file = len(self.files) == 1 and self.concurrency == 1 and hasattr(os, "pread")
        has_tiles = edges[3] < coding.shape[3] and all(own.coding.segment == edges for own in pages)
        has_tiles = has_tiles and math.prod(self.chunks) == math.prod(edges)
        # A slide has many small tiles, and opening its file for each would cost system calls.
        self._open_file = Shared(self.files[0].open) if is_one_local_file and has_tiles else None

    def reading(self) -> contextlib.AbstractContextManager[object]:
        return self._open_file.using() if self._open_file else contextlib.nullcontext()

    @property
    def has_unwritten_page(self) -> bool:
        """A writer states where the strips or tiles of a page lie only once it has written them."""
        return not all(page.sizes.any() for page in self._pages)

    @property
    def decoding_bytes(self) -> int:
        """A tile may be larger than the page that it holds."""
        coding = self._pages[0].coding
        segment_bytes = 0 if coding.is_plain else math.prod(coding.segment) * self.dtype.itemsize
        return 2 * max(self.chunk_bytes, segment_bytes)

    def read(self, chunk: Shape, part: Box | None = None) -> NDArray[Any]:
        number = 0
        for axis, length in zip(self._counting, self._counts):
            number = number * length + chunk[axis]
        box, in_page, cell = cell_box(self.grid, chunk), [slice(0, 1)] * 5, [0] * 5
        for axis, slot in zip(self._inner, self._slots):
            in_page[slot], cell[slot] = box[axis], chunk[axis]
        count(chunks_read=1)
        if self._open_file and box_shape(box) == self.chunks:
            with self._open_file.using() as file:
                values = self._pages[number].read_tile(tuple(cell), file.fileno())
            if values is not None and values.shape == self._pages[number].coding.segment:
                return values.reshape(self.chunks)
        return self._pages[number].read(tuple(in_page)).reshape(box_shape(box))
