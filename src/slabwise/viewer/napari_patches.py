"""The only module that uses napari's private parts, where it has no public way to do the job."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np


def unwrapped(viewer: Any) -> Any:
    """The real viewer. A plugin is given a proxy, whose layers do not compare equal to ours."""
    return getattr(viewer, "__wrapped__", viewer)


def spare_the_thumbnail(layer: Any) -> None:
    """Leaves a pyramid's icon in the layer list blank.

    To draw that icon, napari reads the whole plane of the coarsest level at each step of a slider.
    For a lazy level that means every chunk of the plane, however little of it is on the screen.
    """
    blank = np.broadcast_to(np.zeros((), layer.dtype), layer.data[-1].shape)
    layer._thumbnail_level, layer._level_materializer = -1, lambda level: blank


def slice_by_blocks(layer: Any, stored: int) -> None:
    """Makes each of the first `stored` levels show the plane that covers the slider's position.

    napari rounds `index / factor`. With a factor of 4, plane 3 would then be shown from coarse
    plane 1, although it was binned into plane 0.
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
    """Slices in the background when the user moves a slider, and at once when a script does.

    The user is then never kept waiting, and a script's step is finished before its next line.
    napari has a public switch for this, but would save it among the user's settings.
    """
    from qtpy.QtCore import QThread

    viewer._layer_slicer._force_sync = not QThread.currentThread().loopLevel()
