"""Reads DICOM frames as the chunks of an array, and rescales them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.bases.file_reader import FileReader
from slabwise.formats.dicom.frames import Frame, Mosaic
from slabwise.geometry.grids import regular_grid
from slabwise.geometry.regions import Box, Shape, check_shape
from slabwise.storage.compressors import check_chunk


def _rescaled_dtype(frames: Sequence[Frame]) -> np.dtype[Any]:
    """The smallest integer type that holds all that the stored bits can mean, else float64."""
    stored, scalings = frames[0].pixels.dtype, {(f.slope, f.intercept) for f in frames}
    if scalings == {(1, 0)}:
        return stored
    if stored.kind != "f" and all(float(n).is_integer() for pair in scalings for n in pair):
        bits = max(frame.pixels.options["bits_stored"] for frame in frames)
        low = -(2 ** (bits - 1)) if stored.kind == "i" else 0
        ends = [n * s + i for s, i in scalings for n in (low, low + 2**bits - 1)]
        for limits in (np.iinfo(name) for name in ("int16", "uint16", "int32")):
            if limits.min <= min(ends) and max(ends) <= limits.max:
                return limits.dtype
    return np.dtype(np.float64)


class _FrameReader(FileReader):
    """Each chunk is one frame, of the shape `chunk` on the last axes."""

    def __init__(self, frames: Sequence[Frame], shape: Shape, chunk: Shape, name: str) -> None:
        pixels, dtype = frames[0].pixels, _rescaled_dtype(frames)
        check_chunk(pixels.shape, dtype, name)
        check_shape(shape)
        grid = regular_grid(shape, (1,) * (len(shape) - len(chunk)) + chunk)
        files = [frame.pixels.file for frame in frames]
        super().__init__(files, dtype, grid, f"DICOM, {pixels.syntax.name}")
        self.name, self._frame_size = name, math.prod(pixels.shape)

    @property
    def decoding_bytes(self) -> int:
        return self._frame_size * (3 * self.dtype.itemsize + 8)

    def _rescaled(self, values: NDArray[Any], frame: Frame) -> NDArray[Any]:
        if (frame.slope, frame.intercept) == (1, 0) and values.dtype == self.dtype:
            return values
        exact = values * np.float64(frame.slope)
        exact += frame.intercept
        if self.dtype.kind != "f" and not (
            np.iinfo(self.dtype).min <= exact.min() and exact.max() <= np.iinfo(self.dtype).max
        ):
            raise OSError(f"{frame.name} is damaged: it uses more bits than it declares")
        return np.asarray(exact, self.dtype)


class DicomReader(_FrameReader):
    """Frames along leading axes of the lengths `counts`. A mosaic's frame is a whole volume."""

    def __init__(
        self, frames: dict[Shape, Frame], counts: Shape, name: str, mosaic: Mosaic | None = None
    ) -> None:
        self._frames, self._rank, self._mosaic = frames, len(counts), mosaic
        rows, columns, *samples = chunk = next(iter(frames.values())).pixels.shape
        if mosaic:
            chunk = (mosaic.slices, rows // mosaic.side, columns // mosaic.side, *samples)
        super().__init__(list(frames.values()), (*counts, *chunk), chunk, name)

    def read(self, chunk: Shape, part: Box | None = None) -> NDArray[Any] | None:
        frame = self._frames.get(tuple(chunk[: self._rank]))
        if frame is None:
            return None
        values = frame.pixels.read(frame.index)
        if self._mosaic:
            side, (slices, rows, columns) = self._mosaic.side, self.chunks[self._rank :][:3]
            tiles = values.reshape(side, rows, side, columns, -1).swapaxes(1, 2)
            values = tiles.reshape(side * side, -1)[:slices]
        return self._rescaled(values.reshape(self.chunks), frame)


class TileReader(_FrameReader):
    """Frames like `first` as tiles. The last two axes of `indices` are their rows and columns."""

    def __init__(self, first: Frame, indices: NDArray[np.intp], shape: Shape, name: str) -> None:
        self._first, self._indices, tile = first, indices, first.pixels.shape
        super().__init__([first], (*indices.shape[:-2], *shape, *tile[2:]), tile, name)

    def read(self, chunk: Shape, part: Box | None = None) -> NDArray[Any]:
        values = self._first.pixels.read(int(self._indices[tuple(chunk[: self._indices.ndim])]))
        leading = (np.newaxis,) * (self._indices.ndim - 2)
        return self._rescaled(values[leading], self._first)
