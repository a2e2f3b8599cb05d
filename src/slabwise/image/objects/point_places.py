"""Finds the grid that points are drawn on, and each point's position along each of its axes."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.routines.indexing import getitem
from slabwise.array.wrapping import to_expression
from slabwise.formats.wrapped import library_of
from slabwise.geometry.interpolation.splines import Floats
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.axis_names import BATCH, SPACE, usual_name
from slabwise.geometry.metadata.describe import described
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.metadata.units import conversion
from slabwise.geometry.regions import Shape, check_shape
from slabwise.tables.columns import column_for_axis, plain_name
from slabwise.tables.tables import points_from

ANATOMICAL_COORDS = ("ras", "lps")
_COUNTERS = ("time", "timestep", "timeindex", "slice")
"""What Imaris, ilastik, QuPath and ImageJ call the columns that count frames or planes."""


def as_table(points: Any, columns: Mapping[str, str | None] | None, like: Any) -> Any:
    """A DataFrame as `read_points` gives it, or None if the points are a plain array."""
    if isinstance(points, Mapping) or getattr(getattr(points, "dtype", None), "names", None):
        import pandas as pd

        points = pd.DataFrame(points)
    if not isinstance(points, str | os.PathLike) and library_of(points) != "pandas":
        return None
    return points_from(
        points, columns, () if like is None else to_expression(like).meta.names or ()
    )


def grid_for(shape: Any, like: Any, table: Any, frame: int | None) -> tuple[Shape, Meta]:
    """For a table, every axis gets a name."""
    if (shape is None) == (like is None):
        raise ValueError("give exactly one of shape and like")
    if like is None:
        shape = tuple(map(operator.index, np.atleast_1d(shape).tolist()))
        if min(shape, default=-1) < 0:
            raise ValueError(f"shape must be lengths, not {shape}")
        check_shape(shape)
        meta = Meta.blank(len(shape))
    else:
        array = to_expression(like)
        dropped = {array.meta.find("c"), None if frame is None else array.meta.find("t")}
        dropped |= {i for i, axis in enumerate(array.meta.axes) if axis.is_colour}
        dropped -= set(array.meta.spatial_axes)
        array = getitem(array, tuple(0 if i in dropped else slice(None) for i in range(array.ndim)))
        shape, meta = array.shape, replace(array.meta, attrs={}, fill_value=None)
    if table is None or all(axis.name for axis in meta.axes):
        return shape, meta
    usual = [name for name in _usual_axes(table, meta, frame) if name not in meta.usual_names]
    return shape, described(meta, shape, axes=[axis.name or usual.pop(0) for axis in meta.axes])


def _usual_axes(table: Any, meta: Meta, frame: int | None) -> str:
    """The names of the axes that are space or time."""
    known = meta.usual_names
    rank = sum(name in (None, "t", *SPACE) for name in known)
    if rank not in (2, 3, 4):
        raise ValueError(
            f"a table's points need a shape of yx, zyx, tyx or tzyx, not of {rank} axes"
        )
    if apart := [i for i, n in enumerate(known) if n is None and meta.axes[i].is_space is False]:
        # The user has said which of the unnamed axes is not space.
        space = list("zyx"[1 - rank :])
        return "".join([*space[: apart[0]], "t", *space[apart[0] :]])
    # Trackers write a z of 0 for a movie of planes.
    has_depth = "z" in table and (
        "frame" not in table or table["z"].any() or not table["frame"].any()
    )
    is_movie = "t" in known or (
        "z" not in known and frame is None and not has_depth and "frame" in table
    )
    return {2: "yx", 3: "tyx" if is_movie else "zyx", 4: "tzyx"}[rank]


def places_in_array(points: Any, shape: Shape, not_space: list[int], frame: int | None) -> Floats:
    values = np.array(points, float)
    values = values.reshape(0, len(shape)) if not values.size else np.atleast_2d(values)
    if values.ndim != 2 or values.shape[1] != len(shape) or frame is not None:
        raise ValueError(
            f"points must have the shape (n, {len(shape)}), and no frame=, not {values.shape}"
        )
    counts = values[:, not_space]
    if (bad := ~np.isfinite(values).all(axis=1) | (counts != np.floor(counts)).any(axis=1)).any():
        raise ValueError(f"row {bad.argmax()} of the points, {values[bad.argmax()]}, is no place")
    return values


def places_in_table(
    table: Any, shape: Shape, meta: Meta, frame: int | None, coords: str
) -> tuple[Floats, Any]:
    """A row for each point and a column for each axis, and which rows are in `frame`, if given."""
    places, units = np.zeros((len(table), len(shape))), table.attrs.get("units", {})
    for number, axis in enumerate(meta.axes):
        is_space = number in meta.spatial_axes
        if (name := column_for_axis(list(table), axis.name)) is not None:
            places[:, number] = _along(axis, is_space, table[name], units, coords)
        elif is_space or shape[number] != 1 or axis.usual_name == "t":
            name = "frame" if axis.usual_name == "t" else axis.usual_name
            remedy = f"add one, or choose a position along {axis.name!r} in `like`"
            raise ValueError(
                f"the table has no column for {name}, which the axes {meta.names} need; "
                f"{'name one with columns=' if name in ('frame', *SPACE) else remedy}"
            )
    if (time := meta.find("t")) is None:
        return places, _in_frame(table, frame)
    if frame is not None:
        raise ValueError("give frame, or a shape with a time axis, but not both")
    if len(table) and table["frame"].min() >= 1 and table["frame"].max() == shape[time]:
        warn(
            f"the table's frames end at {shape[time]} and the image's at {shape[time] - 1}. If the "
            "table counts from 1, as ImageJ and ThunderSTORM do, subtract 1 from its frames"
        )
    return places, None


def _along(axis: Axis, is_space: bool, column: Any, units: Mapping[str, str], coords: str) -> Any:
    """Coordinates in the axis's unit, or whole positions along an axis that is not space."""
    if (unit := units.get(column.name)) and coords == "voxel":
        raise ValueError(
            f"the table's {column.name} is in {unit}, not in voxels; pass "
            f"{spelled('coords', 'world')}, with a spacing or {spelled('like')} that has one"
        )
    into = "mm" if coords in ANATOMICAL_COORDS else axis.unit
    values = numbers_in(column) * (conversion(unit, into) or 1.0)
    if is_space:
        return values
    if column.name in SPACE:
        # `spatial=` has left this length out, so each point goes to its nearest plane.
        return np.rint((values - axis.origin) / axis.spacing if coords == "world" else values)
    if (bad := values != np.floor(values)).any():
        raise ValueError(f"the table has {values[bad][0]} for {column.name}, which is no position")
    return values


