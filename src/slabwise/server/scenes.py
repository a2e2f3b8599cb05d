"""What Neuroglancer is to show: a store for each channel, the points, and the viewer's state.

Its coordinates count the voxels of the first array, as a table's columns and NumPy's indices do.
Everything else is placed on that grid, and converted to a dtype that Neuroglancer takes.
"""

from __future__ import annotations

import copy
import functools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.elementwise import astype
from slabwise.array.expression import Expression
from slabwise.array.routines import rearranging
from slabwise.array.routines.indexing import getitem
from slabwise.formats.metadata.record import Json
from slabwise.formats.zarr.writing.ome_fitting import allowed_unit
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.metadata.units import millimetres_in, seconds_in, unit_name
from slabwise.server import images
from slabwise.server.items import ArrayItem, Item, TableItem
from slabwise.server.points import Points, object_in
from slabwise.server.stores import ServedStore
from slabwise.server.work import Refusal
from slabwise.tables.columns import has_points
from slabwise.tables.tables import standardized
from slabwise.viewer.alignment import Frame
from slabwise.viewer.coordinates import space_of
from slabwise.viewer.naming import with_names
from slabwise.viewer.scene import Picture, compose, first_point

LAYOUTS = ("planes", "blocks")
"""The shapes of chunks: one suits a single view, and the other three orthogonal ones."""
FIRST_VIEW_EDGE = 4096
"""The first view spans at most this many voxels of the coarsest stored level."""
_BASE = "{base}"
"""The page replaces this with its own address, which a tunnel may have changed."""
_AXIS_NAME = re.compile(r"[a-zA-Z][a-zA-Z_0-9]*")
_SHADER = """#uicontrol invlerp contrast
#uicontrol vec3 colour color(default="#{}")
void main() {{ emitRGB(colour * contrast()); }}
"""
_POINT_SHADER = """void main() {
  setPointMarkerColor(vec4(0.0));
  setPointMarkerBorderColor(vec4(defaultColor(), 1.0));
  setPointMarkerBorderWidth(2.0);
  setPointMarkerSize(10.0);
}
"""
_POINT_DEPTH_PLANES = 4
_TURNS = {
    (True, True): [0, 0, 0, 1],
    (False, True): [1, 0, 0, 0],
    (True, False): [0, 1, 0, 0],
    (False, False): [0, 0, 1, 0],
}
"""Quaternions, by whether the indices are to rise down the screen, and across it."""


