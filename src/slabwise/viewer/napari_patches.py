"""The only module that uses napari's private parts, where it has no public way to do the job."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np
from napari import layers
from napari.layers._multiscale_data import MultiScaleData


class _Pyramid(MultiScaleData):  # type: ignore[misc]
    """A number chooses a level, as in napari. A tuple chooses voxels of the finest level."""

    def __getitem__(self, key: Any) -> Any:
        return self[0][key] if isinstance(key, tuple) else super().__getitem__(key)

    def __setitem__(self, key: tuple[Any, ...], values: Any) -> None:
        self[0][key] = values


class PaintableLabels(layers.Labels):  # type: ignore[misc]
    """Lets napari's tools paint on the finest level of a pyramid, whichever level is shown."""

    _data: Any

    def __init__(self, data: Any, **settings: Any) -> None:
        super().__init__(data, **settings)
        if self.multiscale:
            self._data = _Pyramid(data)
            self.editable = True

    def describe_object(self, position: Any, **view: Any) -> list[str] | None:
        """What the status bar and the tooltip add to a label, if not the layer's features."""
        return None

    def _get_properties(self, position: Any, **view: Any) -> Any:
        lines = self.describe_object(position, **view)
        return super()._get_properties(position, **view) if lines is None else lines

    def _reset_editable(self) -> None:
        self.editable = not self.multiscale or isinstance(self._data, _Pyramid)

    def _refresh_caches_from_region(self, *arguments: Any) -> None:
        if not self.multiscale:
            super()._refresh_caches_from_region(*arguments)

    def _partial_labels_refresh(self) -> None:
        """napari would patch the picture as if it were the finest level's whole plane."""
        if not self.multiscale:
            super()._partial_labels_refresh()
        elif self._updated_slice is not None:
            self._updated_slice: Any = None
            self.refresh(extent=False, thumbnail=False)

    def data_setitem(self, indices: Any, value: Any, refresh: bool = True) -> None:
        if not self.multiscale:
            super().data_setitem(indices, value, refresh)
            return
        indices = tuple(map(np.asarray, indices))
        before, self.data[indices] = self.data[indices], value
        self._save_history((indices, before, value))
        if refresh:
            self.refresh(extent=False, thumbnail=False)


def unwrapped(proxy: Any) -> Any:
    """The real viewer or layer. A plugin is given a proxy, which does not compare equal to it."""
    return getattr(proxy, "__wrapped__", proxy)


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


def renew_extent(layer: Any) -> None:
    """napari keeps the extent of a hidden layer that gets longer data, and its sliders with it."""
    layer._clear_extent()
    layer.events.data(value=layer.data)


def window_of(viewer: Any) -> Any:
    """The Qt window, whose children end with it."""
    return viewer.window._qt_window
