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
from slabwise.formats.points.columns import roles_in
from slabwise.geometry.space import STATED, Axis, Meta
from slabwise.geometry.units import symbol, unit_name
from slabwise.graph.sources import InMemory
from slabwise.viewer.alignment import Frame
from slabwise.viewer.inputs import Inputs
from slabwise.viewer.levels import lazy_levels
from slabwise.viewer.planes import Planes
from slabwise.viewer.scene import Picture, compose

KEY = "slabwise"
"""Under which a layer's metadata holds its `Picture`."""
_COLOUR_NAMES = {
    "FFFFFF": "gray",
    "FF0000": "red",
    "00FF00": "green",
    "0000FF": "blue",
    "FF00FF": "magenta",
    "00FFFF": "cyan",
    "FFFF00": "yellow",
}
_POINTS_ACROSS = 60


def make_layers(inputs: Inputs) -> tuple[Frame, list[tuple[Any, bool]]]:
    """The layers, labels above images and points above both, and whether each is to be shown."""
    tables = [(name, *_coordinates(name, table)) for name, table in inputs.tables]
    frame, pictures = compose(inputs.arrays)
    if not pictures:
        frame = Frame([_space_of(table, columns) for _, table, columns in tables])
    made: list[tuple[Any, bool]] = []
    for picture in sorted(pictures, key=lambda picture: picture.is_labels):
        made.append((layer_of(picture, is_first=not made), bool(picture.look.is_visible)))
    return frame, made + [(_points(*table, frame), True) for table in tables]


def _placement(axes: Sequence[Axis]) -> dict[str, Any]:
    return {
        "scale": [axis.spacing for axis in axes],
        "translate": [axis.origin for axis in axes],
        "axis_labels": [axis.name or str(i) for i, axis in enumerate(axes, -len(axes))],
        "units": [unit_name(axis.unit) if symbol(axis.unit) else None for axis in axes],
    }


def layer_of(picture: Picture, is_first: bool = False) -> Any:
    data = _data(picture, lambda level: level)
    settings = _placement(picture.array.meta.axes)
    settings |= {"name": picture.name, "metadata": {KEY: picture}, "visible": False}
    settings |= {"multiscale": isinstance(data, list)}
    if picture.is_labels:
        layer = layers.Labels(data, opacity=0.5, **settings)
        layer.editable = False
    else:
        low, high = picture.limits()
        colour = str(picture.look.colour).upper()
        layer = layers.Image(
            data,
            rgb=False,
            contrast_limits=(low, high),
            colormap=_COLOUR_NAMES.get(colour) or Colormap(["black", f"#{colour}"], name=colour),
            blending="translucent_no_depth" if is_first and colour == "FFFFFF" else "additive",
            projection_mode="none",
            **settings,
        )
        layer.contrast_limits_range = range_around(low, high, picture.array.dtype)
    _spare_the_thumbnail(layer, picture)
    return layer


def range_around(low: float, high: float, dtype: np.dtype[Any]) -> tuple[float, float]:
    """For a slider, which must reach beyond a sample's limits."""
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
    planes = Planes.of(levels)
    return planes if len(planes) > 1 else planes[0]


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
    """napari reads the coarsest level's whole plane at each step, for the icon in its layer list.

    Of a lazy level that costs every chunk of the plane, however little of it is on the screen. No
    public setting turns it off, so the icon is left blank through two private ones.
    """
    if layer.multiscale and len(layer.data) > len(picture.levels):
        blank = np.broadcast_to(np.zeros((), layer.dtype), layer.data[-1].shape)
        layer._thumbnail_level, layer._level_materializer = -1, lambda level: blank


def _coordinates(name: str, table: Any) -> tuple[Any, dict[str, Any]]:
    """The table, and its column for each axis."""
    roles = roles_in(list(map(str, table.columns)), None, name)
    return table, {role.replace("frame", "t"): table.columns[i] for role, i in roles.items()}


def _axis_of(table: Any, name: str) -> Axis:
    return Axis(name, unit=unit_name(table.attrs.get("units", {}).get(name)))


def _space_of(table: Any, columns: dict[str, Any]) -> Expression:
    shape = [int(table[column].abs().max()) + 1 if len(table) else 1 for column in columns.values()]
    axes = (dataclasses.replace(_axis_of(table, name), authority=STATED) for name in columns)
    return Expression(InMemory(np.broadcast_to(False, shape)), Meta(tuple(axes)))


def _points(name: str, table: Any, columns: dict[str, Any], frame: Frame) -> Any:
    """Coordinates count the frame's voxels, unless the table states their unit."""
    for axis, column in columns.items():
        if axis not in frame.names and (axis in "yx" or table[column].nunique() > 1):
            raise ValueError(
                f"{name} has points along {axis}, and the images have the axes "
                f"{', '.join(frame.names)}; choose some of its rows, or drop the column {column!r}"
            )
    names = frame.names_from(list(columns))
    coordinates, axes = np.zeros((len(table), len(names))), []
    for number, axis in enumerate(names):
        axes.append(base := frame.axes[axis] if axis in columns else frame.spanning(axis))
        if axis in columns:
            own, values = _axis_of(table, axis), table[columns[axis]].to_numpy(float)
            if own.unit and not base.unit:
                raise ValueError(
                    f"{name} is in {own.unit}, and the images state no unit along {axis}; give "
                    "them spacing= and units="
                )
            if own.unit:
                values = (values * frame.axis_for(own).spacing - base.origin) / base.spacing
            coordinates[:, number] = values
    return layers.Points(
        coordinates,
        name=name,
        features=table.drop(columns=list(columns.values()))
        .rename(columns=str)
        .reset_index(drop=True),
        size=max(max(frame.lengths[axis] for axis in names[-2:]) / _POINTS_ACROSS, 1),
        face_color="transparent",
        border_color="yellow",
        border_width=0.15,
        visible=False,
        **_placement(axes),
    )