class Scene:
    """The arrays that are shown together, with their tables."""

    def __init__(
        self, key: str, arrays: Sequence[ArrayItem], tables: Mapping[TableItem, ArrayItem | None]
    ) -> None:
        """`tables` gives each table the array whose voxels its coordinates count."""
        self._path = f"views/{key}"
        self._frame, self.pictures = compose([(item.name, item.array) for item in arrays])
        self.points: dict[str, Points] = {}
        self._remarks: dict[str, str] = {}
        for item in (item for item in tables if has_points(item.table.names)):
            home = tables[item]
            try:
                axes = (home.array.meta.names or ()) if home else ()
                table = standardized(item.table.frame, None, axes)
                self._frame = self._frame if self._frame.names else Frame([space_of(table)])
                grid = self._grid_of(home, arrays) if home else self._frame
                self.points[item.slug] = Points(item.name, table, grid, self._frame)
            except ValueError as error:
                self._remarks[item.slug] = f"{item.name} is not shown as points: {error}"
        if not self._frame.names:
            raise Refusal(404, "; ".join(self._remarks.values()) or "there is no image to show")
        self._axes = {name: self._view_axis(i, name) for i, name in enumerate(self._frame.names)}
        self.store = functools.cache(self._store)

    def _grid_of(self, home: ArrayItem, shown: Sequence[ArrayItem]) -> Frame:
        """The frame, with the voxels of an array that need not be shown."""
        frame, named = self._frame, with_names([item.array for item in (*shown, home)])[-1]
        if named.node is not home.array.node:
            raise ValueError(f"its coordinates are those of {home.name}, which lies at an angle")
        grid, pairs = copy.copy(frame), zip(named.meta.axes, named.shape)
        own = {str(a.name): frame.axis_for(a, n) for a, n in pairs if a.name in frame.axes}
        grid.axes = frame.axes | own
        return grid

    def _view_axis(self, number: int, name: str) -> Axis:
        axis = self._frame.axes[name]
        is_known = millimetres_in(axis.unit) or seconds_in(axis.unit)
        unit = allowed_unit(replace(axis, unit=unit_name(axis.unit))) if is_known else None
        usable = name if _AXIS_NAME.fullmatch(name) else f"axis_{number}"
        return Axis(usable, abs(axis.spacing), 0, unit, is_space=name in self._frame.spatial)

    def _store(self, layout: str, number: int) -> ServedStore:
        picture = self.pictures[number]
        array, shown = self._in_view(picture), self._shown_axes(3 if layout == "blocks" else 2)
        axes = [self._frame.names.index(name) for name in shown]
        edge = images.BLOCK_EDGE if layout == "blocks" else images.PLANE_EDGE
        levels = images.levels_of(array, axes, 4 * edge if layout == "blocks" else edge)
        edges = tuple(edge if axis in axes else 1 for axis in range(array.ndim))
        return images.pyramid_store(picture.name, levels, edges, 3, {}, dict)

    def _shown_axes(self, most: int) -> list[str]:
        """Across the screen, down it, and into it."""
        across, down, *others = self._frame.shown_order()[::-1]
        return [across, down, *(name for name in others if name in self._frame.spatial)][:most]

    def _in_view(self, picture: Picture) -> Expression:
        frame, array = self._frame, picture.array
        lacking = frame.names[: -array.ndim]
        given = [*map(frame.spanning, lacking), *array.meta.axes]
        array = rearranging.expand_dims(array, list(range(len(lacking))))
        axes, steps = [], []
        for name, axis, length in zip(frame.names, given, array.shape):
            base, view = frame.axes[name], self._axes[name]
            first, step = (axis.origin - base.origin) / base.spacing, axis.spacing / base.spacing
            # Neuroglancer takes no negative spacing.
            first += step * (length - 1) if step < 0 else 0
            steps.append(slice(None, None, -1 if step < 0 else 1))
            axes.append(
                replace(view, spacing=abs(step) * view.spacing, origin=first * view.spacing)
            )
        node = astype(getitem(array, tuple(steps)), _shown_dtype(picture)).node
        return Expression(node, Meta(tuple(axes)))

    def dimensions(self, names: Sequence[str]) -> Json:
        """Each axis's voxel size, in metres, in seconds or without a unit."""
        found = {}
        for axis in map(self._axes.__getitem__, names):
            millimetres, seconds = millimetres_in(axis.unit), seconds_in(axis.unit)
            size, unit = (millimetres / 1000, "m") if millimetres else (seconds or 1, "s")
            found[str(axis.name)] = [axis.spacing * size, unit if axis.unit else ""]
        return found

    def state(self, layout: str, size: tuple[int, int]) -> Json:
        """For a window of this width and height. It samples the images for their contrast."""
        frame, shown = self._frame, self._shown_axes(3)
        sizes = dict(zip(frame.names, self.dimensions(frame.names).values()))
        (across, unit), names = sizes[shown[0]], {n: a.name for n, a in self._axes.items()}
        # An axis in another kind of unit is drawn with the voxel size of the first.
        scales = {name: across / sizes[name][0] for name in shown if sizes[name][1] != unit}
        steps = [sizes[name][0] * scales.get(name, 1) for name in shown]
        spans = [self._span(name) * step / min(steps) for name, step in zip(shown, steps)]
        has_three = layout == "blocks" and len(shown) == 3
        per_pixel = max(span / pixels for span, pixels in zip(spans, size))
        rises = map(frame.do_indices_rise, shown[1::-1])
        pictures = sorted(enumerate(self.pictures), key=lambda pair: pair[1].is_labels)
        layers = [self._layer(layout, number, picture) for number, picture in pictures]
        state = {
            "dimensions": self.dimensions(frame.names),
            "relativeDisplayScales": {names[name]: scale for name, scale in scales.items()},
            "displayDimensions": [names[name] for name in shown],
            "position": self._position({}),
            "crossSectionOrientation": _TURNS[next(rises), next(rises)],
            "crossSectionScale": per_pixel * (2.1 if has_three else 1.05),
            "crossSectionDepth": 2 * _POINT_DEPTH_PLANES * steps[-1] / min(steps),
            "crossSectionBackgroundColor": "#202020",
            "projectionScale": 2 * max(spans),
            "layers": layers + list(map(self._point_layer, self.points)),
            "layout": "4panel" if has_three else "xy",
            # It would have planes computed that nobody looks at.
            "prefetch": False,
        }
        return {"state": state, "remarks": list(self._remarks.values())}

    def _span(self, name: str) -> float:
        length = self._frame.lengths[name]
        for picture in self.pictures[:1]:
            if (axis := picture.array.meta.find(name)) is not None:
                coarsest = picture.levels[-1].shape[axis]
                return length * min(FIRST_VIEW_EDGE / coarsest, 1)
        return length

    def _position(self, place: dict[str, float]) -> list[float]:
        names = self._frame.names
        usual = first_point(names, tuple(self._frame.lengths[name] for name in names))
        return [place.get(name, index) for name, index in zip(names, usual)]

    def _layer(self, layout: str, number: int, picture: Picture) -> Json:
        layer: Json = {
            "name": picture.name,
            "source": f"zarr3://{_BASE}{self._path}/{layout}/{number}",
            "visible": bool(picture.display.is_visible),
        }
        if picture.is_labels:
            return layer | {"type": "segmentation", "selectedAlpha": 0.4}
        low, high = picture.limits()
        if (dtype := _shown_dtype(picture)).kind != "f":
            least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
            low = min(max(math.floor(low), least), most - 1)
            high = min(max(math.ceil(high), low + 1), most)
        return layer | {
            "type": "image",
            "opacity": 1,
            "blend": "default" if picture is self.pictures[0] else "additive",
            "shader": _SHADER.format(picture.display.colour),
            "shaderControls": {"contrast": {"range": [low, high]}},
            "codeVisible": False,
        }

    def _point_layer(self, slug: str) -> Json:
        return {
            "type": "annotation",
            "name": self.points[slug].name,
            "source": f"precomputed://{_BASE}{self._path}/points/{slug}",
            "shader": _POINT_SHADER,
            "crossSectionAnnotationSpacing": 1,
        }

    def position_of(self, item: TableItem, row: int) -> list[float]:
        """Of a row's point, or of the object that it names by its label."""
        if points := self.points.get(item.slug):
            return self._position(points.place(row))
        labels = [p for p in self.pictures if p.is_labels and p.source.dtype != bool]
        if "label" not in item.table.names or len(labels) != 1:
            reason = (
                f"{item.name} has no coordinates, and no column 'label' for a single label image"
            )
            raise Refusal(400, self._remarks.get(item.slug, reason))
        return self._position(object_in(labels[0].array, item.table.frame, row, self._frame))


