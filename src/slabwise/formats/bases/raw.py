"""Arrays that lie in a file as one run of values, plain or compressed as a whole."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.bases.file_reader import FileReader
from slabwise.geometry.grids import cell_box, regular_grid
from slabwise.geometry.indices import Indices, IntArray
from slabwise.geometry.messages.text import format_bytes
from slabwise.geometry.regions import Box, Shape, box_shape, check_shape, slab_shape
from slabwise.geometry.tuning import tuning
from slabwise.runtime.buffers import allocate
from slabwise.runtime.counters import count
from slabwise.storage.files import Bytes, File, naming_damage, read_into
from slabwise.storage.inflate import Stream, head_of

_SMALLEST_STREAMED_BYTES = 2**18
_STREAMED_CHUNKS = 16
_MAX_INFLATION = {"bzip2": 10**8}
DEFLATE_INFLATION = 1040
"""Deflate cannot make its content larger than its input by more than this factor."""


def content_head(file: File, size: int, is_gzip: bool) -> bytes:
    """The first `size` bytes of a file's content, which is inflated if `is_gzip`."""
    return head_of(file, 0, "gzip", size) if is_gzip else file.head(size)


class _Run(FileReader):
    """Values that follow each other in C or Fortran order, and are read in slabs."""

    has_fixed_layout = True

    def __init__(
        self,
        files: list[File],
        format: str,
        start: int,
        shape: Shape,
        dtype: np.dtype[Any],
        is_fortran: bool,
        chunk_bytes: int,
    ) -> None:
        """The values begin `start` bytes into the content of the last of `files`."""
        if min(shape, default=0) < 0 or start < 0:
            raise ValueError(f"{files[0].name} declares the shape {shape} at offset {start}")
        check_shape(shape)
        self._start, self._stored_dtype = start, dtype
        self._step = -1 if is_fortran else 1
        self._stored_shape = shape[:: self._step]
        chunks = slab_shape(self._stored_shape, chunk_bytes // max(dtype.itemsize, 1))
        super().__init__(files, dtype, regular_grid(shape, chunks[:: self._step]), format)
        self._file = files[-1]
        self._strides = [
            math.prod(self._stored_shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))
        ]

    def _offset(self, box: Box) -> int:
        """The position of a box's first value, in bytes. The box has the axes in stored order."""
        return self._start + sum(part.start * stride for part, stride in zip(box, self._strides))


class RawReader(_Run):
    """Reads only the rows that are asked for, and the gaps between them where those are short."""

    reads_parts = True

    def __init__(
        self,
        files: list[File],
        format: str,
        start: int,
        shape: Shape,
        dtype: np.dtype[Any],
        is_fortran: bool = False,
        strides: Sequence[int] | None = None,
    ) -> None:
        """`strides`, largest first, are for values with gaps between them."""
        super().__init__(files, format, start, shape, dtype, is_fortran, tuning.raw_chunk_bytes)
        size = math.prod(shape) * dtype.itemsize
        if strides:
            self._strides = list(strides)
            size = dtype.itemsize + sum((n - 1) * stride for n, stride in zip(shape, strides))
        self.part_order = tuple(range(len(shape)))[:: self._step]
        with naming_damage(self._file.name):
            self._file.require(start + size)

    def read(self, chunk: Shape, part: Box | None = None) -> NDArray[Any]:
        return self.read_box(cell_box(self.grid, chunk, part))

    @property
    def _gap_bytes(self) -> int:
        return tuning.local_gap_bytes if self.concurrency == 1 else tuning.remote_gap_bytes

    def _read_spans(self, starts: IntArray, span: int) -> Bytes:
        data = allocate((len(starts), span))
        with naming_damage(self._file.name), self._file.open() as file:
            for start, row in zip(starts.tolist(), data):
                read_into(file, start, row.data)
        count(chunks_read=1, bytes_read=data.size)
        return data

    def read_rows(self, rows: Indices, columns: slice) -> NDArray[Any]:
        """Reads rows of a matrix in C order. Those that lie far apart are read one by one."""
        box, stride = (slice(rows.first, rows.last + 1), columns), self._strides[0]
        if (rows.last + 1 - rows.first - len(rows)) * stride <= len(rows) * self._gap_bytes:
            return self.read_box(box)[rows.shifted(-rows.first).as_index()]
        starts = self._offset(box) + (rows.to_array() - rows.first) * stride
        span = (columns.stop - columns.start) * self._stored_dtype.itemsize
        return self._read_spans(starts, span).view(self._stored_dtype)

    def read_box(self, box: Box) -> NDArray[Any]:
        box = box[:: self._step]
        shape, strides = box_shape(box), self._strides
        gap = self._gap_bytes
        # One read spans the axes from `split` on.
        split, span = len(box), self._stored_dtype.itemsize
        while split and (shape[split - 1] == 1 or strides[split - 1] - span <= gap):
            split -= 1
            span += (shape[split] - 1) * strides[split]
        starts = np.array([self._offset(box)])
        for length, stride in zip(shape[:split], strides):
            starts = np.add.outer(starts, np.arange(length) * stride).ravel()
        data = self._read_spans(starts, span)
        outer = [math.prod(shape[axis + 1 : split]) * span for axis in range(split)]
        values = np.ndarray(shape, self._stored_dtype, data, 0, (*outer, *strides[split:]))
        return values.T if self._step < 0 else values


class StreamReader(_Run):
    """Chunks are slabs of the content, which can only be inflated in order."""

    def __init__(
        self,
        files: list[File],
        format: str,
        start: int,
        shape: Shape,
        dtype: np.dtype[Any],
        is_fortran: bool = False,
        *,
        codec: str = "gzip",
        offset: int = 0,
        crc: int | None = None,
    ) -> None:
        size = math.prod(shape) * dtype.itemsize
        # Several chunks, so that other threads can work while one inflates.
        chunk_bytes = min(
            max(size // _STREAMED_CHUNKS, _SMALLEST_STREAMED_BYTES), tuning.raw_chunk_bytes
        )
        super().__init__(files, format, start, shape, dtype, is_fortran, chunk_bytes)
        if size > self._file.size * _MAX_INFLATION.get(codec, DEFLATE_INFLATION):
            raise OSError(
                f"{self._file.name} is damaged: it is truncated, or its header is wrong, since "
                f"{format_bytes(self._file.size)} cannot inflate to {format_bytes(size)}"
            )
        self._stream = Stream(self._file, offset, start + size, codec, crc)
        self.stream_order = tuple(range(len(shape)))[:: self._step]
        self.concurrency = 1

    def chunk_before(self, chunk: Shape) -> Shape | None:
        start = self._offset(cell_box(self.grid, chunk)[:: self._step])
        skipped = max(self._stream.nearest(start), self._start)
        if skipped == start:
            return None
        value = (skipped - self._start) // self._stored_dtype.itemsize
        index = np.unravel_index(value, self._stored_shape)[:: self._step]
        return tuple(int(i) // edge for i, edge in zip(index, self.chunks))

    def read(self, chunk: Shape, part: Box | None = None) -> NDArray[Any]:
        box = cell_box(self.grid, chunk)[:: self._step]
        size = math.prod(box_shape(box)) * self._stored_dtype.itemsize
        with naming_damage(self._file.name):
            data = self._stream.read(self._offset(box), size)
        count(chunks_read=1)
        values = np.ndarray(box_shape(box), self._stored_dtype, data)
        return values.T if self._step < 0 else values
