"""Stored values that stand for `value * slope + intercept`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.bases.file_reader import FileReader
from slabwise.geometry.regions import Box, Shape


class ScaledReader(FileReader):
    """Scales the values of another reader, in double precision as nibabel does."""

    def __init__(self, stored: FileReader, slope: float, intercept: float) -> None:
        dtype = np.result_type(stored.dtype, np.float64)
        super().__init__(stored.files, dtype, stored.grid, f"{stored.format}, scaled")
        self._stored, self._slope, self._intercept = stored, slope, intercept
        self.reads_parts, self.stream_order = stored.reads_parts, stored.stream_order
        self.concurrency, self.part_order = stored.concurrency, stored.part_order
        self.has_fixed_layout = stored.has_fixed_layout

    def chunk_before(self, chunk: Shape) -> Shape | None:
        return self._stored.chunk_before(chunk)

    def read(self, chunk: Shape, part: Box | None = None) -> NDArray[Any]:
        stored = self._stored.read(chunk, part)
        assert stored is not None
        values = stored.astype(self.dtype)
        if self._slope != 1:
            values *= self._slope
        if self._intercept:
            values += self._intercept
        return values