def _shown_dtype(picture: Picture) -> np.dtype[Any]:
    dtype = picture.array.dtype
    if picture.is_labels or dtype.kind == "b":
        return np.dtype(f"u{dtype.itemsize}")
    return np.dtype(np.float32) if dtype.kind == "f" or dtype.itemsize == 8 else dtype


def scene_of(key: str, items: dict[str, Item]) -> Scene:
    """The key "all" shows every image. "of-" and a slug shows that image, or else the first.

    Each has all labels and all tables. A table with `label` belongs to the only label image, and
    any other to the first image, whichever is shown.
    """
    arrays = [item for item in items.values() if isinstance(item, ArrayItem) and item.is_image]
    tables = [item for item in items.values() if isinstance(item, TableItem)]
    labels = [item for item in arrays if item.kind == "labels"]
    others = [item for item in arrays if item.kind != "labels"]
    first = next(iter([*others, *labels]), None)
    homes = {
        t: labels[0] if "label" in t.table.names and len(labels) == 1 else first for t in tables
    }
    if key != "all":
        if not key.startswith("of-") or (chosen := items.get(key[3:])) is None:
            raise Refusal(404, f"there is no view {key!r}")
        # A mask is shown over the first image, as labels are.
        is_mask = isinstance(chosen, ArrayItem) and chosen.array.dtype == bool
        below = others[:1] if is_mask or chosen not in others else []
        arrays = [*dict.fromkeys([*below, *(item for item in others if item is chosen), *labels])]
    return Scene(key, sorted(arrays, key=lambda item: item.kind == "labels"), homes)
