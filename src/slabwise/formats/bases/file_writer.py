"""What the writers of one array in one file have in common."""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from slabwise.formats.writer import SaveRequest, Writer
from slabwise.geometry.grids import Grid, cell_box, cell_count, overlaps, regular_grid
from slabwise.geometry.regions import Box, Shape, crop, region_of, slab_shape
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Run, Values
from slabwise.runtime.buffers import contiguous
from slabwise.runtime.counters import count
from slabwise.storage.compressors import deflate
from slabwise.storage.files import File
from slabwise.storage.locks import write_lock
from slabwise.storage.staging import StagedFile, already_there, naming_failures


class FileWriter(Writer):
    """Builds a hidden file beside the target, and renames it.

    Subclasses see the array with its axes in `order`, which is slowest first.
    """

    size_depends_on_values = False

    def __init__(
        self, path: str, request: SaveRequest, order: Sequence[int], chunks: Shape | None = None
    ) -> None:
        """`chunks` are in stored order. By default each is one run of the file."""
        self.path, self._request, self._order = path, request, tuple(order)
        self._shape = tuple(request.shape[axis] for axis in order)
        self._dtype = request.dtype.newbyteorder("<")
        chunks = chunks or slab_shape(
            self._shape, tuning.written_slab_bytes // max(self._dtype.itemsize, 1)
        )
        self._grid = regular_grid(self._shape, chunks)
        self.chunks = tuple(chunks[self._order.index(axis)] for axis in range(len(order)))
        self.encoding_bytes = 3 * math.prod(chunks) * self._dtype.itemsize
        self._staged = StagedFile(path)
        self._draft = self._staged.path
        self._cleanup = contextlib.ExitStack()

    def stored_bytes(self, chunk: Values) -> int:
        """Estimates a chunk's size in a format that deflates, or that packs a mask into bits."""
        data = bytes_of(np.packbits(chunk) if chunk.dtype == bool else chunk)
        return len(data if self._request.compression in ("none", None) else deflate(data))

    def _check(self) -> None:
        if os.path.isdir(self.path):
            raise FileExistsError(
                f"{self.path} exists and is a folder, so it is never replaced; choose another name"
            )
        if os.path.exists(self.path) and not self._request.overwrite:
            raise already_there(self.path)

    def begin(self) -> None:
        self._cleanup.enter_context(write_lock(self.path))
        self._check()
        with naming_failures(self.path):
            open(self._draft, "xb").close()

    def _new_pieces(self, grid: Grid | None = None) -> Pieces:
        """They wait beside the draft, and not in scratch space, because `copies` counts them."""
        with naming_failures(self.path):
            file = tempfile.TemporaryFile(dir=os.path.dirname(self._draft), buffering=0)  # noqa: SIM115
        return Pieces(self._cleanup.enter_context(file), cell_count(grid or self._grid))

    def write(self, box: Box, values: Values, run: Run) -> None:
        region = region_of(tuple(box[axis] for axis in self._order))
        values = contiguous(values.transpose(self._order)) if self._transposes else values
        for cell, in_region, _ in overlaps(self._grid, region):
            run.check()
            with naming_failures(self.path):
                self._take(cell, contiguous(crop(values, in_region), self._dtype), run)
            count(chunks_written=1)

    def _take(self, cell: Shape, chunk: Values, run: Run) -> None:
        self._write_chunk(number_of(cell, self._grid), cell, chunk)

    @property
    def _transposes(self) -> bool:
        return self._order != tuple(sorted(self._order))

    @property
    def bytes_per_value(self) -> int:
        return self._dtype.itemsize if self._transposes else 0

    def _write_run(self, start: int, cell: Shape, chunk: Values) -> None:
        """Puts a chunk in its place among plain values that begin at `start`."""
        corner = [part.start for part in cell_box(self._grid, cell)]
        position = int(np.ravel_multi_index(corner, self._shape)) if corner else 0
        self._write_at(start + position * self._dtype.itemsize, bytes_of(chunk))

    def _write_at(self, start: int, data: Any) -> None:
        with open(self._draft, "r+b") as file:
            file.seek(start)
            count(bytes_written=file.write(data))

    def _write_chunk(self, number: int, cell: Shape, chunk: Values) -> None:
        """A subclass gives this, or else its own `_take`."""
        raise NotImplementedError

    @abstractmethod
    def _finish(self) -> None:
        """Completes the draft. Until then it must not open as an array."""

    def commit(self) -> None:
        with naming_failures(self.path):
            self._finish()
        self._check()
        self._staged.commit()

    def abort(self) -> None:
        with self._cleanup:
            self._staged.discard()

    def _saved_file(self) -> File:
        return File(self.path)


def number_of(cell: Shape, grid: Grid) -> int:
    """The number of a cell, when the grid's cells are counted in C order."""
    return int(np.ravel_multi_index(cell, tuple(map(len, grid)))) if cell else 0


def bytes_of(chunk: Values) -> memoryview:
    return chunk.reshape(-1).view(np.uint8).data


class Pieces:
    """Encoded chunks that come in any order, for a file that needs them in its own."""

    def __init__(self, file: IO[bytes], length: int) -> None:
        self._file, self._lock = file, threading.Lock()
        self._places = np.zeros((length, 2), np.int64)
        self.size = 0

    def put(self, number: int, data: Any) -> None:
        rest = memoryview(data)
        with self._lock:
            self._places[number] = self.size, len(rest)
            self.size += len(rest)
            while len(rest):
                rest = rest[self._file.write(rest) :]

    def __iter__(self) -> Iterator[bytes]:
        for start, length in self._places:
            self._file.seek(start)
            yield self._file.read(length)
