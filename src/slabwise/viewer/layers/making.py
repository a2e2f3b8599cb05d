"""Makes napari's layers. They are made hidden, since a visible one reads a plane at once."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from napari import layers
from napari.utils import Colormap

from slabwise.array.elementwise import astype
from slabwise.array.expression import Expression
from slabwise.tables.columns import has_points
from slabwise.tables.tables import points_from
from slabwise.viewer import napari_patches as patches
from slabwise.viewer.alignment import Frame
from slabwise.viewer.coordinates import space_of
from slabwise.viewer.inputs import Inputs
from slabwise.viewer.layers.labels import Labels
from slabwise.viewer.layers.painting import PaintedPlanes
from slabwise.viewer.layers.placement import placement
from slabwise.viewer.layers.planes import Planes
from slabwise.viewer.layers.points import points_layer
from slabwise.viewer.layers.rows import Rows
from slabwise.viewer.layers.tracks import tracks_layer
from slabwise.viewer.levels import lazy_levels
from slabwise.viewer.scene import Picture, compose

KEY = "slabwise"
"""The key under which a layer's metadata holds its `Picture`."""
_COLOUR_NAMES = {
    "FFFFFF": "gray",
    "FF0000": "red",
    "00FF00": "green",
    "0000FF": "blue",
    "FF00FF": "magenta",
    "00FFFF": "cyan",
    "FFFF00": "yellow",
}


def make_layers(inputs: Inputs, beside: Sequence[Any] = ()) -> tuple[Frame, list[tuple[Any, bool]]]:
    """The layers, labels above images and tables above both, and whether each is to be shown.

    They are aligned with those of the layers `beside` that were made here.
    """
    shown = [layer.metadata[KEY].source for layer in beside if KEY in layer.metadata]
    frame, pictures = compose(inputs.arrays, shown)
    model = [*shown, *(picture.source for picture in pictures)]
    axes = (model[0].meta.names or ()) if model else ()
    has_labels = any(picture.is_labels for picture in pictures)
    tables, of_objects = [], []
    for name, given in inputs.tables:
        if has_labels and _has_labels_but_no_points(given):
            of_objects.append(given)
            continue
        tables.append((name, table := points_from(given, None, axes)))
        if "label" in table:
            of_objects.append(table)
    if not model:
        frame = Frame([space_of(table) for _, table in tables])
    made: list[tuple[Any, bool]] = []
    for picture in sorted(pictures, key=lambda picture: picture.is_labels):
        made.append(
            (layer_of(picture, is_first=not (made or beside)), bool(picture.display.is_visible))
        )
    _pair_with_rows([*beside, *(layer for layer, _ in made)], of_objects, frame)
    for name, table in tables:
        made.append((points := points_layer(name, table, frame), True))
        if (tracks := tracks_layer(points, table)) is not None:
            made.append((tracks, True))
    return frame, made


def _has_labels_but_no_points(table: Any) -> bool:
    names = list(getattr(table, "columns", ()))
    return "label" in names and not has_points(names)


def _pair_with_rows(shown: Sequence[Any], tables: Sequence[Any], frame: Frame) -> None:
    """The n-th table goes with the n-th labels. Where that is in doubt, no row is shown."""
    labels = [
        layer
        for layer in map(patches.unwrapped, shown)
        if isinstance(layer, Labels) and layer.metadata[KEY].source.dtype != bool
    ]
    if len(labels) in (1, len(tables)):
        for layer, table in zip(labels, tables):
            names = enumerate(layer.axis_labels)
            layer.rows = Rows(table, {i: name for i, name in names if name not in frame.spatial})


def layer_of(picture: Picture, is_first: bool = False) -> Any:
    data = _data(picture, lambda level: level)
    settings = placement(picture.array.meta.axes)
    settings |= {"name": picture.name, "metadata": {KEY: picture}, "visible": False}
    settings |= {"multiscale": isinstance(data, list)}
    if picture.is_labels:
        layer: Any = Labels(data, opacity=0.5, **settings)
    else:
        low, high = picture.limits()
        colour = str(picture.display.colour).upper()
        layer = layers.Image(
            data,
            rgb=False,
            contrast_limits=(low, high),
            colormap=_COLOUR_NAMES.get(colour) or Colormap(["black", f"#{colour}"], name=colour),
            blending="translucent_no_depth" if is_first and colour == "FFFFFF" else "additive",
            projection_mode="none",
            **settings,
        )
        layer.contrast_limits_range = _range_around(low, high, picture.array.dtype)
    if len(picture.levels) > 1:
        patches.slice_by_blocks(layer, len(picture.levels))
    _spare_the_thumbnail(layer, picture)
    return layer


def _range_around(low: float, high: float, dtype: np.dtype[Any]) -> tuple[float, float]:
    """The range of a contrast slider, which must reach beyond the limits of a sample."""
    wide = min(2 * low - high, 0) if low < 0 else 0, high + 2 * (high - low)
    if dtype.kind == "f":
        return wide
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return min(max(wide[0], least), low), max(min(wide[1], most), high)


def _data(picture: Picture, change: Callable[[Expression], Expression]) -> Planes | list[Planes]:
    levels = list(map(change, picture.levels + lazy_levels(picture.levels[-1])))
    if levels[0].dtype in (bool, np.float16):
        levels = [
            astype(level, np.uint8 if level.dtype == bool else np.float32) for level in levels
        ]
    planes = (
        PaintedPlanes.over(levels, picture.as_given) if picture.is_labels else Planes.of(levels)
    )
    return planes if len(planes) > 1 else planes[0]


def level_count(picture: Picture) -> int:
    return len(picture.levels) + len(lazy_levels(picture.levels[-1]))


def show_changed(layer: Any, picture: Picture, change: Callable[[Expression], Expression]) -> None:
    """Gives a layer that was made for `picture` a value-by-value function of it to show."""
    is_visible, layer.visible = layer.visible, False
    level, corners = layer.data_level, layer.corner_pixels
    layer.data = _data(picture, change)
    # New data would otherwise begin at the coarsest level, and with its whole plane.
    layer.data_level, layer.corner_pixels = level, corners
    changed = dataclasses.replace(
        picture, source=change(picture.source), array=change(picture.array)
    )
    layer.metadata[KEY] = changed
    _spare_the_thumbnail(layer, picture)
    layer.visible = is_visible


def follow_display(viewer: Any, layer: Any) -> None:
    """In 3D napari takes the coarsest level, where the finest one that fits shows more."""
    levels = layer.metadata[KEY].levels if KEY in layer.metadata else []
    fitting = [number for number, level in enumerate(levels) if not lazy_levels(level)]
    reference = weakref.ref(layer)

    def choose_level(event: Any) -> None:
        if (layer := reference()) is not None:
            layer.locked_data_level = fitting[0] if event.value == 3 else None

    if len(fitting) > 1 and layer.ndim > 2:
        viewer.dims.events.ndisplay.connect(choose_level, position="last")


def _spare_the_thumbnail(layer: Any, picture: Picture) -> None:
    if layer.multiscale and len(layer.data) > len(picture.levels):
        patches.spare_the_thumbnail(layer)