def _in_frame(table: Any, frame: int | None) -> Any:
    """For a grid without a time axis. None means all rows."""
    if "frame" not in table:
        if frame is not None:
            raise ValueError("the table has no column for frame; name one with columns=")
        return None
    first, last = table["frame"].min(), table["frame"].max()
    if frame is None:
        if first < last:
            raise ValueError(
                f"the table has the frames {first} to {last}; choose one with {spelled('frame')}, "
                "or give a shape with a leading time axis"
            )
        return None
    if len(table) and not first <= frame <= last:
        warn(f"frame {frame} is empty, since the table has the frames {first} to {last}")
    return table["frame"].to_numpy() == operator.index(frame)


def warn_of_unused_columns(table: Any, meta: Meta, chosen: Mapping[str, str | None]) -> None:
    """Points of different wells or times would end up in one image."""
    for name in table:
        usual = usual_name(str(name))
        is_unused = usual in BATCH and usual not in meta.usual_names
        if is_unused and table[name].dtype.kind != "f" and table[name].astype(str).nunique() > 1:
            warn(
                f"points of every {name!r} are drawn into one image; choose the rows of one, give "
                f"`like` an axis {usual!r}, or drop that column if they share their coordinates"
            )
    if "frame" in table or "frame" in chosen:
        return
    for name in table:
        if plain_name(name) not in _COUNTERS or table[name].dtype.kind not in "iu":
            continue
        is_plane = plain_name(name) == "slice" and meta.find("z") is not None
        if table[name].nunique() > 1 and not is_plane:
            warn(
                f"points of every {name!r} are drawn into one image; to keep them apart, take it "
                f"for the frame with {spelled('column', 'frame', name)}"
            )
            return


def numbers_in(column: Any) -> Floats:
    import pandas as pd

    numbers: Floats = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    if (bad := np.isnan(numbers)).any():
        raise ValueError(
            f"the row with index {column.index[bad.argmax()]} has {column.iloc[bad.argmax()]!r} "
            f"for {column.name}, which is no number"
        )
    return numbers
