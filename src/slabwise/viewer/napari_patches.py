"""All that leans on napari's private parts, for want of a public way. The tests cover each."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np


def spare_the_thumbnail(layer: Any) -> None:
    """At each step napari reads the coarsest level's whole plane, for the icon in its layer list.

    Of a lazy level that costs every chunk of the plane, however little of it is on the screen. The
    icon is left blank instead.
    """
    blank = np.broadcast_to(np.zeros((), layer.dtype), layer.data[-1].shape)
    layer._thumbnail_level, layer._level_materializer = -1, lambda level: blank


def slice_by_blocks(layer: Any, stored: int) -> None:
    """Of the first `stored` levels, shows the plane whose block of planes holds the slider's.

    napari rounds `index / factor`, which for half of the planes is the block after theirs.
    """
    state = layer._slicing_state
    make = state._make_slice_request_internal

    def make_request(**arguments: Any) -> Any:
        request = make(**arguments)
        level, point = min(request.data_level, stored - 1), list(request.data_slice.point)
        for axis in request.slice_input.not_displayed:
            length, coarse = request.level_shapes[[0, level], axis].tolist()
            if coarse < length and 0 <= (index := round(point[axis])) < length:
                point[axis] = _block_of(index, length, coarse) * length / coarse
        moved = dataclasses.replace(request.data_slice, point=tuple(point))
        return dataclasses.replace(request, data_slice=moved)

    state._make_slice_request_internal = make_request


def _block_of(index: int, length: int, coarse: int) -> int:
    """Most pyramids halve, and round an odd length up or down."""
    for factor in (2 ** math.ceil(math.log2(length / coarse)), length // coarse):
        if coarse in (-(-length // factor), length // factor):
            return min(index // factor, coarse - 1)
    return (2 * index + 1) * coarse // (2 * length)


def choose_thread(viewer: Any, event: object) -> None:
    """A hand on a slider is never kept waiting, and napari then skips the steps that went stale.

    A step made by a script is finished before its next line. napari's public switch for this would
    be saved among the user's settings.
    """
    from qtpy.QtCore import QThread

    viewer._layer_slicer._force_sync = not QThread.currentThread().loopLevel()
