"""Whole-slide images, whose frames are the tiles of one large picture."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.dicom.fields import Fields
from slabwise.formats.dicom.pixels import Pixels
from slabwise.geometry.regions import Shape


class Tiling(NamedTuple):
    """How the frames of a whole-slide image fit together into one large picture."""

    shape: Shape
    """The rows and columns of the whole picture."""
    layer: str
    """The name of the axis along optical paths or segments."""
    indices: NDArray[np.intp] | None
    """Each tile's frame, by layer, focal plane, row and column. None unless they fill a grid."""


def tiling_of(shared: Fields, own: list[Fields], pixels: Pixels) -> Tiling | None:
    """`own` has the fields of each frame, if the file describes its frames one by one."""
    sizes = shared.hint("TotalPixelMatrixRows") + shared.hint("TotalPixelMatrixColumns")
    if len(sizes) != 2 or min(sizes) < 1:
        return None
    shape, frames = tuple(map(int, sizes)), pixels.frame_count
    rows, columns = (math.ceil(length / edge) for length, edge in zip(shape, pixels.shape))
    layer = "segment" if shared.get("SegmentSequence") else "path"
    if frames % (rows * columns):
        return Tiling(shape, layer, None)
    if own and shared.get("DimensionOrganizationType") != "TILED_FULL":
        places = np.array([_place(fields) for fields in own])
        is_listed = len(own) == frames
        return Tiling(shape, layer, _sorted(places, pixels, rows, columns) if is_listed else None)
    planes = max(int(shared.number("TotalPixelMatrixFocalPlanes")), 1)
    if frames % (planes * rows * columns):
        return Tiling(shape, layer, None)
    return Tiling(shape, layer, np.arange(frames).reshape(-1, planes, rows, columns))


def _place(fields: Fields) -> tuple[str, float, float, float]:
    layer = fields.words("ReferencedSegmentNumber") + fields.words("OpticalPathIdentifier")
    return (
        # Padded, so that numbers sort as numbers.
        "".join(word.rjust(16) for word in layer),
        fields.number("ZOffsetInSlideCoordinateSystem"),
        fields.number("RowPositionInTotalImagePixelMatrix"),
        fields.number("ColumnPositionInTotalImagePixelMatrix"),
    )


def _sorted(places: Any, pixels: Pixels, rows: int, columns: int) -> NDArray[np.intp] | None:
    """The frames of tiles that each state their place, if every place has exactly one."""
    columns_of_places = [places[:, 0], *places[:, 1:].astype(float).T]
    found, ranks = zip(*(np.unique(each, return_inverse=True) for each in columns_of_places))
    for starts, length, edge in zip(found[2:], (rows, columns), pixels.shape):
        if not np.array_equal(starts, 1 + edge * np.arange(length)):
            return None
    counts = tuple(map(len, found))
    if math.prod(counts) != len(places):
        return None
    indices = np.full(counts, -1, np.intp)
    indices[ranks] = np.arange(len(places))
    return indices if indices.min() >= 0 else None
