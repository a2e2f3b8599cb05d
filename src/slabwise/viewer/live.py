"""Keeps napari's layers as long as the movies that are being recorded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from napari.utils.notifications import show_error
from qtpy.QtCore import QTimer

from slabwise.array.expression import Expression
from slabwise.array.wrapping import to_expression
from slabwise.geometry.metadata.axis_names import usual_name
from slabwise.geometry.tuning import tuning
from slabwise.viewer import napari_patches as patches
from slabwise.viewer.inputs import Inputs
from slabwise.viewer.layers.making import KEY, follow_display, layer_of, level_count, show_changed
from slabwise.viewer.scene import Picture, compose

_KEPT_SETTINGS = ("opacity", "blending", "contrast_limits", "colormap", "gamma", "visible")


class LiveLayers:
    """Lengthens the layers of live movies. A slider on the newest frame moves on with them."""

    def __init__(self, viewer: Any, inputs: Inputs) -> None:
        """Its timer keeps it alive, until the window is closed."""
        self._viewer, self._arrays, self._movies = viewer, list(inputs.arrays), dict(inputs.live)
        made = [layer for layer in viewer.layers if KEY in layer.metadata]
        pictures = compose(self._arrays)[1]
        order = sorted(range(len(pictures)), key=lambda number: pictures[number].is_labels)
        self._layers = dict(zip(order, made))
        self._timer = QTimer(patches.window_of(viewer))
        self._timer.timeout.connect(lambda: self.refresh())
        self._timer.start(round(1000 * tuning.live_view_pause_s))
        for movie in inputs.live.values():
            movie.watch()
            self._timer.destroyed.connect(movie.close)
        self._show_newest(self._growing_axes())
        self._forbid_painting(pictures)

    def refresh(self) -> None:
        has_grown = False
        for place, movie in list(self._movies.items()):
            name, shown = self._arrays[place]
            if len(array := movie.array) > shown.shape[0]:
                self._arrays[place] = name, Expression(to_expression(array).node, shown.meta)
                has_grown = True
            if movie.error:
                show_error(f"{name} is no longer followed: {self._movies.pop(place).error}")
        if not has_grown:
            return
        dims, pictures = self._viewer.dims, compose(self._arrays)[1]
        at_end = [a for a in self._growing_axes() if dims.current_step[a] == dims.nsteps[a] - 1]
        for number, layer in self._layers.items():
            is_shown = layer in self._viewer.layers
            if is_shown and layer.metadata[KEY].array.shape != pictures[number].array.shape:
                self._layers[number] = self._grown(layer, pictures[number])
        self._show_newest(at_end)
        self._forbid_painting(pictures)

    def _grown(self, layer: Any, picture: Picture) -> Any:
        if level_count(picture) == (len(layer.data) if layer.multiscale else 1):
            show_changed(layer, picture, lambda level: level)
            patches.renew_extent(layer)
            return layer
        # napari cannot give a layer more levels, which a longer movie needs to be seen in 3D.
        layers, new = self._viewer.layers, layer_of(picture)
        layers.insert(layers.index(layer), new)
        for name in ("opacity", "visible") if picture.is_labels else _KEPT_SETTINGS:
            setattr(new, name, getattr(layer, name))
        layers.remove(layer)
        new.name = layer.name
        follow_display(self._viewer, new)
        return new

    def _growing_axes(self) -> list[int]:
        names = {usual_name(self._arrays[place][1].meta.axes[0].name) for place in self._movies}
        return [axis for axis, name in enumerate(self._viewer.dims.axis_labels) if name in names]

    def _show_newest(self, axes: Sequence[int]) -> None:
        for axis in axes:
            self._viewer.dims.set_current_step(axis, self._viewer.dims.nsteps[axis] - 1)

    def _forbid_painting(self, pictures: Sequence[Picture]) -> None:
        """What was painted would be lost when the labels grow."""
        live = {self._arrays[place][0] for place in self._movies}
        for number, layer in self._layers.items():
            if pictures[number].is_labels and pictures[number].array_name in live:
                layer.editable = False
