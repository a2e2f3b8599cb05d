"""Reads the values of a file that holds them as text."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.bases.file_reader import FileReader
from slabwise.geometry.grids import regular_grid
from slabwise.geometry.messages.warning import ignoring_warnings
from slabwise.geometry.regions import Box, Shape
from slabwise.runtime.counters import count
from slabwise.storage.compressors import check_chunk
from slabwise.storage.files import Damaged, File, naming_damage

_END_MARKER = 16_777_213
"""This is appended to the values, and a float32 holds it exactly."""


class TextReader(FileReader):
    """Values written out as numbers, or as hexadecimal bytes. All of them are one chunk."""

    def __init__(
        self,
        files: list[File],
        format: str,
        start: int,
        shape: Shape,
        dtype: np.dtype[Any],
        is_hex: bool = False,
    ) -> None:
        check_chunk(shape, dtype, files[0].name)
        grid = regular_grid(shape, tuple(max(length, 1) for length in shape))
        super().__init__(files, dtype, grid, format)
        self._file, self._start = files[-1], start
        self._hex_dtype = dtype if is_hex else None

    @property
    def decoding_bytes(self) -> int:
        return 3 * self._file.size + 2 * self.chunk_bytes + 8 * math.prod(self.shape)

    def read(self, chunk: Shape, part: Box | None = None) -> NDArray[Any]:
        size = math.prod(self.shape)
        with naming_damage(self._file.name):
            text = self._file.read(self._start, self._file.size - self._start).tobytes()
            try:
                values = self._parsed(text)
            except ValueError:
                raise Damaged(f"it holds text that is not {self.dtype} values") from None
            if len(values) < size:
                raise Damaged(f"it is truncated after {len(values):,} of {size:,} values")
        count(chunks_read=1, bytes_read=len(text))
        return values[:size].reshape(self.shape)

    def _parsed(self, text: bytes) -> NDArray[Any]:
        if self._hex_dtype is not None:
            return np.frombuffer(bytes.fromhex("".join(text.decode().split())), self._hex_dtype)
        # A narrow integer would wrap round in silence.
        wide = np.int64 if self.dtype.kind in "iu" and self.dtype.itemsize < 8 else self.dtype
        # NumPy 2.2 only warns where it stops early, so a last number shows that it read to the end.
        with ignoring_warnings(DeprecationWarning):
            numbers = np.fromstring(
                b"%s %d" % (text.replace(b",", b" "), _END_MARKER), wide, sep=" "
            )
        if numbers[-1:].tolist() != [_END_MARKER]:
            raise ValueError
        values: NDArray[Any] = numbers[:-1]
        narrow = values.astype(self.dtype)
        if not np.array_equal(narrow, values, equal_nan=True):
            raise ValueError
        return narrow
