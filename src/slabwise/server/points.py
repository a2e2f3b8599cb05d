"""A table's rows as places in a view, and as Neuroglancer's precomputed annotations."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.formats.metadata.record import Json
from slabwise.image.objects.bounds import bounding_box
from slabwise.server.work import Refusal
from slabwise.tables.columns import column_for_axis
from slabwise.viewer.alignment import Frame
from slabwise.viewer.coordinates import placed_points


class Points:
    """The coordinates of each row, in voxels of the frame, along the axes that the table has."""

    def __init__(self, name: str, table: Any, grid: Frame, frame: Frame) -> None:
        """`grid` is the frame with the voxels that the table's coordinates count."""
        placed = placed_points(name, table, grid)
        own = [i for i, axis in enumerate(placed.axes) if axis is grid.axes[str(axis.name)]]
        self.name, self._coordinates = name, placed.coordinates[:, own]
        self.axis_names = [str(placed.axes[i].name) for i in own]
        for column, axis_name in zip(self._coordinates.T, self.axis_names):
            given, base = grid.axes[axis_name], frame.axes[axis_name]
            column *= given.spacing / base.spacing
            column += (given.origin - base.origin) / base.spacing

    def place(self, row: int) -> dict[str, float]:
        return dict(zip(self.axis_names, self._coordinates[row].tolist()))

    def file(self, key: str, dimensions: Json) -> bytes | None:
        """All points are in one chunk, and the id of each is the number of its row."""
        coordinates, count = self._coordinates, len(self._coordinates)
        if key == "info":
            return json.dumps(self._info(dimensions)).encode()
        if key == "all/" + "_".join("0" * len(self.axis_names)):
            ids = np.arange(count, dtype="<u8")
            return count.to_bytes(8, "little") + coordinates.astype("<f4").tobytes() + ids.tobytes()
        folder, _, row = key.partition("/")
        if folder == "rows" and row.isdecimal() and len(row) < 20 and int(row) < count:
            return bytes(coordinates[int(row)].astype("<f4").tobytes())
        return None

    def _info(self, dimensions: Json) -> Json:
        # Bounds between voxels make the viewer's sliders rest on whole indices, as images do.
        low = np.floor(self._coordinates.min(0, initial=0)) - 0.5
        high = np.ceil(self._coordinates.max(0, initial=0)) + 0.5
        chunk = {"key": "all", "grid_shape": [1] * len(low), "chunk_size": (high - low).tolist()}
        return {
            "@type": "neuroglancer_annotations_v1",
            "annotation_type": "point",
            "dimensions": dimensions,
            "lower_bound": low.tolist(),
            "upper_bound": high.tolist(),
            "properties": [],
            "relationships": [],
            "by_id": {"key": "rows"},
            # The viewer thins the points out by this number, and so leaves them all.
            "spatial": [chunk | {"limit": 1}],
        }


def object_in(labels: Expression, table: Any, row: int, frame: Frame) -> dict[str, float]:
    """The middle of the object that a row names by its label, and perhaps by its frame."""
    part, indices = Array(labels), {}
    try:
        for name in (str(axis.name) for axis in labels.meta.axes if not axis.is_space):
            if (column := column_for_axis(list(table), name)) is not None:
                indices[name] = int(table[column].iloc[row])
        label = int(table["label"].iloc[row])
        part = part.isel(**indices)
    except (ValueError, TypeError, IndexError) as error:
        raise Refusal(400, f"this row names no object: {error}") from None
    is_object = (part == label).with_meta(spatial=part.axes)
    box = bounding_box(is_object)
    if any(bounds.start == bounds.stop for bounds in box):
        raise Refusal(404, f"there is no object with the label {label}")
    for name, bounds in zip(map(str, part.axes or ()), box):
        middle = (bounds.start + bounds.stop - 1) // 2
        indices[name] = middle if name in frame.spatial else bounds.start
    place = {}
    for axis in labels.meta.axes:
        base, world = (
            frame.axes[str(axis.name)],
            axis.origin + indices[str(axis.name)] * axis.spacing,
        )
        place[str(axis.name)] = (world - base.origin) / base.spacing
    return place
